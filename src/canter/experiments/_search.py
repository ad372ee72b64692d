"""Choosing the settings of a search's trials, by Optuna's tree-structured Parzen estimator.

Trials come in rounds, and a round depends only on the rounds before it. So neither a kill nor the
order in which trials end changes what is tried.
"""

import dataclasses
import math
import re
import statistics
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from canter._config.text import parse_settings
from canter._errors import UsageError, require
from canter._trees import Options
from canter.algorithms._configs import RunConfig
from canter.experiments._trial import Result

STAGES = 4  # evaluations of a trial, of which all but the last may prune it
_TO_COMPARE = 4  # finished trials, before any is pruned
_FORMS = "log(1e-5,1e-2), uniform(0,1), int(1,10) or choice(a,b)"


@dataclasses.dataclass(frozen=True)
class Range:
    kind: str
    values: list[Any]  # its ends, or its choices

    @classmethod
    def of(cls, key: str, text: str) -> "Range":
        if not (form := re.fullmatch(r"(log|uniform|int|choice) ?\((.+)\)", text.strip(), re.I)):
            raise UsageError(f"cannot search {key}={text:.80}: write {_FORMS}")
        kind, values = form[1].lower(), parse_settings([f"values=[{form[2]}]"])["values"]
        allowed = (int,) if kind == "int" else (int, float)
        are_ends = len(values) == 2 and all(type(x) in allowed for x in values)
        least = 0 if kind == "log" else -float("inf")
        if kind != "choice" and not (are_ends and least < values[0] < values[1] < float("inf")):
            numbers = "whole numbers" if kind == "int" else "numbers" + " above 0" * (kind == "log")
            raise UsageError(f"cannot search {key}={text:.80}: {kind} takes two rising {numbers}")
        if key in ("total_frames", "eval_every", "eval_episodes") or key.startswith("env_kwargs"):
            raise UsageError(f"trials with different {key} cannot be compared: use a grid")
        return cls(kind, values)

    def examples(self) -> list[object]:
        """Values that a config must take: also a fraction, if the range has any."""
        if self.kind in ("choice", "int"):
            return self.values
        return [*self.values, self.values[0] + (self.values[1] - self.values[0]) / math.pi]

    def distribution(self, optuna: Any) -> object:
        kinds = optuna.distributions
        if self.kind == "choice":  # by index, since Optuna takes no lists
            return kinds.CategoricalDistribution(range(len(self.values)))
        if self.kind == "int":
            return kinds.IntDistribution(*self.values)
        return kinds.FloatDistribution(*self.values, log=self.kind == "log")

    def value(self, drawn: float) -> object:
        if self.kind == "choice":
            return self.values[int(drawn)]
        low, high = self.values
        return int(drawn) if self.kind == "int" else min(max(float(f"{drawn:.3g}"), low), high)


Space = dict[str, Range]


def space_of(config: type[RunConfig], given: Mapping[str, str], fixed: Options) -> Space:
    """What is `given`, or else the algorithm's own, without the keys that are `fixed`."""
    require("optuna", "optuna")
    if not given:
        tables = (vars(owner).get("search_space", {}) for owner in reversed(config.__mro__))
        given = {key: x for table in tables for key, x in table.items() if key not in fixed}
    if not given:
        raise UsageError("the settings fix every key that is searched by default: give --search")
    return {key: Range.of(key, text) for key, text in given.items()}


@dataclasses.dataclass(frozen=True)
class Tried:
    drawn: dict[str, float]
    result: Result
    evaluations: list[float]


def draw(space: Space, history: Sequence[Tried], count: int) -> list[dict[str, float]]:
    """The next round. A trial that failed counts as worse than all, so that its region is left."""
    optuna = require("optuna", "optuna")
    kinds, states = {k: x.distribution(optuna) for k, x in space.items()}, optuna.trial.TrialState
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            sampler = optuna.samplers.TPESampler(
                seed=len(history), n_startup_trials=8, constant_liar=True
            )
        study = optuna.create_study(direction="maximize", sampler=sampler)
        for own in history:
            trial = optuna.trial.create_trial(
                state=states.PRUNED if own.result.score is None else states.COMPLETE,
                value=own.result.score,
                params=own.drawn,
                distributions=kinds,
                intermediate_values=dict(
                    enumerate(own.evaluations * (own.result.state == "pruned"))
                ),
            )
            study.add_trial(trial)
        return [study.ask(kinds).params for _ in range(count)]
    finally:
        optuna.logging.set_verbosity(verbosity)


def floors(history: Sequence[Tried]) -> tuple[float, ...]:
    """For each evaluation, the median of the finished trials' best up to it."""
    curves = [own.evaluations for own in history if own.result.state == "finished"]
    if len(curves) < _TO_COMPARE:
        return ()
    stages = range(1, min(map(len, curves)) + 1)
    return tuple(statistics.median(max(own[:stage]) for own in curves) for stage in stages)
