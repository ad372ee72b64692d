"""The process-wide settings that a worker takes over, so that it makes the same envs."""

import contextlib
import pickle
from typing import TypeAlias

import gymnasium
import torch

from canter._workers.pickling import dumps

Settings: TypeAlias = tuple[torch.dtype, dict[str, bytes]]


def settings() -> Settings:
    """Torch's default dtype, and the Gymnasium envs that the user registered."""
    specs = {}
    for name, spec in gymnasium.registry.items():
        if not str(spec.entry_point).startswith(("gymnasium.", "ale_py.", "envpool.")):
            with contextlib.suppress(Exception):  # it matters only if a worker asks for this env
                specs[name] = dumps(spec)
    return torch.get_default_dtype(), specs


def adopt(inherited: Settings) -> None:
    dtype, specs = inherited
    torch.set_default_dtype(dtype)
    for name, spec in specs.items():
        with contextlib.suppress(Exception):
            gymnasium.registry.setdefault(name, pickle.loads(spec))
