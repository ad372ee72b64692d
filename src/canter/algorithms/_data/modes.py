"""Dropout and batch statistics: off while a policy acts, and on while it learns from replay."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from torch import nn

from canter.algorithms.networks._stacks import Dropout
from canter.modules import BatchRenorm1d, NoisyLinear
from canter.objectives import LossModule

_ALWAYS_ALIKE = (
    nn.Linear,
    nn.Conv2d,
    nn.Sequential,
    nn.LayerNorm,
    nn.Identity,
    nn.ModuleList,
    nn.Tanh,
    nn.ReLU,
    nn.ELU,
    nn.SiLU,
)


def set_to_eval(modules: Mapping[nn.Module, str]) -> list[nn.Module]:
    """Of these modules, with their paths, returns those that were training, apart from targets."""
    own = {
        module: path
        for module, path in modules.items()
        if isinstance(module, BatchRenorm1d | NoisyLinear | Dropout)
        or not (
            type(module).__module__.startswith(("canter.", "tensordict."))
            or isinstance(module, LossModule)
        )
    }
    if all(type(module) in _ALWAYS_ALIKE for module in own):
        return []
    is_target = {x: any(name.startswith("target_") for name in own[x].split(".")) for x in own}
    training = [module for module in own if module.training and not is_target[module]]
    for module in own:
        module.training = False
    return training


@contextmanager
def in_training_mode(modules: Sequence[nn.Module]) -> Iterator[None]:
    for module in modules:
        module.training = True
    try:
        yield
    finally:
        for module in modules:
            module.training = False
