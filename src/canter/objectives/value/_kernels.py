"""The backward scan on the CPU. Sums are kept in float64."""

import numpy as np

from canter._jit import kernel


@kernel
def scan(
    gae: bool,
    steps: int,
    inner: int,
    gamma: np.ndarray,
    lmbda: np.ndarray,
    value: np.ndarray,
    next_value: np.ndarray,
    reward: np.ndarray,
    done: np.ndarray,
    terminated: np.ndarray,
    out: np.ndarray,
) -> None:
    """GAE, or else the lambda-return, over flattened [outer, steps, inner] arrays.

    `gamma` and `lmbda` have one element, or one for each reward.
    """
    # Unsigned indices spare numba its check for negative ones.
    stride = np.uint64(inner)
    varies = gamma.size > 1 or lmbda.size > 1
    g, lam = np.float64(gamma[0]), np.float64(lmbda[0])
    for row in range(reward.size // steps):
        at = np.uint64((row // inner + 1) * steps * inner + row % inner)
        later, last = 0.0, True
        for _ in range(steps):
            at -= stride
            if varies:
                g = gamma[at] if gamma.size > 1 else g
                lam = lmbda[at] if lmbda.size > 1 else lam
            own = np.float64(reward[at]) - (value[at] if gae else 0.0)
            if terminated[at]:
                later = own
            elif last or done[at]:
                later = own + g * next_value[at]
            else:
                later = (own + (g if gae else g - g * lam) * next_value[at]) + g * lam * later
            out[at], last = later, False
