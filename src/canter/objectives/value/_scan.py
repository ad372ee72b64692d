"""Return estimates as one backward scan over time, in a kernel of ours or with torch."""

import torch
from torch import Tensor

from canter._capture import in_graph
from canter.objectives.value import _kernels

Factor = float | Tensor


def checked(
    reward: Tensor, values: dict[str, Tensor], flags: dict[str, Tensor], factors: dict[str, Factor]
) -> list[Tensor]:
    """Refuse shapes that would broadcast by accident. Returns the flags, shaped like `reward`."""
    shape = reward.shape
    for name, value in values.items():
        if value.shape != shape:
            raise ValueError(f"{name} has shape {list(value.shape)}, but reward has {list(shape)}")
    for name, factor in factors.items():
        if not isinstance(factor, Tensor):
            if not 0 <= factor <= 1:
                raise ValueError(f"{name} must be from 0 to 1, got {factor}")
        elif factor.numel() > 1:
            _spread(name, factor, shape)
    out = [x if x.shape == shape else _spread(name, x, shape) for name, x in flags.items()]
    return [x if x.dtype is torch.bool else x.bool() for x in out]


def _spread(name: str, x: Tensor, shape: torch.Size) -> Tensor:
    if x.ndim != len(shape) or any(n not in (1, m) for n, m in zip(x.shape, shape, strict=True)):
        raise ValueError(f"{name} has shape {list(x.shape)}, but reward has {list(shape)}")
    return x.expand(shape)


def bootstrap(gamma: Factor, next_value: Tensor, terminated: Tensor) -> Tensor:
    """The discounted value of the next state. Whatever lies behind a termination is ignored."""
    return gamma * torch.where(terminated, 0, next_value)


def scan(
    gamma: Factor,
    lmbda: Factor,
    value: Tensor | None,
    next_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor | None,
    time_dim: int,
) -> Tensor:
    """Generalised advantages, or lambda-returns if `value` is None."""
    values = {"next_state_value": next_value}
    if value is not None:
        values["state_value"] = value
    flags = {"done": done, "terminated": done if terminated is None else terminated}
    done, terminated = checked(reward, values, flags, {"gamma": gamma, "lmbda": lmbda})
    if not -reward.ndim <= time_dim < reward.ndim:
        raise ValueError(f"time_dim is {time_dim}, but reward has shape {list(reward.shape)}")
    arguments = (gamma, lmbda, value, next_value, reward, done, terminated, time_dim % reward.ndim)
    if in_graph() or not (reward.numel() and done.is_cpu and terminated.is_cpu):
        return _with_torch(*arguments)
    wants_gradient = torch.is_grad_enabled()
    for x in (gamma, lmbda, value, next_value, reward):
        if isinstance(x, Tensor) and (
            not x.is_cpu or x.dtype not in _FLOATS or (wants_gradient and x.requires_grad)
        ):
            return _with_torch(*arguments)
    try:
        return _with_kernel(*arguments)
    except RuntimeError:  # under `torch.vmap` a tensor has no memory for a kernel to read
        return _with_torch(*arguments)


_FLOATS = (torch.float32, torch.float64)


def _with_kernel(
    gamma: Factor,
    lmbda: Factor,
    value: Tensor | None,
    next_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor,
    time: int,
) -> Tensor:
    size, dtype = reward.shape, reward.dtype
    floats = [next_value if value is None else value, next_value, reward]
    if any(x.dtype is not dtype for x in floats):
        floats, dtype = [x.double() for x in floats], torch.float64
    out = torch.empty(size, dtype=dtype, device=reward.device)
    arrays = [x.contiguous() for x in (*floats, out, done, terminated)]
    varies = any(isinstance(x, Tensor) and x.numel() > 1 for x in (gamma, lmbda))
    factors = (
        torch.as_tensor(x, dtype=torch.float64).expand(size).contiguous() if varies else float(x)
        for x in (gamma, lmbda)
    )
    sizes = size[:time].numel(), size[time], size[time + 1 :].numel()
    _kernels.scan(value is not None, dtype, varies)(*sizes, *factors, *arrays)
    return out


def _with_torch(
    gamma: Factor,
    lmbda: Factor,
    value: Tensor | None,
    next_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor,
    time: int,
) -> Tensor:
    """Solves y[t] = a[t] + b[t] y[t + 1] by doubling, in log2(steps) rounds."""
    gamma, lmbda = (
        x.reshape(()) if isinstance(x, Tensor) and x.numel() == 1 else x for x in (gamma, lmbda)
    )
    steps = reward.shape[time]

    def ahead(x: Tensor, by: int) -> Tensor:
        by = min(by, steps)
        return torch.cat(
            [x.narrow(time, by, steps - by), torch.zeros_like(x.narrow(time, 0, by))], time
        )

    linked = ~(done | terminated) & ahead(torch.ones_like(done), 1)
    bootstrapped = bootstrap(gamma, next_value, terminated)
    a = reward + (
        torch.where(linked, bootstrapped * (1 - lmbda), bootstrapped)
        if value is None
        else bootstrapped - value
    )
    b = torch.ones_like(a) * gamma * lmbda
    by = 1
    while by < steps:
        a = a + b * ahead(a, by).where(linked, 0)
        b, linked, by = b * ahead(b, by), linked & ahead(linked, by), 2 * by
    return a
