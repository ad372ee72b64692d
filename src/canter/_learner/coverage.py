"""Checks that no part of a user's loss is left out in silence when it is learned in phases."""

import copy
from collections.abc import Sequence

import torch
from tensordict import TensorDictBase
from torch import nn

from canter._errors import UsageError
from canter._learner.phase import Phase
from canter._storage.generators import forked

_OURS = ("canter", "torch", "builtins")


def check_phases(
    loss: nn.Module, phases: Sequence[Phase], batch: TensorDictBase, algorithm: str
) -> None:
    """Phases call the methods of their terms, and train only their own optimiser's parameters."""
    named = [term for phase in phases for term in phase.terms or ()]
    how = f"it calls only the methods {', '.join(named)}"
    twin, names = copy.deepcopy(loss), [name for name, _ in loss.named_parameters()]
    with forked(), torch.enable_grad():
        found = twin(batch.copy()).keys()
        terms = {term: getattr(twin, term)(batch.copy()) for term in named}
    if extra := [name for name in found if name.startswith("loss") and name not in named]:
        raise UsageError(
            f'{algorithm} would never minimise "{extra[0]}": {how}, so add your term to one of them'
        )
    own = [vars(kind) for kind in type(loss).__mro__ if kind.__module__.split(".")[0] not in _OURS]
    changed = {name for space in own for name in space}
    if "forward" in changed and not changed & set(named):
        raise UsageError(f"{algorithm} never calls your loss's forward: {how}, so override those")
    reached, trained = set(), set()
    for phase in phases:
        twin.zero_grad()
        torch.stack([terms[term] for term in phase.terms or ()]).sum().backward()
        owned = set(phase._parameters())
        for name, weight in zip(names, twin.parameters(), strict=True):
            if weight.grad is not None:
                reached.add(name)
                trained |= {name} if loss.get_parameter(name) in owned else set()
    if idle := reached - trained:
        raise UsageError(
            f'{algorithm} would never train "{min(idle)}": a parameter outside the actor is '
            "trained with the critics, so use it in loss_qvalue or put it in the actor"
        )
