"""Rows that are arbitrary Python objects: copying them in, and stacking them on the way out."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict, is_tensor_collection, lazy_stack

from canter._errors import UsageError
from canter._keys import Leaves, unchecked
from canter._storage.raw import from_bytes, to_numpy


class Packed(NamedTuple):
    """A TensorDict of CPU tensors as bytes, which are smaller and stack much faster."""

    shape: tuple[Any, ...]  # batch size, device, names, and each key's tensor or group
    parts: tuple[bytes, ...]


def keep(item: object, device: torch.device | None) -> Any:
    """What a storage holds for `item`. `snapshot` and `stack` undo it."""
    item = snapshot(item, device)
    parts: list[bytes] = []
    shape = _pack(item, parts) if type(item) is TensorDict else None
    return item if shape is None else Packed(_interned(shape), tuple(parts))


@functools.lru_cache(64)
def _interned(shape: tuple[object, ...]) -> tuple[object, ...]:
    return shape


def _pack(td: TensorDict, parts: list[bytes]) -> tuple[object, ...] | None:
    entries: list[object] = []
    for key, value in td.items():
        if type(value) is torch.Tensor and value.is_cpu and value.layout is torch.strided:
            parts.append(to_numpy(value).tobytes())
            entries.append((key, value.dtype, value.shape))
        elif type(value) is TensorDict and (group := _pack(value, parts)):
            entries.append((key, None, group))
        else:
            return None
    return td.batch_size, td.device, tuple(td.names), tuple(entries)


def _unpack(
    shape: tuple[Any, ...], columns: Iterator[Iterable[bytes]], batch: tuple[int, ...]
) -> TensorDict:
    batch_size, device, names, entries = shape
    values = {
        key: from_bytes(next(columns), dtype, batch + of) if dtype else _unpack(of, columns, batch)
        for key, dtype, of in entries
    }
    td = unchecked(values, torch.Size(batch + batch_size), device)
    if any(names):
        td.names = [None] * len(batch) + list(names)
    return td


def snapshot(item: Any, device: torch.device | None = None) -> Any:
    """Copy the arrays and plain containers in `item`. Other objects are kept by reference."""
    if type(item) is Packed:
        return _unpack(item.shape, ([part] for part in item.parts), ())
    if isinstance(item, torch.Tensor) or is_tensor_collection(item):
        item = item.detach().clone()
        return item if device is None else item.to(device)
    if isinstance(item, np.ndarray):
        return item.copy()
    if type(item) is dict:
        return {key: snapshot(value, device) for key, value in item.items()}
    if type(item) in (list, tuple):
        return type(item)(snapshot(value, device) for value in item)
    return item


def pinned(item: Any) -> Any:
    if isinstance(item, torch.Tensor) or is_tensor_collection(item):
        return item.pin_memory() if item.device in (None, torch.device("cpu")) else item
    if type(item) is dict:
        return {key: pinned(value) for key, value in item.items()}
    return type(item)(map(pinned, item)) if type(item) in (list, tuple) else item


def unstack(batch: object) -> list[Any]:
    """The rows of a batch. A dict or a tuple holds parts of rows; anything else holds rows."""
    if isinstance(batch, dict | tuple):
        parts = [unstack(part) for part in (batch.values() if isinstance(batch, dict) else batch)]
        if len(set(map(len, parts))) != 1:
            raise UsageError(f"the parts of a batch have {list(map(len, parts))} rows")
        rows = list(zip(*parts, strict=True))
        return [dict(zip(batch, r, strict=True)) for r in rows] if isinstance(batch, dict) else rows
    if getattr(batch, "ndim", 1) == 0 or isinstance(batch, str | bytes) or not np.iterable(batch):
        raise TypeError(
            f"a {type(batch).__qualname__} without a first dimension is not a batch; put rows in "
            "a list, or write one with add()"
        )
    return list(batch.unbind(0) if hasattr(batch, "unbind") else batch)


def stack(items: list[Any]) -> Any:
    """One batch from rows that are alike. Rows that are not come back as a list of copies."""
    first = items[0] if items else None
    if len(set(map(type, items))) == 1:
        if type(first) is Packed and all(item.shape == first.shape for item in items):
            columns = zip(*(item.parts for item in items), strict=True)
            return _unpack(first.shape, columns, (len(items),))
        if isinstance(first, torch.Tensor) and len({(t.shape, t.dtype) for t in items}) == 1:
            return torch.stack(items)
        if type(first) is dict and all(item.keys() == first.keys() for item in items):
            return {key: stack([item[key] for item in items]) for key in first}
        if type(first) is tuple and all(len(item) == len(first) for item in items):
            return tuple(stack(list(parts)) for parts in zip(*items, strict=True))
    items = snapshot(items)
    kinds = {(type(item), item.shape) if is_tensor_collection(item) else None for item in items}
    return lazy_stack(items) if len(kinds) == 1 and None not in kinds else items


def lazily_stacked(items: Any, extras: Leaves, dim: int) -> Any:
    """Copies of TensorDicts, each with its row of `extras`, as a lazy stack. One stays alone."""
    rows = snapshot(items if isinstance(items, list) else [items])
    if not all(map(is_tensor_collection, rows)):
        raise TypeError("a LazyStackStorage holds TensorDicts; for other rows, use a ListStorage")
    for path, values in extras.items():
        for row, value in zip(rows, values.reshape(-1), strict=True):
            row.set(path, value.expand(row.shape).clone())
    return lazy_stack(rows, dim) if isinstance(items, list) else rows[0]
