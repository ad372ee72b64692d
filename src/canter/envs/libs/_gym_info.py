"""Entries of Gymnasium's `info` as observations."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

from canter._errors import SpecError
from canter._keys import Path, show
from canter.data import Binary, NonTensor, Unbounded
from canter.data.specs import TensorSpec
from canter.envs._frame import Arrays, writer
from canter.envs._masks import named_masks

ACTION_MASK: Path = ("action_mask",)

Info = Mapping[Any, Any]
Specs = Mapping[Path, TensorSpec]


def flat(info: Info, masks: Collection[Path] = (ACTION_MASK,), at: Path = ()) -> dict[Path, Any]:
    """The leaves of `info`. Under `masks`, a tuple of arrays is a group, and None is no leaf."""
    out: dict[Path, object] = {}
    if len(names := [*map(str, info)]) > len(set(names)):
        raise SpecError(f"two keys of the env's info are written alike: {list(info)}; rename one")
    for name, value in zip(names, info.values(), strict=True):
        path = (*at, name)
        is_mask = path[:1] in masks
        if is_mask and _is_sequence(value) and any(not np.isscalar(x) for x in value):
            value = dict(enumerate(value))
        if isinstance(value, Mapping):
            out |= flat(value, masks, path)
        elif value is not None or not is_mask:
            out[path] = value
    return out


def _is_sequence(value: object) -> bool:
    is_ragged = isinstance(value, np.ndarray) and value.dtype == object and value.ndim == 1
    return is_ragged or isinstance(value, tuple | list)


def info_path(key: object) -> Path:
    """The path of a key of `info`, which may be no string, or of a tuple of such keys."""
    return (
        tuple(name for x in key for name in info_path(x)) if isinstance(key, tuple) else (str(key),)
    )


def entry(info: Any, path: Path) -> Any:
    """What is at `path` in the `info` of an env or of a vector env, or None."""
    value = info
    for depth, name in enumerate(path):
        if isinstance(value, dict | Mapping):
            group, value = value, value.get(name)
            if value is None:  # a path has the text of a key that is no string
                value = next((x for key, x in group.items() if str(key) == name), None)
            if f"_{name}" in group and isinstance(value, np.ndarray) and value.dtype == object:
                return [entry(row, path[depth + 1 :]) for row in value]
        elif _is_sequence(value) and name.isdigit() and int(name) < len(value):
            value = value[int(name)]
        else:
            return None
    return value


def info_specs(samples: Sequence[Info], actions: Specs | None = None) -> dict[Path, TensorSpec]:
    """A spec for each entry in any of the samples, wide enough for all its values."""
    actions = actions or {}
    masks = {ACTION_MASK, *((f"{path[0]}_mask",) for path in actions)}
    switches = [spec.shape for spec in actions.values() if isinstance(spec, Binary)]
    values: dict[Path, list[Any]] = {}
    for sample in samples:
        for path, value in flat(sample, masks).items():
            values.setdefault(path, []).append(value)
    specs = {path: _spec_of(observed) for path, observed in values.items()}
    for path, spec in specs.items():
        if path[:1] in masks and isinstance(spec, Unbounded):
            specs[path] = (
                Unbounded(spec.shape, dtype=torch.int8)  # Gymnasium's 0, 1 and 2
                if spec.shape in switches
                else Binary(shape=spec.shape, dtype=torch.bool)
            )
    return specs


def mask_specs(samples: Sequence[Info], actions: Specs) -> dict[Path, TensorSpec]:
    """The specs of those entries in the samples that are action masks."""
    names = named_masks([(str(name),) for sample in samples for name in sample], actions)
    own = [{name: x for name, x in sample.items() if (name,) in names} for sample in samples]
    return info_specs(own, actions)


def _spec_of(values: list[object]) -> TensorSpec:
    try:
        array = np.array([value for value in values if value is not None])
    except ValueError:  # its shape varies
        return NonTensor(())
    if not array.size or array.dtype.kind not in "biuf":
        return NonTensor(())
    if array.dtype == np.bool_:
        return Binary(shape=array.shape[1:], dtype=torch.bool)
    whole = array.dtype.kind == "u" and array.dtype != np.uint8  # torch can do little with these
    return Unbounded(array.shape[1:], dtype=torch.int64 if whole else torch.from_numpy(array).dtype)


def info_writer(paths: Sequence[Path], arrays: Arrays) -> Callable[[Info, bool], None]:
    """A function of an `info` and of whether the episode is over, which copies its entries.

    A missing entry is zero, or None if it is no tensor. A running episode must have its mask.
    """
    entries = [(path, arrays[path], writer(arrays[path], path)) for path in paths]
    parts = {path for path in paths if path[:1] == ACTION_MASK and len(path) > 1}

    def write(info: Info, over: bool) -> None:
        for path, array, write_entry in entries:
            value = info.get(path[0]) if len(path) == 1 else None
            value = entry(info, path) if value is None else value
            if array.dtype == object:
                write_entry(copy.deepcopy(value))
            elif value is not None:
                write_entry(value)
            elif path[:1] == ACTION_MASK and not over:
                raise SpecError(f"the env's info has no {show(path)}, though its episode goes on")
            else:
                array.fill(0)
        if parts and (new := flat({"action_mask": info.get("action_mask")}).keys() - parts):
            raise SpecError(
                f"the env's info has {show(min(new))}, which it lacked at first: "
                "give that mask at every step, with all options legal in place of None"
            )

    return write


def info_of(infos: Info, row: int) -> dict[object, Any]:
    """One env's part of a vector env's `info`, in which `"_name"` says who has `"name"`."""
    flags = {f"_{name}" for name in infos}
    return {
        name: info_of(value, row) if isinstance(value, Mapping) else value[row]
        for name, value in infos.items()
        if name not in flags and (f"_{name}" not in infos or infos[f"_{name}"][row])
    }


def some_action(space: spaces.Space, info: Info, observation: object = None) -> Any:
    """An action to probe an env with: a legal one, and always the same."""
    space = copy.deepcopy(space)
    space.seed(0)
    given = {**info, **(observation if isinstance(observation, Mapping) else {})}
    mask = given.get("action_mask")
    if mask is None and isinstance(space, spaces.Dict):
        mask = {name: given.get(f"{name}_mask") for name in space}
    try:
        return space.sample(_for_sampling(space, mask))
    except (AssertionError, ValueError, TypeError, LookupError, gymnasium.error.Error):
        return space.sample()  # a mask that fits no action is refused later, with the reason


def _for_sampling(space: Any, mask: Any) -> Any:
    """A mask in any form that canter takes, as Gymnasium's `sample` takes it."""
    if mask is None or isinstance(space, spaces.Box):
        return None
    if isinstance(space, spaces.Discrete):
        return np.asarray(mask, np.int8).ravel()
    if isinstance(space, spaces.MultiBinary):
        mask = np.asarray(mask, np.int8)  # switching on whatever may be on is legal in each form
        return mask if mask.shape == space.shape else mask.reshape(*space.shape, 2)[..., 1]
    if isinstance(space, spaces.MultiDiscrete):
        parts: dict[object, spaces.Space] = dict(
            enumerate(space[i] for i in range(len(space.nvec)))
        )
    else:
        parts = dict(space.items() if isinstance(space, spaces.Dict) else enumerate(space))
    if isinstance(mask, Mapping) or (_is_sequence(mask) and not np.isscalar(mask[0])):
        pieces = [entry(mask, (str(name),)) for name in parts]
    else:
        pieces = np.split(np.ravel(mask), np.cumsum([*map(_options, parts.values())])[:-1])
    masks = [_for_sampling(part, piece) for part, piece in zip(parts.values(), pieces, strict=True)]
    return dict(zip(parts, masks, strict=True)) if isinstance(space, spaces.Dict) else tuple(masks)


def _options(space: spaces.Space) -> int:
    """The length of a flat mask for `space`."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return sum(map(_options, space.values() if isinstance(space, spaces.Dict) else space))
    if isinstance(space, spaces.Box):
        return 0
    return spaces.flatdim(space) * (2 if isinstance(space, spaces.MultiBinary) else 1)
