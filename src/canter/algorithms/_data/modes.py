"""Dropout and batch statistics: off while a policy acts, and on while it learns from replay."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from torch import nn

from canter.objectives import LossModule

_ALWAYS_ALIKE = (
    nn.Linear,
    nn.Conv2d,
    nn.Sequential,
    nn.ModuleList,
    nn.Tanh,
    nn.ReLU,
    nn.ELU,
    nn.SiLU,
)


def set_to_eval(modules: Mapping[nn.Module, str]) -> list[nn.Module]:
    """Of these modules, with their paths, returns those that were training, apart from targets."""
    training = []
    for module, path in modules.items():
        kind = type(module)
        is_ours = kind.__module__.startswith(("canter.", "tensordict."))
        if not (is_ours or kind in _ALWAYS_ALIKE or isinstance(module, LossModule)):
            is_target = any(name.startswith("target_") for name in path.split("."))
            training += [module] if module.training and not is_target else []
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
