"""Return estimates on plain tensors, shaped [..., time, 1] unless `time_dim` says otherwise.

`done` cuts the sum, and `terminated`, which defaults to it, also drops the value of the next
state. `gamma` and `lmbda` are numbers, or tensors with an entry for each step.
"""

from torch import Tensor

from canter.objectives.value._scan import Factor, bootstrap, checked, scan

__all__ = [
    "generalized_advantage_estimate",
    "td0_return_estimate",
    "td1_return_estimate",
    "td_lambda_return_estimate",
    "vec_generalized_advantage_estimate",
    "vec_td1_return_estimate",
    "vec_td_lambda_return_estimate",
]


def generalized_advantage_estimate(
    gamma: Factor,
    lmbda: Factor,
    state_value: Tensor,
    next_state_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor | None = None,
    *,
    time_dim: int = -2,
) -> tuple[Tensor, Tensor]:
    """The advantage and the value target, A + V (Schulman et al. 2016, eq. 16).

    A[t] = r[t] + gamma V'[t] - V[t] + gamma lambda A[t + 1]

    >>> import torch
    >>> from canter.objectives.value.functional import generalized_advantage_estimate
    >>> zero, one, never = torch.zeros(3, 1), torch.ones(3, 1), torch.zeros(3, 1, dtype=torch.bool)
    >>> generalized_advantage_estimate(1.0, 0.5, zero, zero, one, never)[0].T
    tensor([[1.7500, 1.5000, 1.0000]])
    """
    out = scan(gamma, lmbda, state_value, next_state_value, reward, done, terminated, time_dim)
    return out, out + state_value


def td0_return_estimate(
    gamma: Factor,
    next_state_value: Tensor,
    reward: Tensor,
    terminated: Tensor | None = None,
    *,
    done: Tensor | None = None,
) -> Tensor:
    """The one-step return, r + gamma V' (Sutton and Barto 2018, section 6.1)."""
    if (flag := done if terminated is None else terminated) is None:
        raise TypeError("td0_return_estimate needs terminated, or done in its place")
    values = {"next_state_value": next_state_value}
    (flag,) = checked(reward, values, {"terminated": flag}, {"gamma": gamma})
    return reward + bootstrap(gamma, next_state_value, flag)


def td1_return_estimate(
    gamma: Factor,
    next_state_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor | None = None,
    *,
    time_dim: int = -2,
) -> Tensor:
    """The discounted sum of rewards, with V' added where the data ends short of a termination."""
    return scan(gamma, 1.0, None, next_state_value, reward, done, terminated, time_dim)


def td_lambda_return_estimate(
    gamma: Factor,
    lmbda: Factor,
    next_state_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor | None = None,
    *,
    time_dim: int = -2,
) -> Tensor:
    """The lambda-return (Sutton and Barto 2018, section 12.8).

    G[t] = r[t] + gamma ((1 - lambda) V'[t] + lambda G[t + 1])
    """
    return scan(gamma, lmbda, None, next_state_value, reward, done, terminated, time_dim)


vec_generalized_advantage_estimate = generalized_advantage_estimate
vec_td1_return_estimate = td1_return_estimate
vec_td_lambda_return_estimate = td_lambda_return_estimate
