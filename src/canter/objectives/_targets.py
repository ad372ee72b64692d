"""Target networks: which modules they are, their mode, and whether anything moves them."""

from collections.abc import Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from canter._errors import UsageError

# Kept apart from the losses and updaters, since a captured step may not change their attributes.
UPDATERS: WeakKeyDictionary[object, list[nn.Module]] = WeakKeyDictionary()  # with their targets
STEPPED: WeakSet[nn.Module] = WeakSet()  # the targets whose updater has had its `step` called
PATIENCE = 1000  # calls of a learner, within which an updater must be stepped


class Delayed(NamedTuple):
    """The submodules `<name>` and `target_<name>` of `owner`."""

    owner: nn.Module
    name: str
    online: nn.Module
    target: nn.Module


def delayed_children(owner: nn.Module) -> Iterator[Delayed]:
    for name, online in owner._modules.items():
        if online is not None and (target := owner._modules.get(f"target_{name}")) is not None:
            yield Delayed(owner, name, online, target)


def delayed_networks(loss: nn.Module) -> list[Delayed]:
    return [pair for owner in loss.modules() for pair in delayed_children(owner)]


def set_targets_to_eval(owner: nn.Module) -> None:
    """A layer that a target shares with a trained network keeps its mode."""
    if not (targets := {f"target_{x.name}": x.target for x in delayed_children(owner)}):
        return
    others = (x for name, x in owner._modules.items() if x is not None and name not in targets)
    shared = {layer for network in others for layer in network.modules()}
    for target in targets.values():
        for layer in target.modules():
            layer.training = layer.training and layer in shared


class StaleTargetGuard:
    """Refuses to go on learning towards target networks that never move.

    A first update is right as it is, so the user has until the second to move them by hand.
    """

    def __init__(self, pairs: list[Delayed], has_hook: bool) -> None:
        self._unmoved, self._has_hook = pairs, has_hook
        self._calls = 0
        self._checksums: dict[nn.Module, list[float]] = {}

    def check(self, updates: int) -> None:
        """Call it before a run of that many updates, with no code of the user's among them."""
        if self._unmoved and not 1 < self._calls <= PATIENCE:
            if not self._calls:
                networks = (x for pair in self._unmoved for x in (pair.online, pair.target))
                self._checksums = {network: _checksum(network) for network in networks}
            self._unmoved = [
                x for x in self._unmoved if x.target not in STEPPED and not self._moved(x.target)
            ]
            for pair in self._unmoved:
                if self._moved(pair.online) if self._calls else updates > 1:
                    self._refuse_if_stale(pair)
            if self._calls > PATIENCE:
                self._unmoved = []
        self._calls += 1

    def _moved(self, network: nn.Module) -> bool:
        return _checksum(network) != self._checksums[network]

    def _refuse_if_stale(self, pair: Delayed) -> None:
        name = f"{type(pair.owner).__name__}'s target_{pair.name}"
        if not self._has_hook and not any(pair.target in own for own in UPDATERS.values()):
            cause = f"{name} has no updater"
        elif self._calls > PATIENCE:
            cause = f"no updater's step has been called for {name} in {PATIENCE:,} updates"
        else:
            return
        raise UsageError(
            f"{cause}, so the loss would learn towards its first weights for ever. Give the "
            "Learner [Phase(optimizer, after=SoftUpdate(loss, tau=0.005).step)], or if you move "
            "the targets yourself, manual_target_updates=True"
        )


@torch.no_grad()
def _checksum(network: nn.Module) -> list[float]:
    weights = (x for x in network.parameters() if not is_lazy(x))
    return [x.cpu().double().square().sum().item() for x in weights]
