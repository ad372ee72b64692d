"""Drawing a tree, from left to right, with a line of the picture for each leaf."""

from collections.abc import Callable
from typing import Any

from canter._errors import UsageError, require

_MAX_VERTICES = 1000
_POINTS = 8  # the size of a label's letters


def plot(walk: list[tuple[int, Any]], make_labels: Callable[[Any], object], ax: Any) -> object:
    """`walk` has each vertex with its depth, depth first."""
    if len(walk) > _MAX_VERTICES:
        raise UsageError(
            f"the tree has {len(walk):,} vertices, and a plot takes {_MAX_VERTICES:,}: "
            "get it with a max_depth"
        )
    pyplot = require("matplotlib.pyplot", "plot")
    labels = [str(make_labels(vertex)) for _, vertex in walk]
    leaves = [vertex for _, vertex in walk if not vertex.subtree]
    y = {vertex: float(place) for place, vertex in enumerate(leaves)}
    for _, vertex in reversed(walk):
        if vertex.subtree:
            y[vertex] = (y[vertex.subtree[0]] + y[vertex.subtree[-1]]) / 2
    columns = max(depth for depth, _ in walk) + 1
    if ax is None:
        letters = max(len(line) for label in labels for line in label.split("\n"))
        lines = max(label.count("\n") for label in labels) + 1
        width = columns * (letters * 0.62 + 5) * _POINTS / 72
        height = (len(leaves) + 0.2) * (lines * 1.25 + 1.1) * _POINTS / 72
        ax = pyplot.figure(figsize=(min(width, 300), min(height, 300))).add_axes((0, 0, 1, 1))
    for (depth, vertex), label in zip(walk, labels, strict=True):
        if depth:
            above = y[vertex.parent]
            xs, ys = [depth - 1, depth - 0.5, depth - 0.5, depth], [above, above, *[y[vertex]] * 2]
            ax.plot(xs, ys, color="0.6", linewidth=0.8)
        fill = "#f6d5c4" if vertex.is_terminal else "#dbe8f6"
        box = {"boxstyle": "round", "facecolor": fill, "edgecolor": "0.6", "linewidth": 0.6}
        style = {"ha": "center", "va": "center", "fontsize": _POINTS, "parse_math": False}
        ax.text(depth, y[vertex], label, bbox=box, **style)
    ax.set(xlim=(-0.5, columns - 0.5), ylim=(len(leaves) - 0.4, -0.6))
    ax.set_axis_off()
    return ax.figure
