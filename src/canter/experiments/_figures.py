"""The picture of a report: curves and final scores for each env, and profiles across them."""

import io
import textwrap
from typing import Any

import numpy as np

from canter.experiments._comparison import Comparison, has_ended
from canter.experiments._plots import draw_band, figure, label_axes
from canter.experiments._statistics import Estimate, mean_band, performance_profile

MAX_SETTINGS, MAX_ENVS = 10, 60
_POINTS = 200


def picture(comparison: Comparison, against: str, form: str) -> bytes:
    """A row for each env: its curves, and its final scores, whose labels are the legend."""
    envs = [env for env, own in comparison.scores.items() if any(own.values())][:MAX_ENVS]
    rows = max(len(envs) + bool(comparison.overall), 1)
    best = {env: [k for k, x in comparison.scores[env].items() if x][:MAX_SETTINGS] for env in envs}
    shown = [*comparison.overall][:MAX_SETTINGS] + [x for labels in best.values() for x in labels]
    styles = {label: index for index, label in enumerate(dict.fromkeys(shown))}
    settings = {(own.env, own.label): own for own in comparison.settings}
    with figure(10, 3.2 * rows) as page:
        grid = iter(
            page.subplots(rows, 2, squeeze=False, width_ratios=[3, 2], gridspec_kw={"hspace": 0.08})
        )
        if comparison.overall:
            (left, right), thresholds = next(grid), np.linspace(0, 1, 101)
            estimates = dict([*comparison.overall.items()][:MAX_SETTINGS])
            for label in estimates:
                shares = performance_profile(comparison.normalized[label], thresholds)
                draw_band(left, thresholds, shares, styles[label])
            left.set(title="All envs", xlabel="normalised score", ylabel="share of runs above it")
            _intervals(right, estimates, styles, "normalised score")
        for env, (left, right) in zip(envs, grid, strict=False):
            for label in best[env]:
                runs = filter(has_ended, settings[env, label].runs)
                curves = [x for run in runs if (x := run.curves.get(comparison.metric)) is not None]
                if curves:
                    draw_band(left, *_band(curves), styles[label])
            left.set_title(textwrap.shorten(env, 70) if " " in env else env[:70])
            label_axes(left, against, comparison.metric)
            estimates = {label: comparison.estimates[env, label] for label in best[env]}
            _intervals(right, estimates, styles, "final score")
        page.savefig(file := io.BytesIO(), format=form)
    return file.getvalue()


def _band(curves: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """A run that ends sooner, as on a quicker machine, keeps its last value."""
    start, end = max(own[0, 0] for own in curves), max(own[-1, 0] for own in curves)
    x = np.linspace(start, end, min(_POINTS, max(map(len, curves))))
    return x, mean_band(np.stack([np.interp(x, *own.T) for own in curves]))


def _intervals(
    axes: Any, estimates: dict[str, Estimate], styles: dict[str, int], what: str
) -> None:
    for row, (label, own) in enumerate(estimates.items()):
        colour, style = f"C{styles[label] % 10}", ("-", "--", ":", "-.")[styles[label] // 10 % 4]
        axes.plot([own.low, own.high], [row, row], style, color=colour, linewidth=3)
        axes.plot([own.value], [row], "o", color=colour, markersize=8)
    axes.set_yticks(range(len(estimates)), [textwrap.fill(x[:90], 32) for x in estimates])
    axes.set(ylim=(len(estimates) - 0.5, -0.5), xlabel=f"IQM of the {what}")
    axes.grid(False, axis="y")
