"""Drawing learning curves."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from canter._errors import UsageError, require
from canter._storage.atomic import atomic_write
from canter.experiments._statistics import mean_band
from canter.record._files import check_place

PICTURES = (".png", ".svg", ".pdf")
_MAX_POINTS = 1000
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


@contextlib.contextmanager
def figure(width: float, height: float) -> Iterator[Any]:
    """One in which names stay text, whatever signs they hold."""
    style = {"text.parse_math": False, "text.usetex": False, "svg.hashsalt": "canter"}
    style |= {"axes.spines.top": False, "axes.spines.right": False, "grid.alpha": 0.3}
    with require("matplotlib", "plot").rc_context(style | {"axes.grid": True, "pdf.fonttype": 42}):
        yield require("matplotlib.figure", "plot").Figure(
            (width, height), 125, layout="constrained"
        )


def draw_band(axes: Any, x: np.ndarray, rows: np.ndarray, index: int) -> Any:
    """`rows` are the line and the ends of its band. `index` chooses the colour and the style."""
    colour, style = f"C{index % 10}", ("-", "--", ":", "-.")[index // 10 % 4] + "o" * (len(x) < 10)
    axes.fill_between(x, rows[1], rows[2], color=colour, alpha=0.2, linewidth=0)
    return axes.plot(x, rows[0], style, color=colour)[0]


def label_axes(axes: Any, x_name: str, y_name: str) -> None:
    axes.set(xlabel=x_name, ylabel=y_name)
    axes.xaxis.set_major_formatter(require("matplotlib.ticker", "plot").EngFormatter(sep=""))


def draw(
    curves: Mapping[str, Sequence[np.ndarray]], x_name: str, y_name: str, target: Path
) -> None:
    """A line for each label: the mean of its seeds, in the band of its 95% interval."""
    if target.suffix.lower() not in PICTURES:
        raise UsageError(f"a plot's name ends in .png, .svg or .pdf, unlike {target}")
    if len(curves) > _MAX_CURVES:
        raise UsageError(f"one plot holds at most {_MAX_CURVES} curves, not {len(curves)}")
    check_place(target)
    with figure(6.4, 3.6) as page:
        axes, lines, labels = page.subplots(), [], []
        for index, (label, seeds) in enumerate(curves.items()):
            x, y = band(label, seeds)
            lines.append(draw_band(axes, x, mean_band(y), index))
            labels.append(f"{label} ({len(seeds)} seeds)" if len(seeds) > 1 else label)
        label_axes(axes, x_name, y_name)
        if len(lines) <= 6:
            axes.legend(lines, labels, frameon=False)
        else:
            page.set_size_inches(9, max(3.6, 0.22 * len(lines)))
            page.legend(lines, labels, frameon=False, loc="outside right upper")
        with atomic_write(target) as file:
            page.savefig(file, format=target.suffix[1:].lower())
