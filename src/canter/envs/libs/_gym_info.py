"""Entries of Gymnasium's `info` as observations."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from canter._errors import SpecError
from canter._keys import Path, show
from canter.data import Binary, NonTensor, Unbounded
from canter.data.specs import TensorSpec
from canter.envs._frame import Arrays, writer

ACTION_MASK: Path = ("action_mask",)

Info = Mapping[str, Any]


def flat(info: Info, prefix: Path = ()) -> dict[Path, Any]:
    out: dict[Path, Any] = {}
    for name, value in info.items():
        path = (*prefix, str(name))
        out |= flat(value, path) if isinstance(value, Mapping) else {path: value}
    return out


def info_specs(samples: Sequence[Info]) -> dict[Path, TensorSpec]:
    """A spec for each entry in any of the samples, wide enough for all its values."""
    values: dict[Path, list[Any]] = {}
    for sample in samples:
        for path, value in flat(sample).items():
            values.setdefault(path, []).append(value)
    return {path: _spec_of(path, seen) for path, seen in values.items()}


def _spec_of(path: Path, values: list[Any]) -> TensorSpec:
    try:
        array = np.array([value for value in values if value is not None])
    except ValueError:  # its shape varies
        return NonTensor(())
    if not array.size or array.dtype.kind not in "biuf":
        return NonTensor(())
    if path == ACTION_MASK or array.dtype == np.bool_:
        return Binary(shape=array.shape[1:], dtype=torch.bool)
    whole = array.dtype.kind == "u" and array.dtype != np.uint8  # torch can do little with these
    return Unbounded(array.shape[1:], dtype=torch.int64 if whole else torch.from_numpy(array).dtype)


def info_writer(paths: Sequence[Path], arrays: Arrays) -> Callable[[Info, bool], None]:
    """A function of an `info` and of whether the episode is over, which copies its entries.

    A missing entry is zero, or None if it is no tensor. A running episode must have its mask.
    """
    entries = [(path, arrays[path], writer(arrays[path], path)) for path in paths]

    def write(info: Info, over: bool) -> None:
        for path, array, write_entry in entries:
            value: Any = info
            for name in path:
                value = value.get(name) if isinstance(value, dict | Mapping) else None
            if array.dtype == object:
                write_entry(copy.deepcopy(value))
            elif value is not None:
                write_entry(value)
            elif path == ACTION_MASK and not over:
                raise SpecError(f"the env's info has no {show(path)}, though its episode goes on")
            else:
                array.fill(0)

    return write


def info_of(infos: Info, row: int) -> dict[str, Any]:
    """One env's part of a vector env's `info`, in which `"_name"` says who has `"name"`."""
    return {
        name: info_of(value, row) if isinstance(value, Mapping) else value[row]
        for name, value in infos.items()
        if not (name[0] == "_" and name[1:] in infos)
        and (f"_{name}" not in infos or infos[f"_{name}"][row])
    }


def some_action(space: Any, info: Info) -> Any:
    """An action to probe an env with: a legal one, and always the same."""
    space = copy.deepcopy(space)
    space.seed(0)
    mask = info.get("action_mask", ())
    if hasattr(space, "n") and np.shape(mask) == (space.n,):
        return space.sample(np.asarray(mask, np.int8))
    return space.sample()
