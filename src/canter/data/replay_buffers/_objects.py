"""Rows that are arbitrary Python objects: copying them in, and stacking them on the way out."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase, is_tensor_collection, lazy_stack

from canter._errors import UsageError
from canter._keys import build, groups, leaves


def snapshot(item: Any, device: torch.device | None = None) -> Any:
    """Copy the arrays and plain containers in `item`. Other objects are kept by reference."""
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


def unstack(batch: Any) -> list[Any]:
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
    first: Any = items[0] if items else None
    if items and all(type(item) is type(first) for item in items):
        if isinstance(first, torch.Tensor) and _alike(items):
            return torch.stack(items)
        if isinstance(first, TensorDictBase):
            if (stacked := _stack_tensordicts(items)) is not None:
                return stacked
        elif type(first) is dict and all(item.keys() == first.keys() for item in items):
            return {key: stack([item[key] for item in items]) for key in first}
        elif type(first) is tuple and all(len(item) == len(first) for item in items):
            return tuple(stack(list(parts)) for parts in zip(*items, strict=True))
        if is_tensor_collection(first) and all(item.shape == first.shape for item in items):
            return lazy_stack(snapshot(items))
    return snapshot(items)


def _stack_tensordicts(items: list[TensorDictBase]) -> TensorDictBase | None:
    """Several times faster than `torch.stack`; None unless all entries are alike tensors."""
    first = items[0]
    rows = [leaves(item) for item in items]
    if any(row.keys() != rows[0].keys() for row in rows) or any(
        item.batch_size != first.batch_size for item in items
    ):
        return None
    columns = {path: [row[path] for row in rows] for path in rows[0]}
    if not all(map(_alike, columns.values())):
        return None
    entries = {path: torch.stack(column) for path, column in columns.items()}
    stacked = build(entries, (len(items), *first.batch_size), groups(first), first.device)
    if any(first.names):
        stacked.names = [None, *first.names]
    return stacked


def _alike(values: list[Any]) -> bool:
    kinds = {(v.shape, v.dtype) if isinstance(v, torch.Tensor) else None for v in values}
    return len(kinds) == 1 and None not in kinds
