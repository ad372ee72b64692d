"""What a report says: its tables, its notes, and the numbers behind its figures."""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from canter._errors import score_text
from canter._runs.trust import printable
from canter.experiments._reading import Run, Setting, differing
from canter.experiments._statistics import (
    Estimate,
    interquartile_mean,
    probability_of_improvement,
)
from canter.experiments._trial import Result

Value: TypeAlias = str | int | float | Estimate | None
_ALL_PAIRS = 6  # settings, beyond which only the best is held against the others
_SEEDS, _RUNS = 3, 5  # on each env, and in all, below which an interval says too little
_MAX_KEYS = 12


@dataclasses.dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Value]]


class Comparison:
    """`scores` has, for each env, the scores of each setting's runs, the best setting first."""

    def __init__(
        self, settings: Sequence[Setting], searched: Sequence[Result], metric: str, is_chosen: bool
    ) -> None:
        self.settings, self.metric = settings, metric
        self.notes: list[str] = []
        ended = [run for own in settings for run in own.runs if has_ended(run)]
        self._evaluated = not is_chosen and all(run.result.score is not None for run in ended)
        self.estimates: dict[tuple[str, str], Estimate] = {}
        self.scores = self._scores()
        self.normalized = self._normalized()
        self.overall = {label: interquartile_mean(own) for label, own in self.normalized.items()}
        self.overall = dict(sorted(self.overall.items(), key=lambda pair: -pair[1].value))
        self.finals = self._finals()
        tables = [self.finals, self._overall(), self._pairs(), self._keys(), self._failures()]
        self.tables = [table for table in tables if table.rows]
        self._explain(searched)

    def _score(self, run: Run) -> float | None:
        if not has_ended(run):
            return None
        return run.result.score if self._evaluated else run.finals.get(self.metric)

    def _scores(self) -> dict[str, dict[str, list[float]]]:
        """A run that failed takes the lowest score on its env, so that failing cannot pay."""
        found: dict[str, dict[str, list[float]]] = {own.env: {} for own in self.settings}
        for own in self.settings:
            found[own.env][own.label] = [x for x in map(self._score, own.runs) if x is not None]
        lowest = {
            env: min(itertools.chain(*own.values()), default=None) for env, own in found.items()
        }
        for own in self.settings:
            if (low := lowest[own.env]) is not None:
                found[own.env][own.label] += [low] * sum(x.result.failed for x in own.runs)
            if scores := found[own.env][own.label]:
                self.estimates[own.env, own.label] = interquartile_mean([scores])
        return {
            env: dict(
                sorted(
                    own.items(),
                    key=lambda x: -self.estimates[env, x[0]].value if x[1] else math.inf,
                )
            )
            for env, own in found.items()
        }

    def _normalized(self) -> dict[str, list[np.ndarray]]:
        """From 0 to 1 on each env, for the settings that have scores on all of several."""
        envs = list(self.scores.values())
        found: dict[str, list[np.ndarray]] = {
            label: [] for label in envs[0] if len(envs) > 1 and all(own.get(label) for own in envs)
        }
        for own in envs if found else ():
            low, high = (f(itertools.chain(*own.values())) for f in (min, max))
            for label, scores in found.items():
                scores.append(
                    (np.array(own[label]) - low) / (high - low)
                    if high > low
                    else np.ones(len(own[label]))
                )
        return found

    def _finals(self) -> Table:
        by_name, rows = {(own.env, own.label): own for own in self.settings}, []
        for env, own in self.scores.items():
            for label, scores in own.items():
                runs = by_name[env, label].runs
                failed = sum(run.result.failed for run in runs)
                waiting = sum(self._score(run) is None for run in runs) - failed
                middle = [float(f(scores)) if scores else None for f in (np.mean, np.median)]
                rows.append(
                    (
                        env,
                        label,
                        len(runs),
                        failed,
                        waiting,
                        self.estimates.get((env, label)),
                        *middle,
                    )
                )
        columns = "Env", "Setting", "Runs", "Failed", "Unfinished", "IQM", "Mean", "Median"
        return Table("Final scores", columns, rows)

    def _overall(self) -> Table:
        return Table(
            "Across envs", ("Setting", "IQM of normalised scores"), [*self.overall.items()]
        )

    def _pairs(self) -> Table:
        arenas: dict[str, dict[str, Sequence[Sequence[float] | np.ndarray]]] = {
            "all": {label: self.normalized[label] for label in self.overall}
        }
        arenas |= {env: {k: [x] for k, x in own.items() if x} for env, own in self.scores.items()}
        rows = []
        for env, own in arenas.items():
            pairs = itertools.combinations(own, 2)
            for first, second in (
                pairs if len(own) <= _ALL_PAIRS else itertools.islice(pairs, len(own) - 1)
            ):
                chance = probability_of_improvement(own[first], own[second])
                verdict = (
                    "better" if chance.low > 0.5 else "worse" if chance.high < 0.5 else "not clear"
                )
                is_enough = all(map(_is_enough, (own[first], own[second])))
                rows.append((env, first, second, chance, verdict if is_enough else "too few seeds"))
        return Table("Which beats which", ("Env", "A", "B", "Chance that A beats B", "A is"), rows)

    def _keys(self) -> Table:
        """Among the runs of one algorithm, and of those that all algorithms have."""
        rows: list[Sequence[Value]] = []
        for env in self.scores:
            same = [own for own in self.settings if own.env == env]
            for key in differing(same):
                values: dict[str, list[str]] = {}
                for own in (own for own in same if key in own.keys):
                    values.setdefault(printable(own.keys[key]), []).append(own.label)
                if len(values) > 1 and key != "algorithm":
                    parts = [f"{value} ({_some(labels)})" for value, labels in values.items()]
                    rows.append((env, printable(key), _some(parts, "; ", _MAX_KEYS)))
        return Table("Keys that differ", ("Env", "Key", "Values"), rows)

    def _failures(self) -> Table:
        results = [run.result for own in self.settings for run in own.runs if run.result.failed]
        rows = [(printable(str(x.folder)), x.state, printable(x.message)) for x in results]
        return Table("Failed runs", ("Run", "How", "Cause"), rows)

    def _explain(self, searched: Sequence[Result]) -> None:
        note = self.notes.append
        what = "the mean return of its final evaluation"
        what = what if self._evaluated else f'the mean of "{self.metric}" over its last tenth'
        note(f"A run's score is {what}. IQM is the mean of the middle half of the runs.")
        note(f'A curve is the mean of "{self.metric}" as training logged it.')
        note("Brackets hold 95% bootstrap intervals, each for its own comparison alone.")
        if self.overall:
            note("Across envs, scores are scaled so that each env's runs go from 0 to 1.")
        absent = sorted({own.label for own in self.settings} - self.overall.keys())
        if absent and len(self.scores) > 1:
            note(f"Not compared across envs, for lack of a score on some: {_some(absent)}.")
        if few := {
            k for own in self.scores.values() for k, x in own.items() if not _is_enough([x])
        }:
            note(f"Too few seeds for a reliable interval, under {_RUNS}: {_some(sorted(few))}.")
        if failed := sum(row[3] for row in self.finals.rows):  # type: ignore[misc]
            note(f"Failed runs: {failed}. Each has its env's lowest score, and no curve.")
        if waiting := sum(row[4] for row in self.finals.rows):  # type: ignore[misc]
            note(f"Unfinished runs, which are left out: {waiting}.")
        if searched:
            states = ", ".join(f"{n} {x}" for x, n in Counter(x.state for x in searched).items())
            note(f"Left out, as they chose the setting, are the search's trials: {states}.")
        if crash := next((own for own in searched if own.state == "crashed"), None):
            note(printable(f"The first of them to crash, {crash.folder.name}: {crash.message}"))


def has_ended(run: Run) -> bool:
    return run.is_complete and run.result.state in ("finished", "unfinished")


def _is_enough(scores: Sequence[Sequence[float] | np.ndarray]) -> bool:
    return min(map(len, scores)) >= _SEEDS and sum(map(len, scores)) >= _RUNS


def _some(names: Sequence[str], between: str = ", ", most: int = 4) -> str:
    return between.join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)


def text(value: Value) -> str:
    """As a table shows it."""
    if isinstance(value, Estimate):
        interval = f" [{score_text(value.low)}, {score_text(value.high)}]"
        return score_text(value.value) + interval * (not math.isnan(value.low))
    return "" if value is None else score_text(value) if isinstance(value, float) else str(value)
