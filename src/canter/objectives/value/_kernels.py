"""The backward scans on the CPU. Arrays are [outer, time, inner], and sums are kept in float64."""

import numpy as np

from canter._jit import kernel


@kernel
def scan(
    gae: bool,
    gamma: np.ndarray,
    lmbda: np.ndarray,
    value: np.ndarray,
    next_value: np.ndarray,
    reward: np.ndarray,
    done: np.ndarray,
    terminated: np.ndarray,
    out: np.ndarray,
) -> None:
    """GAE, or else the lambda-return. `gamma` and `lmbda` have one element, or the full shape."""
    outer, steps, inner = reward.shape
    one_gamma, one_lmbda = gamma.size == 1, lmbda.size == 1
    g, lam = np.float64(gamma[0, 0, 0]), np.float64(lmbda[0, 0, 0])
    for i in range(outer):
        for k in range(inner):
            later = 0.0
            for t in range(steps - 1, -1, -1):
                if not one_gamma:
                    g = np.float64(gamma[i, t, k])
                if not one_lmbda:
                    lam = np.float64(lmbda[i, t, k])
                own = np.float64(reward[i, t, k]) - (value[i, t, k] if gae else 0.0)
                if terminated[i, t, k]:
                    later = own
                elif done[i, t, k] or t == steps - 1:
                    later = own + g * next_value[i, t, k]
                else:
                    own += (g if gae else g * (1 - lam)) * next_value[i, t, k]
                    later = own + g * lam * later
                out[i, t, k] = later
