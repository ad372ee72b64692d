"""Finding runs, and sorting them into settings and envs by their configs."""

import dataclasses
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from canter._config.user_code import UNNAMED
from canter._errors import UsageError
from canter._runs import outcomes, run_folder
from canter._runs.curves import columns_of, curve_of
from canter._runs.trust import printable
from canter._trees import Options
from canter.experiments._cells import GROUP, SEARCH, Group
from canter.experiments._plan import dotted, short, text_of
from canter.experiments._trial import Result, result_of

MAX_RUNS, _DEPTH = 100_000, 6
_POINTS = 200  # that are kept of a curve
_LAST = 0.1  # the share of a run over which a metric's final value is averaged
# They change nothing that is learned, but for rounding.
_ASIDE = ("seed", "num_threads", "device", "compile", "timeout", "loggers", "log_every")
_ASIDE_TOO = ("checkpoint_every", "keep_checkpoints", "eval_every", "ray.address", "ray.resources")


@dataclasses.dataclass
class Run:
    result: Result
    is_complete: bool  # whether it has trained for all its frames
    curves: dict[str, np.ndarray]  # by metric, [points, 2]
    finals: dict[str, float]  # by metric


@dataclasses.dataclass
class Setting:
    """The seeds of one config on one env."""

    label: str
    env: str
    keys: dict[str, str]
    runs: list[Run] = dataclasses.field(default_factory=list)
    seeds: set[str] = dataclasses.field(default_factory=set)


def read(
    folders: Sequence[Path], metrics: Sequence[str], against: str
) -> tuple[list[Setting], list[Result]]:
    """The settings, and apart from them the trials of searches."""
    found: dict[Path, Path] = {}
    for folder in folders:
        if not (runs := list(_runs_under(folder.expanduser(), _DEPTH))):
            raise UsageError(f"there is no run in {folder}, or in a folder inside it")
        found |= {run.resolve(): run for run in runs}
        if len(found) > MAX_RUNS:
            raise UsageError(f"a report takes at most {MAX_RUNS:,} runs")
    settings: dict[object, Setting] = {}
    searched = []
    for whole, run in found.items():
        if whole.parent.parent.name == SEARCH and (whole.parents[2] / run_folder.STUDY).exists():
            searched.append(result_of(run))
            continue
        if not (run / "config.yaml").exists():
            raise UsageError(f"{run} is no run folder: it has no config.yaml")
        config = run_folder.read_config(run).values
        keys = {
            k: text_of(x)
            for k, x in dotted(config).items()
            if not k.startswith(_ASIDE_TOO) and k not in _ASIDE
        }
        named = outcomes.read_json(whole.parent / GROUP, Group)
        group = named or Group(short(keys["algorithm"]), short(config["env"] or "env from Python"))
        is_unnamed = config["env"] is None or any(UNNAMED in text for text in keys.values())
        key: tuple[object, ...] = (is_unnamed and group, *sorted(keys.items()))
        seed = str(config.get("seed"))
        while (
            seed in (own := settings.setdefault(key, Setting(group.label, group.env, keys))).seeds
        ):
            key = (*key, "again")  # a repeated seed would narrow the intervals
        own.seeds.add(seed)
        own.runs.append(_run(run, config, metrics, against, is_trial=named is not None))
    _tell_apart(list(settings.values()))
    return list(settings.values()), searched


def _runs_under(folder: Path, depth: int) -> Iterator[Path]:
    if (folder / "failure.json").exists() or (folder / "config.yaml").exists():
        yield folder
    elif depth and folder.is_dir():
        inside = (x for x in folder.iterdir() if not x.name.startswith("."))
        for own in sorted(inside, key=lambda path: (len(path.name), path.name)):
            yield from _runs_under(own, depth - 1)


def _run(
    folder: Path, config: Options, metrics: Sequence[str], against: str, is_trial: bool
) -> Run:
    """A trial is not complete before its evaluation. Another run may never get one."""
    if (result := result_of(folder)).failed:
        return Run(result, False, {}, {})
    table = columns_of(file) if (file := folder / "metrics.csv").exists() else {}
    table = table if table.get("frames") else {}
    curves, finals = {}, {}
    for name in (own for own in metrics if own in table or own == metrics[0]):
        if len(points := curve_of(folder, table, against, name)):
            if not np.isfinite(points).all():
                raise UsageError(f'{file} has a value of "{name}" that is not finite')
            starts = np.unique(np.linspace(0, len(points), _POINTS, endpoint=False).astype(int))
            sizes = np.diff(starts, append=len(points))[:, None]
            curves[name] = np.add.reduceat(points, starts) / sizes
            in_order = points if against == "frames" else curve_of(folder, table, "frames", name)
            finals[name] = float(
                in_order[in_order[:, 0] >= (1 - _LAST) * in_order[-1, 0], 1].mean()
            )
    frames = curve_of(folder, table, "frames", "frames")
    is_complete = bool(len(frames)) and frames[-1, 0] >= config.get("total_frames", 0)
    return Run(
        result, bool(is_complete) and (result.state == "finished" or not is_trial), curves, finals
    )


def differing(settings: Sequence[Setting]) -> list[str]:
    """The keys whose values are not the same in all."""
    keys = dict.fromkeys(key for own in settings for key in own.keys)
    return [key for key in keys if len({own.keys.get(key) for own in settings}) > 1]


def _tell_apart(settings: Sequence[Setting]) -> None:
    """An env with other arguments is another env. Settings of one name get the keys that differ."""
    for same in _grouped(settings, lambda own: own.env):
        keys = [key for key in differing(same) if key.startswith("env_kwargs.") or key == "env"]
        for own in same:
            own.env = printable(" ".join([own.env, *_words(own, keys)]))
    for same in _grouped(settings, lambda own: (own.env, own.label)):
        keys = differing(same)
        texts = [" ".join(_words(own, keys)) for own in same]
        if len(keys) > 3 or len(set(texts)) < len(same):
            places = [
                os.path.commonprefix([str(x.result.folder) for x in own.runs])  # noqa: RUF071
                for own in same
            ]
            texts = [f"({place.removesuffix('/seed-').rstrip('/-_')})" for place in places]
        counts: Counter[str] = Counter()
        for own, text in zip(same, texts, strict=True):
            counts[text] += 1
            own.label = printable(f"{own.label} {text}".strip()) + f" {counts[text]}" * (
                counts[text] > 1
            )


def _words(setting: Setting, keys: Sequence[str]) -> list[str]:
    return [f"{k.removeprefix('env_kwargs.')}={setting.keys[k]}" for k in keys if k in setting.keys]


def _grouped(settings: Sequence[Setting], key: Callable[[Setting], object]) -> list[list[Setting]]:
    groups = defaultdict(list)
    for setting in settings:
        groups[key(setting)].append(setting)
    return list(groups.values())
