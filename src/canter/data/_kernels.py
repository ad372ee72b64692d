"""Running statistics and sums on the CPU, where torch would spend its time on calls."""

import numpy as np

from canter._jit import kernel


@kernel
def merge_moments(
    values: np.ndarray,
    chosen: np.ndarray,
    decay: float,
    count: np.ndarray,
    mean: np.ndarray,
    var: np.ndarray,
) -> None:
    """`RunningMoments.update` for [rows, size] values. It spoils `chosen`."""
    rows, size = values.shape
    centre, spread, added = np.zeros(size), np.zeros(size), 0
    for i in range(rows):
        for j in range(size):
            chosen[i] &= np.isfinite(values[i, j])
        if chosen[i]:
            added += 1
            for j in range(size):
                centre[j] += values[i, j]
    if not added:
        return
    for j in range(size):
        centre[j] /= added
    for i in range(rows):
        if chosen[i]:
            for j in range(size):
                spread[j] += (values[i, j] - centre[j]) ** 2
    count[0] = count[0] * decay + added
    share = added / count[0]
    for j in range(size):
        delta = centre[j] - mean[j]
        var[j] = (1 - share) * (var[j] + share * delta**2) + share * spread[j] / added
        mean[j] += share * delta


@kernel
def sum_episodes(sums: np.ndarray, ended: np.ndarray, carry: np.ndarray, gamma: float) -> None:
    """Turns [envs, time, size] values into their discounted sums since each episode's start."""
    envs, steps, size = sums.shape
    if ended.shape != (envs, steps) or carry.shape != (envs, size):
        raise ValueError("the batch has other envs than those whose episodes are counted")
    for i in range(envs):
        for j in range(size):
            total = carry[i, j]
            for t in range(steps):
                sums[i, t, j] += gamma * total
                total = 0.0 if ended[i, t] else sums[i, t, j]
            carry[i, j] = total
