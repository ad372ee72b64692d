"""Return estimates on plain tensors, shaped [..., time, 1] unless `time_dim` says otherwise.

`done` cuts the sum, and `terminated`, which defaults to it, also drops the value of the next
state. `gamma` and `lmbda` are numbers, or tensors with an entry for each step.
"""

from contextlib import suppress

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from canter._capture import in_graph
from canter.objectives.value._scan import Factor, bootstrap, checked, scan

__all__ = [
    "generalized_advantage_estimate",
    "td0_return_estimate",
    "td1_return_estimate",
    "td_lambda_return_estimate",
    "vec_generalized_advantage_estimate",
    "vec_td1_return_estimate",
    "vec_td_lambda_return_estimate",
    "vtrace_advantage_estimate",
]

_MANY = 32_768  # elements; below this `torch.where` costs less than a visit to numpy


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
    if not in_graph() and reward.numel() >= _MANY and not isinstance(gamma, Tensor):
        with suppress(RuntimeError):  # under `torch.vmap` a tensor has no memory to read
            if _is_plain(next_state_value) and _is_plain(reward) and flag.is_cpu:
                return _td0_with_numpy(float(gamma), next_state_value, reward, flag)
    return reward + bootstrap(gamma, next_state_value, flag)


def _is_plain(x: Tensor) -> bool:
    """Whether `x` is float32 on the CPU, with no derivative to carry."""
    has_derivative = x.requires_grad or forward_ad.unpack_dual(x).tangent is not None
    return type(x) is Tensor and x.is_cpu and x.dtype is torch.float32 and not has_derivative


def _td0_with_numpy(gamma: float, next_value: Tensor, reward: Tensor, terminated: Tensor) -> Tensor:
    """The same numbers in under half the time: on the CPU, `torch.where` is not vectorised."""
    # The value's bits are multiplied by 0 or 1, as integers, which clears a NaN too.
    out = (next_value.numpy().view(np.int32) * ~terminated.numpy()).view(np.float32)
    with np.errstate(all="ignore"):
        out *= gamma
        out += reward.numpy()
    return torch.from_numpy(out)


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


def vtrace_advantage_estimate(
    gamma: Factor,
    log_pi: Tensor,
    log_mu: Tensor,
    state_value: Tensor,
    next_state_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor | None = None,
    rho_thresh: Factor = 1.0,
    c_thresh: Factor = 1.0,
    time_dim: int = -2,
) -> tuple[Tensor, Tensor]:
    """The advantage and the value target v of V-trace (Espeholt et al. 2018, section 4).

    The actions came from mu, and pi is the present policy. With their ratio cut off at each
    threshold to give rho and c:

    v[t] = V[t] + rho[t] (r[t] + gamma V'[t] - V[t]) + gamma c[t] (v[t + 1] - V[t + 1])
    A[t] = rho[t] (r[t] + gamma v[t + 1] - V[t])
    """
    values = {"log_pi": log_pi, "log_mu": log_mu, "state_value": state_value}
    flags = {"done": done, "terminated": done if terminated is None else terminated}
    done, terminated = checked(reward, values, flags, {})
    ratio = (log_pi - log_mu).exp()
    rho, c = ratio.clamp(max=rho_thresh), ratio.clamp(max=c_thresh)
    step = rho * (td0_return_estimate(gamma, next_state_value, reward, terminated) - state_value)
    zero = torch.zeros_like(step)
    gain = scan(gamma, c, zero, zero, step, done, terminated, time_dim)  # v - V
    steps = reward.shape[time_dim]
    later = torch.cat([gain.narrow(time_dim, 1, steps - 1), zero.narrow(time_dim, 0, 1)], time_dim)
    return step + rho * bootstrap(gamma, later, done | terminated), state_value + gain


vec_generalized_advantage_estimate = generalized_advantage_estimate
vec_td1_return_estimate = td1_return_estimate
vec_td_lambda_return_estimate = td_lambda_return_estimate
