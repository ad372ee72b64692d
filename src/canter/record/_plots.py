"""Drawing learning curves."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from canter._errors import UsageError, require
from canter._storage.atomic import atomic_write
from canter.record._files import check_place

_MAX_POINTS = 2000
_MAX_CURVES = 40  # ten colours in four styles


def band(label: str, seeds: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Points along x that every seed has reached, and [seeds, points] of their values there."""
    start, ends = max(seed[0, 0] for seed in seeds), [seed[-1, 0] for seed in seeds]
    if start > min(ends):
        raise UsageError(f"the seeds of {label} have no stretch in common: plot them one by one")
    if min(ends) < 0.9 * max(ends):
        warnings.warn(f"{label} is drawn up to {min(ends):g}, where a seed ends", stacklevel=2)
    x = np.unique(np.concatenate([seed[:, 0] for seed in seeds]))
    x = x[(x >= start) & (x <= min(ends))]
    if len(seeds) > 1 and len(x) > _MAX_POINTS:
        x = np.linspace(x[0], x[-1], _MAX_POINTS)
    return x, np.stack([np.interp(x, *seed.T) for seed in seeds])


def draw(
    curves: Mapping[str, Sequence[np.ndarray]], x_name: str, y_name: str, target: Path
) -> None:
    """A line for each label: the mean of its seeds, in a band from the lowest to the highest."""
    if target.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UsageError(f"a plot's name ends in .png, .svg or .pdf, unlike {target}")
    if len(curves) > _MAX_CURVES:
        raise UsageError(f"one plot holds at most {_MAX_CURVES} curves, not {len(curves)}")
    check_place(target)
    with require("matplotlib", "plot").rc_context({"text.parse_math": False}):
        figure = require("matplotlib.figure", "plot").Figure((6.4, 3.6), 125, layout="constrained")
        axes, lines, labels = figure.subplots(), [], []
        for index, (label, seeds) in enumerate(curves.items()):
            (x, y), colour = band(label, seeds), f"C{index % 10}"
            style = ("-", "--", ":", "-.")[index // 10] + "o" * (len(x) < 10)
            lines += axes.plot(x, y.mean(0), style, color=colour)
            if len(seeds) > 1:
                axes.fill_between(x, y.min(0), y.max(0), color=colour, alpha=0.2, linewidth=0)
            labels.append(f"{label} ({len(seeds)} seeds)" if len(seeds) > 1 else label)
        axes.set(xlabel=x_name, ylabel=y_name)
        axes.xaxis.set_major_formatter(require("matplotlib.ticker", "plot").EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.3)
        if len(lines) <= 6:
            axes.legend(lines, labels, frameon=False)
        else:
            figure.set_size_inches(9, max(3.6, 0.22 * len(lines)))
            figure.legend(lines, labels, frameon=False, loc="outside right upper")
        with atomic_write(target) as file:
            figure.savefig(file, format=target.suffix[1:].lower())
