"""Learning curves, read from runs' folders."""

import csv
import io
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from canter._errors import UsageError, nearest
from canter.trainers import _run

_MAX_BYTES = 2**28


def read_curves(
    folders: Sequence[Path], x: str, metric: str | None
) -> tuple[dict[str, list[np.ndarray]], str]:
    """For each label, the [points, 2] of each of its seeds. And the metric that was taken."""
    groups = _groups(folders)
    tables = {run: _columns(run / "metrics.csv") for runs in groups.values() for run in runs}
    if metric is None:  # an offline run has only evaluations
        metric = (
            "return" if all(any(t.get("return", ())) for t in tables.values()) else "eval_return"
        )
    curves = {run: _curve(run, table, x, metric) for run, table in tables.items()}
    return {label: [curves[run] for run in runs] for label, runs in groups.items()}, metric


def _groups(folders: Sequence[Path]) -> dict[str, list[Path]]:
    """Runs are seeds of one experiment if their configs differ in nothing else."""
    alike: dict[str, dict[Path, object]] = {}
    for folder in (Path(os.path.abspath(folder.expanduser())) for folder in folders):
        files = [*folder.glob("metrics.csv")] or sorted(folder.glob("*/metrics.csv"))
        if not files:
            raise UsageError(f"there is no metrics.csv in {folder}, or in a folder inside it")
        for run in (file.parent for file in files):
            config = _run.read_config(run) if (run / "config.yaml").exists() else {"of": run}
            seed, _ = config.pop("seed", None), config.pop("seeds", None)
            key = repr(sorted(config.items()))
            while seed in (own := alike.setdefault(key, {})).values() and run not in own:
                key += "again"  # a repeated seed would narrow the band
            own[run] = seed
    groups = [list(runs) for runs in alike.values()]
    names = [Path(os.path.commonpath(runs)) for runs in groups]
    if len(set(names)) < len(names):
        names = [runs[0] for runs in groups]
    root = Path(os.path.commonpath([name.parent for name in names]))
    return {str(name.relative_to(root)): runs for name, runs in zip(names, groups, strict=True)}


def _columns(file: Path) -> dict[str, Sequence[str]]:
    if file.stat().st_size > _MAX_BYTES:
        raise UsageError(f"{file} is larger than 256 MiB")
    try:
        text = file.read_text("utf-8-sig")
        # A run that goes on may be in the middle of its last line.
        rows = [row for row in csv.reader(io.StringIO(text[: text.rfind("\n") + 1])) if row]
        return {name: values for name, *values in zip(*rows, strict=True)}
    except (ValueError, csv.Error):
        raise UsageError(f"{file} is no table of UTF-8 text with rows of one length") from None


def _curve(run: Path, table: dict[str, Sequence[str]], x: str, metric: str) -> np.ndarray:
    for name in (x, metric):
        if table and name not in table:
            raise UsageError(f'{run} has no metric "{name}"{nearest(name, table)}')
    pairs = [
        pair for pair in zip(table.get(x, ()), table.get(metric, ()), strict=True) if all(pair)
    ]
    try:
        points = np.array(pairs, float).reshape(-1, 2)
    except ValueError as error:
        raise UsageError(f"{run / 'metrics.csv'} holds what is no number: {error}") from None
    if not np.isfinite(points).all(1).any():
        raise UsageError(f'{run} has no value of "{metric}" yet')
    points = points[np.isfinite(points[:, 0])]
    return points[points[:, 0].argsort(kind="stable")]
