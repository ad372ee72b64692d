import itertools

import numpy as np
import pytest
from scipy import stats

from canter._errors import UsageError
from canter.experiments import interquartile_mean, performance_profile, probability_of_improvement
from canter.experiments._statistics import _student, mean_band


@pytest.mark.parametrize(("envs", "runs"), [(1, 3), (1, 5), (1, 10), (3, 7), (4, 4)])
def test_estimates_are_scipys(envs, runs):
    x, y = np.random.default_rng(runs).integers(6, size=(2, envs, runs))
    assert interquartile_mean(x).value == pytest.approx(stats.trim_mean(x, 0.25, axis=None))
    wins = [stats.mannwhitneyu(a, b).statistic / runs**2 for a, b in zip(x, y, strict=True)]
    assert probability_of_improvement(x, y).value == pytest.approx(np.mean(wins))
    assert performance_profile(x, [2, 4])[0] == pytest.approx([(x > 2).mean(), (x > 4).mean()])
    assert _student(envs * runs) == pytest.approx(stats.t.ppf(0.975, envs * runs), rel=1e-3)


def test_an_env_with_more_runs_counts_no_more():
    assert interquartile_mean([[0, 0], [1] * 6]).value == pytest.approx(0.5)
    assert interquartile_mean([[0, 0], [1] * 6])[1:] == pytest.approx((0.5, 0.5))  # stratified


def test_an_interval_holds_the_quantiles_of_all_resamples():
    scores = np.array([0.0, 1, 3, 4, 8, 20])
    every = stats.trim_mean(np.array([*itertools.product(scores, repeat=6)]), 0.25, axis=1)
    tail = stats.norm.cdf(-stats.t.ppf(0.975, 5) * (6 / 5) ** 0.5)
    _, low, high = interquartile_mean([scores])
    assert (every < low).mean() < 3 * tail < 3 * (every <= low).mean() + 0.005
    assert (every > high).mean() < 3 * tail < 3 * (every >= high).mean() + 0.005


def test_intervals_of_five_runs_cover_the_truth():
    """The plain percentile interval of a mean does so in 84% of cases."""
    random = np.random.default_rng(0)
    _, low, high = mean_band(random.normal(size=(5, 2000)))
    assert 0.9 < ((low < 0) & (high > 0)).mean() < 0.97
    found = [interquartile_mean(random.normal(size=(2, 5))) for _ in range(200)]
    assert 0.9 < np.mean([low < 0 < high for _, low, high in found]) < 0.99


@pytest.mark.parametrize("scores", [[], [[]], [1, 2], [[1, np.nan]]])
def test_what_are_no_scores_is_refused(scores):
    with pytest.raises(UsageError, match="a list for each env"):
        interquartile_mean(scores)
