"""Moving target networks towards the trained ones, and joining optimisers."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from canter._capture import in_graph
from canter._errors import UsageError
from canter._trees import Saved, State
from canter.objectives._targets import STEPPED, UPDATERS, delayed_networks, set_targets_to_eval
from canter.objectives.common import LossModule


class _TargetUpdate:
    """Pairs each submodule `target_<name>` of a loss with its submodule `<name>`."""

    def __init__(self, loss_module: nn.Module) -> None:
        self.loss_module = loss_module
        # The dicts that hold the tensors, since `loss.to` replaces the tensors themselves.
        self._slots: list[tuple[Any, Any, str, bool]] = []
        seen: set[int] = set()
        for online, target in _twins(loss_module):
            for kind in ("_parameters", "_buffers"):
                ours, theirs = getattr(target, kind), getattr(online, kind)
                for name, tensor in ours.items():
                    if tensor is not None and tensor is not theirs[name] and id(tensor) not in seen:
                        seen.add(id(tensor))  # a weight that networks share moves once
                        self._slots.append((ours, theirs, name, kind == "_buffers"))
        if not self._slots:
            raise UsageError(
                f"{type(loss_module).__name__} has no target network to update: "
                "make it with delay_value=True or the like"
            )
        pairs = delayed_networks(loss_module)
        UPDATERS[self] = self._targets = [pair.target for pair in pairs]
        for pair in pairs:
            if not isinstance(pair.owner, LossModule):  # which sees to that itself
                set_targets_to_eval(pair.owner)

    def _note_step(self) -> None:
        if not torch.compiler.is_compiling():
            STEPPED.update(self._targets)

    @torch.no_grad()
    def init_(self) -> None:
        """Make the targets equal to the trained networks, as after loading weights into those."""
        for targets, sources, name, _ in self._slots:
            if not is_lazy(targets[name]):
                targets[name].copy_(sources[name])


def _twins(loss: nn.Module) -> list[tuple[nn.Module, nn.Module]]:
    return [
        (pair.online.get_submodule(path), layer)
        for pair in delayed_networks(loss)
        for path, layer in pair.target.named_modules()
    ]


class SoftUpdate(_TargetUpdate):
    """Each `step` moves the targets a share `tau`, or `1 - eps`, of the way to their networks.

    Buffers move too, and those that hold whole numbers are copied.

    >>> from torch import nn
    >>> from canter.modules import QValueActor
    >>> from canter.objectives import DQNLoss, SoftUpdate
    >>> loss = DQNLoss(QValueActor(nn.Linear(4, 2), action_space="categorical"))
    >>> SoftUpdate(loss, tau=0.005).step()
    """

    def __init__(
        self, loss_module: nn.Module, *, eps: float | None = None, tau: float | None = None
    ) -> None:
        if tau is None and eps is not None:
            tau = 1 - eps
        elif tau is None or eps is not None:
            raise TypeError("give either tau or eps, which is 1 - tau")
        if not 0 <= tau <= 1:
            raise UsageError(f"tau and eps must be from 0 to 1, got a tau of {tau}")
        super().__init__(loss_module)
        self.tau = float(tau)

    @property
    def eps(self) -> float:
        return 1 - self.tau

    @eps.setter
    def eps(self, eps: float) -> None:
        self.tau = 1 - eps

    @torch.no_grad()
    def step(self) -> None:
        self._note_step()
        for targets, sources, name, is_buffer in self._slots:
            target, source = targets[name], sources[name]
            if is_lazy(target):
                continue
            if not target.is_floating_point():
                target.copy_(source)
            elif is_buffer:  # it may be infinite, as a bound is, and inf - inf is NaN
                target.copy_(target.lerp(source, self.tau).where(target.isfinite(), source))
            else:
                target.lerp_(source, self.tau)

    def state_dict(self) -> State:
        """Empty: the targets are in the loss's own."""
        return {}

    def load_state_dict(self, state: Saved) -> None:
        pass


class HardUpdate(_TargetUpdate):
    """Copies the trained networks into the targets at every so many calls of `step`.

    >>> from torch import nn
    >>> from canter.modules import QValueActor
    >>> from canter.objectives import DQNLoss, HardUpdate
    >>> loss = DQNLoss(QValueActor(nn.Linear(4, 2), action_space="categorical"))
    >>> updater = HardUpdate(loss, value_network_update_interval=100)
    >>> updater.step()
    >>> updater.state_dict()
    {'counter': 1}
    """

    def __init__(
        self, loss_module: nn.Module, *, value_network_update_interval: int = 1000
    ) -> None:
        if not value_network_update_interval >= 1:
            raise UsageError("value_network_update_interval must be at least 1")
        super().__init__(loss_module)
        self.value_network_update_interval = value_network_update_interval
        targets, _, name, _ = self._slots[0]
        self.counter: Tensor = torch.tensor(0, device=targets[name].device)  # since the last copy

    @torch.no_grad()
    def step(self) -> None:
        self._note_step()
        due = self.counter.add_(1) >= self.value_network_update_interval
        if in_graph():
            for targets, sources, name, _ in self._slots:
                targets[name].copy_(sources[name].where(due, targets[name]))
            self.counter.masked_fill_(due, 0)
        elif due:
            self.init_()
            self.counter.zero_()

    def state_dict(self) -> State:
        return {"counter": int(self.counter)}

    def load_state_dict(self, state: Saved) -> None:
        self.counter.fill_(int(state["counter"]))


def group_optimizers(*optimizers: Optimizer | None) -> Optimizer:
    """One optimiser with the groups, settings and state of several of one class.

    >>> import torch
    >>> from canter.objectives import group_optimizers
    >>> parts = [torch.optim.Adam(torch.nn.Linear(1, 1).parameters(), lr) for lr in (0.1, 0.2)]
    >>> [group["lr"] for group in group_optimizers(*parts).param_groups]
    [0.1, 0.2]
    """
    given = [optimizer for optimizer in optimizers if optimizer is not None]
    if len(kinds := {type(optimizer) for optimizer in given}) != 1:
        names = sorted(kind.__name__ for kind in kinds)
        raise UsageError(f"group_optimizers needs optimisers of one class, got {names}")
    kind: Any = kinds.pop()
    joined = kind([dict(group) for optimizer in given for group in optimizer.param_groups])
    joined.defaults.update(given[0].defaults)
    for optimizer in given:
        joined.state.update(optimizer.state)
    return joined
