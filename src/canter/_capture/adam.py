"""Adam (Kingma and Ba, 2015) and AdamW (Loshchilov and Hutter, 2019) in a form that traces.

The state stays in the torch optimiser, in torch's own layout, so that its `state_dict`, its
learning-rate schedulers and its eager `step` all keep working.
"""

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer

from canter._devices import widest_float


class TracedAdam:
    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self._settings: dict[int, tuple[tuple[float, ...], Tensor]] = {}  # by group
        self._state_tensors: list[Tensor] = []

    def prepare(self) -> Hashable | None:
        """Bring the settings up to date, and name the state. None if this is not plain Adam."""
        optimizer: Any = self.optimizer
        hooked = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
        if type(optimizer) not in (Adam, AdamW) or hooked:
            return None
        state_tensors, kinds = [], []
        for index, group in enumerate(optimizer.param_groups):
            if group["amsgrad"] or group["maximize"] or group["differentiable"]:
                return None
            for parameter in group["params"]:
                state = optimizer.state[parameter]
                if not state:
                    if parameter.is_complex() or not (
                        parameter.is_cpu or group["fused"] or group["capturable"]
                    ):
                        return None  # torch would keep the step count on another device
                    state["step"] = torch.zeros((), dtype=torch.float32, device=parameter.device)
                    state["exp_avg"] = torch.zeros_like(parameter)
                    state["exp_avg_sq"] = torch.zeros_like(parameter)
                state_tensors += state.values()
            numbers = tuple(
                map(float, (group["lr"], *group["betas"], group["eps"], group["weight_decay"]))
            )
            old, tensor = self._settings.get(index, (None, None))
            if tensor is None:
                device = group["params"][0].device
                tensor = torch.zeros(5, dtype=widest_float(device), device=device)
            if numbers != old:
                self._settings[index] = (
                    numbers,
                    tensor.copy_(torch.tensor(numbers, dtype=tensor.dtype)),
                )
            kinds.append((group["weight_decay"] != 0, group["decoupled_weight_decay"]))
        optimizer._opt_called = True  # or schedulers warn that they were stepped first
        self._state_tensors = state_tensors
        return tuple(kinds), tuple(map(id, state_tensors))

    def step(self, gradients: Mapping[Tensor, Tensor], ok: Tensor) -> None:
        """One update, which changes nothing unless `ok`."""
        for index, group in enumerate(self.optimizer.param_groups):
            parameters = [p for p in group["params"] if p in gradients]
            if not parameters:
                continue
            states = [self.optimizer.state[p] for p in parameters]
            lr, beta1, beta2, eps, decay = self._settings[index][1].unbind()
            count = torch.stack([state["step"] for state in states]).to(lr.dtype) + 1
            # Joined into one small tensor, so that the powers are not taken for every weight.
            scalars = torch.cat(
                [
                    torch.stack([1 - beta1, 1 - beta2, eps, decay, 1 - lr * decay]),
                    lr / (1 - beta1**count),
                    (1 - beta2**count).rsqrt(),
                ]
            )
            typed = {
                dtype: scalars.to(dtype) for dtype in dict.fromkeys(p.dtype for p in parameters)
            }
            for i, (parameter, state) in enumerate(zip(parameters, states, strict=True)):
                own = typed[parameter.dtype]
                rate1, rate2, eps, decay, shrink = own[:5].unbind()  # the rates are 1 - beta
                size, correction = own[5 + i], own[5 + len(states) + i]
                gradient, weight = gradients[parameter], parameter
                if group["weight_decay"] and group["decoupled_weight_decay"]:
                    weight = weight * shrink
                elif group["weight_decay"]:
                    gradient = gradient + decay * weight
                mean, square = state["exp_avg"], state["exp_avg_sq"]
                new_mean = _flushed(mean + rate1 * (gradient - mean))
                new_square = _flushed(square + rate2 * (gradient * gradient - square))
                weight = weight - size * new_mean / (new_square.sqrt() * correction + eps)
                for stored, new in ((parameter, weight), (mean, new_mean), (square, new_square)):
                    stored.copy_(new.where(ok, stored))
                state["step"].add_(ok)


def _flushed(moment: Tensor) -> Tensor:
    """Where gradients stay 0, moments decay into subnormal numbers, which are slow."""
    return moment.masked_fill(moment.abs() < 1e-35, 0)
