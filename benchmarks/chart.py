"""The README's chart: whole training beside each peer, and the parts beside TorchRL's."""

import io
import statistics

from matplotlib.figure import Figure
from suite import GROUPS
from suite.rows import PEERS
from tables import best, measured, number, our_time, ratio

OURS, THEIRS = "#d9622b", "#9aa3ad"
PARTS = {
    "returns": "Return estimators",
    "search/forest": "Forest",
    "envs/rollouts": "Rollouts",
    "collectors/states": "Collectors",
    "collectors/pixels": "Collectors, pixels",
    "replay/sample": "Replay, sampling",
    "replay/step": "Replay, add and sample",
    "losses/update": "Whole updates",
    "losses/eager": "Losses, eager",
}


def speeds_of(sides):
    """Frames a second: canter with its default settings, and each peer at its best."""
    times = {"canter": our_time(GROUPS["training"], sides)} | {k: best(sides, k) for k in PEERS}
    return {key: 1 / time for key, time in times.items() if time}


def workload(axes, name, speeds):
    order = sorted(speeds, key=speeds.get, reverse=True)
    colours = [OURS if key == "canter" else THEIRS for key in order]
    bars = axes.barh(order, [speeds[key] for key in order], color=colours, height=0.7)
    axes.bar_label(bars, [number(speeds[key]) for key in order], padding=3)
    axes.set(xlim=(0, 1.3 * max(speeds.values())), ylim=(len(order) - 0.5, -0.5), xticks=[])
    axes.set_title(name, loc="left", fontsize=10)
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def training(figure, rows):
    figure.suptitle("Whole training, frames a second", fontweight="bold")
    libraries = [len(speeds_of(entry["sides"])) for _, entry in rows]
    grid = figure.subplots(len(rows), height_ratios=libraries, squeeze=False)
    for (axes,), (row, entry) in zip(grid, rows, strict=True):
        workload(axes, row.name, speeds_of(entry["sides"]))


def parts(figure, ratios):
    figure.suptitle("Parts, times as fast as TorchRL", fontweight="bold")
    axes, means = figure.subplots(), {k: statistics.geometric_mean(x) for k, x in ratios.items()}
    order = sorted(means, key=means.get, reverse=True)
    for place, name in enumerate(order):
        axes.barh(place, means[name] - 1, left=1, color=OURS, height=0.6)
        axes.plot(ratios[name], [place] * len(ratios[name]), "o", color="#333", markersize=2.5)
    ticks = 1, 3, 10, 30, 100
    axes.axvline(1, color=THEIRS, linewidth=1)
    axes.set(xscale="log", xlabel="Dots: rows. Bar: their geometric mean")
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.set_yticks(range(len(order)), [f"{name}: {means[name]:.1f}x" for name in order])
    every = [x for own in ratios.values() for x in own]
    axes.set(xlim=(0.9 * min(1, *every), 1.2 * max(every)), ylim=(len(order) - 0.5, -0.5))
    axes.minorticks_off()
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)


def draw(results):
    """The picture as a PNG. It has whichever halves the results have."""
    shown = {name: measured(GROUPS[name], results) for name in ("training", *PARTS)}
    shown["training"] = [x for x in shown["training"] if "canter" in speeds_of(x[1]["sides"])]
    ratios = {}
    for name, label in PARTS.items():
        found = (ratio(GROUPS[name], entry["sides"], "TorchRL") for _, entry in shown[name])
        if found := list(filter(None, found)):
            ratios[label] = found
    halves = [half for half in ((training, shown["training"]), (parts, ratios)) if half[1]]
    figure = Figure((10, max(4.8, 0.9 * len(shown["training"]))), layout="constrained")
    panels = figure.subfigures(1, len(halves) or 1, squeeze=False, wspace=0.05)[0]
    for panel, (half, data) in zip(panels, halves, strict=False):
        half(panel, data)
    machines = dict.fromkeys(entry["machine"] for rows in shown.values() for _, entry in rows)
    note = "canter trains with its default settings, and each peer at its best, once compiled.\n"
    note += f"{'; '.join(machines)}."
    figure.supxlabel(note, fontsize=9, color="#555")
    figure.savefig(picture := io.BytesIO(), dpi=130, format="png", metadata={"Software": None})
    return picture.getvalue()
