"""Which parts of a user's objects count as their data."""

import hashlib
import io
import logging
import pickle
import sys
import threading
import zlib
from collections.abc import Collection, Sequence
from functools import partial
from types import (
    BuiltinFunctionType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, TypeAlias

import gymnasium
import numpy as np
import torch
from gymnasium.wrappers.utils import RunningMeanStd
from torch import Tensor, nn

from canter.data.specs import TensorSpec

Node: TypeAlias = Any

ATOMS = frozenset({type(None), bool, int, float, str})
# Nothing in these decides what an env does next.
IDLE: tuple[type, ...] = (
    type,
    FunctionType,
    BuiltinFunctionType,
    MethodType,
    ModuleType,
    np.ufunc,
    partial,
)
IDLE += (io.IOBase, logging.Logger, type(threading.Lock()), type(threading.RLock()))
IDLE += (np.dtype, torch.dtype, torch.device, range, slice, TensorSpec)
_DESCRIPTIONS = {"spec", "_cached_spec", "metadata", "_metadata", "_saved_kwargs"}
_DESCRIPTIONS |= {"_ezpickle_args", "_ezpickle_kwargs", "_abc_impl", "_is_protocol"}
_DESCRIPTIONS |= vars(nn.Module()).keys() - {"_parameters", "_buffers", "_modules"}
# Playing an episode again restores the objects of these.
SIMULATORS = {"mujoco", "Box2D", "ale_py", "dm_control", "pygame", "gymnasium", "pettingzoo"}
_LIBRARIES = SIMULATORS | {"canter", "numpy", "torch", "tensordict"}
_LIBRARIES |= sys.stdlib_module_names - {"__main__"}


class Objects:
    """Some objects, the `roots`, and what they held when they were new."""

    keeps_unchanged_numbers = True  # or whether a new object's own stand, as its switches do

    def __init__(self, roots: Sequence[Any], skipped: Collection[str] = ()) -> None:
        self.roots, self.skipped = list(roots), frozenset(skipped)
        self.routes = [f"{index}:{type(root).__name__}" for index, root in enumerate(roots)]
        self.first: dict[str, Any] = {}  # by route: an object as it was made, or a setting
        self.checksums: dict[str, int] = {}

    def is_idle(self, thing: object) -> bool:
        return isinstance(thing, IDLE)

    def attributes(self, thing: Any) -> dict[str, Any]:
        """Those of the instance, its slots, and under `"type."` the data of its own classes."""
        if isinstance(thing, gymnasium.Space):
            return {k: x for k, x in vars(thing).items() if k in ("_np_random", "spaces")}
        found = dict(getattr(thing, "__dict__", ()))
        is_root = any(thing is root for root in self.roots)
        for kind in filter(is_users, type(thing).__mro__):
            for name, value in vars(kind).items():
                if isinstance(value, MemberDescriptorType) and hasattr(thing, name):
                    found[name] = getattr(thing, name)
                elif is_root and _is_data(name, value):
                    found.setdefault(f"type.{name}", value)
        left_out = _DESCRIPTIONS | self.skipped if is_root else _DESCRIPTIONS
        if is_root and isinstance(thing, gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
            del found["env"]  # it is a root too, unless it is canter's
        return {k: x for k, x in found.items() if k.removeprefix("type.") not in left_out}

    def opens(self, kind: type) -> bool:
        """Whether all there is to such an object lies in its attributes."""
        if kind is SimpleNamespace:
            return True
        known = issubclass(kind, gymnasium.Env | gymnasium.Space | RunningMeanStd | nn.Module)
        ours = is_users(kind) and (
            not _is_installed(kind) or package_of(kind) in map(package_of, map(type, self.roots))
        )
        return (known or ours) and kind.__new__ is object.__new__

    def classes(self) -> dict[str, type]:
        """By name, the classes whose objects may be made."""
        own = [kind for root in self.roots for kind in type(root).__mro__ if is_users(kind)]
        places = [*(sys.modules.get(kind.__module__) for kind in own), *own]
        found = [x for place in places if place for x in vars(place).values()]
        found += map(type, self.first.values())
        users = {x.__name__: x for x in found if isinstance(x, type) and is_users(x)}
        return users | {"SimpleNamespace": SimpleNamespace}


def _is_data(name: str, value: Any) -> bool:
    """Whether an attribute of a class is."""
    is_declared = hasattr(value, "__get__") or isinstance(value, gymnasium.Space)
    return not is_declared and not name.startswith("__")


def has_own_state(thing: Any) -> bool:
    methods = [getattr(type(thing), name, None) for name in ("state_dict", "load_state_dict")]
    return all(x is not None and package_of(x) not in ("torch", "canter") for x in methods)


def package_of(code: Any) -> str:
    return (getattr(code, "__module__", None) or "builtins").partition(".")[0]


def is_users(kind: type) -> bool:
    return package_of(kind) not in _LIBRARIES


def _is_installed(kind: type) -> bool:
    return "-packages" in (getattr(sys.modules.get(kind.__module__), "__file__", None) or "")


def digest_of(thing: Any) -> str | None:
    """Tells whether two objects that cannot be saved are equal. The pickle is only hashed."""
    try:
        return hashlib.sha256(pickle.dumps(thing)).hexdigest()
    except Exception:
        return None


def checksum_of(array: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def item_route(route: str, key: Any, index: int) -> str:
    return f"{route}[{key!r}]" if type(key) in ATOMS else f"{route}.values()[{index}]"


def as_array(thing: np.ndarray | Tensor) -> np.ndarray:
    if isinstance(thing, np.ndarray):
        return thing
    return thing.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()


def plain_random(state: Any) -> Any:
    """A generator's state with lists for its arrays, which numpy takes back as they are."""
    if isinstance(state, dict):
        return {name: plain_random(value) for name, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state
