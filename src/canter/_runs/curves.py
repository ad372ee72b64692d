"""Learning curves, read from runs' folders."""

import csv
import io
import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from canter._errors import UsageError, nearest
from canter._runs import run_folder

_MAX_BYTES = 2**28


def read_curves(
    folders: Sequence[Path], x: str, metric: str | None
) -> tuple[dict[str, list[np.ndarray]], str]:
    """For each label, the [points, 2] of each of its seeds. And the metric that was taken."""
    tables = {file.parent: columns_of(file) for folder in folders for file in _files(folder)}
    if metric is None:  # an offline run has only evaluations
        lacking = [
            t
            for t in tables.values()
            if any(t.get("eval_return", ())) and not any(t.get("return", ()))
        ]
        metric = "eval_return" if lacking else "return"
    curves = {run: curve_of(run, table, x, metric) for run, table in tables.items()}
    if not (runs := [run for run, curve in curves.items() if len(curve)]):
        raise UsageError(f'no run has a value of "{metric}" yet')
    for run in sorted(curves.keys() - runs):
        warnings.warn(f'{run} is left out: it has no value of "{metric}" yet', stacklevel=2)
    return {label: [curves[run] for run in own] for label, own in _groups(runs).items()}, metric


def _files(folder: Path) -> list[Path]:
    folder = Path(os.path.abspath(folder.expanduser()))
    inside = (*folder.glob("*/metrics.csv"), *folder.glob("*/seed-*/metrics.csv"))
    if not (files := [*folder.glob("metrics.csv")] or sorted(inside)):
        raise UsageError(f"there is no metrics.csv in {folder}, or in a folder inside it")
    return files


def _groups(runs: Sequence[Path]) -> dict[str, list[Path]]:
    """Runs are seeds of one experiment if their configs differ in nothing else."""
    alike: dict[str, dict[str, Path]] = {}
    for run in runs:
        config = (
            run_folder.read_config(run).values if (run / "config.yaml").exists() else {"of": run}
        )
        seed, key = repr(config.pop("seed", None)), repr(sorted(config.items()))
        while seed in alike.setdefault(key, {}):
            key += "again"  # a repeated seed would narrow the band
        alike[key][seed] = run
    groups = [list(own.values()) for own in alike.values()]
    names = [_name(own) for own in groups]
    if len(set(names)) < len(names):
        names = [own[0] for own in groups]
    root = Path(os.path.commonpath([name.parent for name in names]))
    return {str(name.relative_to(root)): own for name, own in zip(names, groups, strict=True)}


def _name(seeds: list[Path]) -> Path:
    """The folder of a run with several seeds, or what the names of separate runs have in common."""
    if len(seeds) == 1:
        return seeds[0]
    shared = os.path.commonprefix([str(seed) for seed in seeds])  # noqa: RUF071
    return Path(re.sub(r"/seed-\d*$|[-_]+\d*$", "", shared))


def column_of(run: Path, name: str) -> list[float]:
    """The values that a run has logged so far."""
    file = run / "metrics.csv"
    return [float(x) for x in columns_of(file).get(name, ()) if x] if file.exists() else []


def columns_of(file: Path) -> dict[str, Sequence[str]]:
    if file.stat().st_size > _MAX_BYTES:
        raise UsageError(f"{file} is larger than 256 MiB")
    try:
        text = file.read_text("utf-8-sig")
        # A run that goes on may be in the middle of its last line.
        rows = [row for row in csv.reader(io.StringIO(text[: text.rfind("\n") + 1])) if row]
        return {name: values for name, *values in zip(*rows, strict=True)}
    except (ValueError, csv.Error):
        raise UsageError(f"{file} is no table of UTF-8 text with rows of one length") from None


def curve_of(run: Path, table: dict[str, Sequence[str]], x: str, metric: str) -> np.ndarray:
    for name in (x, metric):
        if table and name not in table:
            hint = nearest(name, table, f"it has {', '.join(table):.500}")
            raise UsageError(f'{run} has no metric "{name}"{hint}')
    pairs = [
        pair for pair in zip(table.get(x, ()), table.get(metric, ()), strict=True) if all(pair)
    ]
    try:
        points = np.array(pairs, float).reshape(-1, 2)
    except ValueError as error:
        raise UsageError(f"{run / 'metrics.csv'} holds what is no number: {error}") from None
    points = points[np.isfinite(points[:, 0])]
    return points[points[:, 0].argsort(kind="stable")]
