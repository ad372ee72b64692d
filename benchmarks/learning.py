"""What each algorithm learns with its default settings.

python benchmarks/learning.py [--seeds N] [--cores N] [--page] [WORD ...]

runs the rows whose names hold all the words. Finished runs are kept in benchmarks/learning.jsonl
and not made again, so several processes can share the work: delete a line to repeat its run.
`--page` trains nothing, and writes the tables and the picture of docs/learning.md from that file.
"""

import argparse
import functools
import json
import os
import re
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from common import remembered, replace_file, table
from datasets_for_learning import DATASETS
from learning_rows import RESULTS, ROWS

DOCS = Path(__file__).parent.parent / "docs"
POINTS = 40  # of a curve


def solved(trainer, env):
    """The percentage of 100 episodes that end at their goal, where a step costs nothing."""
    import torch

    from canter._sources.env_source import EnvSource
    from canter.envs import ExplorationType, set_exploration_type

    with (
        EnvSource(env, {}).one() as one,
        set_exploration_type(ExplorationType.DETERMINISTIC),
        torch.no_grad(),
    ):
        one.set_seed(10**6)
        ends = [one.rollout(1000, trainer.policy)[-1]["next", "reward"] for _ in range(100)]
    return sum(float(reward == 0) for reward in ends)


def run(row, seed, cores, out=None):
    from canter._config.text import parse_settings
    from canter.trainers import Trainer

    settings, found = parse_settings(row.settings.split()), {}
    if dataset := (row.start or row).dataset:
        found["data"] = dataset_return(dataset)
    with tempfile.TemporaryDirectory() as work:
        if row.start:
            run(row.start, seed, cores, out=f"{work}/start")
            settings["init_from"] = f"{work}/start"
        out = Path(out or f"{work}/run")
        settings |= {
            "seed": seed,
            "num_threads": 1 if cores == 1 else "auto",
            "checkpoint_every": 0,
        }
        # On one thread, CPU time is the wall time that the run takes with a core to itself.
        clock = time.process_time if cores == 1 else time.perf_counter
        began = clock()
        with Trainer(row.algorithm, row.env, out=out, progress=False, **settings) as trainer:
            trainer.train()
            found |= {"frames": trainer.frames, "seconds": round(clock() - began, 1)}
            score = solved(trainer, row.env) if row.goals else trainer.evaluate(100).mean_return
        return found | {"cores": cores, "score": round(score, 3), "curve": curve_of(out)}


@functools.cache
def dataset_return(name):
    return round(DATASETS[name](name), 1)


def curve_of(run):
    """The mean training return in each stretch of the run, or an offline run's evaluations."""
    from canter._runs.curves import read_curves

    ((points,),) = read_curves([run], "frames", None)[0].values()
    parts = np.array_split(points, min(POINTS, len(points)))
    return [[int(part[-1, 0]), float(f"{part[:, 1].mean():.4g}")] for part in parts]


def finished():
    lines = RESULTS.read_text().splitlines() if RESULTS.exists() else []
    known = dict(map(json.loads, lines))
    return {row: [known[x] for n in range(3) if (x := f"{row} {n}") in known] for row in ROWS}


def median_of(runs, name):
    return statistics.median(found[name] for found in runs)


def cells(row, runs, rivals):
    if not runs:
        return (
            f"`{row.command}`",
            row.label,
            "",
            "not run",
            "",
            f"{row.target:,}" if row.target else "",
            "",
            "",
        )
    scores = [found["score"] for found in runs]
    median, largest = median_of(runs, "score"), max(map(abs, scores))
    digits = 2 if largest <= 5 and not row.goals else 1 if largest < 100 and not row.goals else 0
    target = row.target
    if row.of_data:
        target = round(row.of_data * runs[0]["data"])
    seconds = median_of(runs, "seconds")
    taken = f"{seconds:,.0f}" + f" ({runs[0]['cores']} cores)" * (runs[0]["cores"] > 1)
    if rivals:
        target = round(median_of(rivals, "score"), digits)
    if rivals and row.rival.peer:
        share = seconds / median_of(rivals, "seconds")
        taken += f", {share:.0%} of its{' (missed)' * (share > 1 / 3)}"
    missed = target is not None and (median > target if row.at_most else median < target)
    return (
        f"`{row.command}`",
        row.label,
        f"{runs[0]['frames']:,}",
        f"{median:,.{digits}f}{'%' * row.goals}",
        " / ".join(f"{score:.{digits}f}" for score in scores),
        "" if target is None else f"{'under ' * row.at_most}{target:,}{' (missed)' * missed}",
        row.published,
        taken,
    )


def write_page():
    runs, page = finished(), (DOCS / "learning.md").read_text("utf-8")
    columns = "Algorithm", "Env", "Frames", "Median", "Seeds", "Target", "Published", "Seconds"
    for job in dict.fromkeys(row.job for row in ROWS):
        own = (row for row in ROWS if row.job == job)
        text = table(columns, [cells(row, runs[row], runs.get(row.rival)) for row in own])
        pattern = rf"(?s)(<!-- {job} -->\n).*?(<!-- end -->)"
        page, count = re.subn(
            pattern, lambda m, text=text: f"{m[1]}\n{text.strip()}\n\n{m[2]}", page
        )
        assert count == 1, job
    replace_file(DOCS / "learning.md", page)
    drawn = {row: [x for x in own if "curve" in x] for row, own in runs.items()}
    draw({row: own for row, own in drawn.items() if own})


def draw(runs):
    """A panel for each env, and apart from it for each dataset."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    panels = {}
    for row in runs:
        panels.setdefault(row.label + ", offline" * bool(row.dataset), []).append(row)
    height = -(-len(panels) // 3)
    figure = Figure((11, 2.6 * height), 90, layout="constrained")
    for place, (title, rows) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(height, 3, place, title=title)
        for row in rows:
            x = np.array(runs[row][0]["curve"])[:, 0]
            y = np.array([np.interp(x, *np.array(own["curve"]).T) for own in runs[row]])
            (line,) = axes.plot(x, np.median(y, 0), label=row.short)
            axes.fill_between(x, y.min(0), y.max(0), color=line.get_color(), alpha=0.2, lw=0)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, fontsize=8)
    figure.supxlabel("frames")
    figure.supylabel("return")
    figure.savefig(DOCS / "images" / "learning.png")


def main(words, seeds, cores, page):
    if page:
        return write_page()
    rows = [row for row in ROWS if all(word in [row.job, *str(row).split()] for word in words)]
    rows = [row for row in rows if not row.peer]
    for seed in range(seeds):
        for row in rows:
            found = remembered(RESULTS, f"{row} {seed}", functools.partial(run, row, seed, cores))
            print(f"{row} seed={seed}: {found['score']} in {found['seconds']} s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--cores", type=int, default=1)
    parser.add_argument("--page", action="store_true")
    with tempfile.TemporaryDirectory() as os.environ["MINARI_DATASETS_PATH"]:
        main(**vars(parser.parse_args()))
