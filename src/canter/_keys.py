"""Nested keys, and moving between TensorDicts and flat dicts of their leaves."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from tensordict import TensorDict, TensorDictBase, is_tensor_collection
from tensordict.utils import is_non_tensor

Key: TypeAlias = str | tuple[Any, ...]  # as users write it
Path: TypeAlias = tuple[str, ...]  # always a flat tuple
Leaves: TypeAlias = dict[Path, Any]

STACK = "update"  # the name of the first dimension of a stack of minibatches
MASK: Path = ("collector", "mask")  # False on padding
TRAJ_IDS: Path = ("collector", "traj_ids")
SLICE_END: Path = ("collector", "slice_end")  # True on the last row of a sampled slice


def as_path(key: Key) -> Path:
    if isinstance(key, str):
        return (key,)
    if not isinstance(key, tuple) or not key:
        raise TypeError(f"a key is a string or a tuple of strings, not {key!r}")
    return tuple(name for part in key for name in as_path(part))


def as_key(key: Key) -> Key:
    """The usual spelling: a string at the root, and a flat tuple below it."""
    path = as_path(key)
    return path[0] if len(path) == 1 else path


def as_keys(keys: Key | Iterable[Key] | None) -> list[Key]:
    """A list of keys. A lone string or tuple is one key."""
    if keys is None:
        return []
    return [as_key(keys)] if isinstance(keys, str | tuple) else [as_key(key) for key in keys]


def sibling(key: Key, name: str) -> Key:
    """The key `name` in the same group as `key`."""
    return as_key((*as_path(key)[:-1], name))


def suffixed(key: Key, suffix: str) -> Key:
    return sibling(key, as_path(key)[-1] + suffix)


def show(key: Key) -> str:
    """A key as it is written in messages."""
    return repr(as_key(key)).replace("'", '"')


def leaves(td: TensorDictBase, prefix: Path = ()) -> Leaves:
    """Every tensor and non-tensor entry by its path. Nothing is copied."""
    out: Leaves = {}
    for name, value in td.items():
        if not isinstance(value, torch.Tensor) and is_group(value):
            out.update(leaves(value, (*prefix, name)))
        else:
            out[(*prefix, name)] = value
    return out


def is_group(value: object) -> bool:
    return type(value) is TensorDict or (is_tensor_collection(value) and not is_non_tensor(value))


def groups(td: TensorDictBase) -> dict[Path, tuple[int, ...]]:
    """The dimensions that each nested group has beyond `td`'s own, such as one for agents."""
    return {
        as_path(key): tuple(value.batch_size[td.ndim :])
        for key, value in td.items(include_nested=True)
        if not isinstance(value, torch.Tensor) and is_group(value) and value.ndim > td.ndim
    }


def build(
    entries: Mapping[Path, object],
    batch_size: Sequence[int],
    extra_dims: Mapping[Path, tuple[int, ...]] | None = None,
    device: torch.device | None = None,
    names: list[str | None] | None = None,
) -> TensorDict:
    """The inverse of `leaves` and `groups`. It checks nothing: shapes must already be right."""
    size = torch.Size(batch_size)
    root: dict[str, object] = {}
    nested: dict[str, Leaves] = {}
    for path, value in entries.items():
        if len(path) == 1:
            root[path[0]] = value
        else:
            nested.setdefault(path[0], {})[path[1:]] = value
    for name, inner in nested.items():
        own: tuple[int, ...] = ()
        below = None
        if extra_dims:
            own = extra_dims.get((name,), ())
            below = {p[1:]: d[len(own) :] for p, d in extra_dims.items() if p[0] == name and p[1:]}
        root[name] = build(inner, (*size, *own), below, device, names and names + [None] * len(own))
    return unchecked(root, size, device, names)


def unchecked(
    entries: dict[str, Any],
    batch_size: torch.Size,
    device: torch.device | None = None,
    names: list[str | None] | None = None,
) -> TensorDict:
    """A TensorDict without the constructor's checks, which cost more than a simulator's step."""
    return TensorDict._new_unsafe(entries, batch_size, device, names, nested=False)


def with_time(batch: TensorDictBase) -> TensorDictBase:
    batch.names = [*[None] * (batch.ndim - 1), "time"]
    return batch


def align(mask: torch.Tensor, to: torch.Tensor) -> torch.Tensor:
    """Give `mask` trailing dimensions of 1, so that it lines up with the front of `to`."""
    return mask.reshape(mask.shape + (1,) * (to.ndim - mask.ndim))
