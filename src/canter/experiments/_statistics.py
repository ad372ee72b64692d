"""Estimates over few runs, with stratified bootstrap intervals (Agarwal et al. 2021).

Scores are a sequence for each env, with a number for each run. Every env counts alike.
"""

import functools
import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from canter._errors import UsageError

Scores: TypeAlias = Sequence[ArrayLike] | np.ndarray
RESAMPLES = 2000
CONFIDENCE = 0.95


class Estimate(NamedTuple):
    """A value and its 95% interval. With one run of an env, the interval is NaN.

    >>> from canter.experiments import interquartile_mean
    >>> interquartile_mean([[3.0]])
    Estimate(value=3.0, low=nan, high=nan)
    """

    value: float
    low: float
    high: float


def interquartile_mean(scores: Scores) -> Estimate:
    """The mean of the runs, without the lowest and the highest quarter, rounded down.

    >>> from canter.experiments import interquartile_mean
    >>> interquartile_mean([[1, 2, 3, 1000]]).value
    2.5
    """
    envs, random = _checked(scores), np.random.default_rng(0)
    pooled = np.concatenate(envs)
    order, weights = pooled.argsort(), np.hstack([_weights(len(x), random) for x in envs])
    cut = len(pooled) // 4 / len(pooled) * len(envs)
    above = weights[:, order].cumsum(1).clip(cut, len(envs) - cut)
    means = np.diff(above, prepend=cut) @ pooled[order] / (len(envs) - 2 * cut)
    return Estimate(*map(float, _interval(means, envs)))


def probability_of_improvement(first: Scores, second: Scores) -> Estimate:
    """The chance that a run of `first` beats one of `second` on a random env. A tie counts half.

    >>> from canter.experiments import probability_of_improvement
    >>> probability_of_improvement([[2, 3]], [[1, 2]]).value
    0.875
    """
    ours, theirs, random = _checked(first), _checked(second), np.random.default_rng(0)
    if len(ours) != len(theirs):
        raise UsageError(f"one has scores on {len(ours)} envs, and the other on {len(theirs)}")
    chances = np.zeros(RESAMPLES + 1)
    for x, y in zip(ours, theirs, strict=True):
        y = np.sort(y)
        below = np.pad(_weights(len(y), random).cumsum(1), ((0, 0), (1, 0)))
        beaten = (below[:, y.searchsorted(x, "left")] + below[:, y.searchsorted(x, "right")]) / 2
        chances += (_weights(len(x), random) * beaten).sum(1) / len(ours)
    return Estimate(*(round(float(x), 12) for x in _interval(chances, ours + theirs)))


def performance_profile(scores: Scores, thresholds: ArrayLike) -> np.ndarray:
    """[3, thresholds]: the share of runs that score above each, and the ends of its interval.

    >>> from canter.experiments import performance_profile
    >>> performance_profile([[0, 1], [1, 1]], [0.5, 1])[0].tolist()
    [0.75, 0.0]
    """
    envs, random = _checked(scores), np.random.default_rng(0)
    shares = [_weights(len(x), random) @ (x[:, None] > np.asarray(thresholds)) for x in envs]
    return _interval(np.mean(shares, 0), envs)


def mean_band(curves: np.ndarray) -> np.ndarray:
    """[3, points] of [runs, points]: their mean, and the ends of its interval at each point."""
    return _interval(_weights(len(curves), np.random.default_rng(0)) @ curves, [curves])


def _checked(scores: Scores) -> list[np.ndarray]:
    envs = [np.asarray(own, float) for own in scores]
    if not envs or any(x.ndim != 1 or not len(x) or not np.isfinite(x).all() for x in envs):
        raise UsageError("scores are a list for each env, with a finite number for each run")
    return envs


def _weights(runs: int, random: np.random.Generator) -> np.ndarray:
    """[1 + resamples, runs]: each run's share in the data itself, and then in each resample."""
    even = np.full(runs, 1 / runs)
    return np.vstack([even, random.multinomial(runs, even, RESAMPLES) / runs])


def _interval(values: np.ndarray, strata: Sequence[np.ndarray]) -> np.ndarray:
    """The expanded percentile interval (Hesterberg 2015). The plain one is too narrow."""
    runs = min(map(len, strata))
    if runs < 2:
        return np.stack([values[0], *[values[0] * math.nan] * 2])
    widened = _student(sum(len(x) - 1 for x in strata)) * math.sqrt(runs / (runs - 1))
    tail = NormalDist().cdf(-widened)
    return np.concatenate([values[:1], np.quantile(values[1:], [tail, 1 - tail], axis=0)])


@functools.cache
def _student(freedom: int) -> float:
    """The t within which `CONFIDENCE` lies. For t = sqrt(n) tan(a), a has the density cos^(n-1)."""
    angles = np.linspace(0, math.pi / 2, 100_001)
    mass = (np.cos(angles) ** (freedom - 1)).cumsum()
    return math.sqrt(freedom) * math.tan(np.interp(CONFIDENCE * mass[-1], mass, angles))
