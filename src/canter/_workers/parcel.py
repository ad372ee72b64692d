"""Sending tensors through shared memory. Only a short list of what lies where is pickled."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter._workers.memory import Memory

Label = tuple[int, dict[Any, tuple[int, torch.dtype, torch.Size]], dict[Any, Any]]


def pack(entries: Mapping[Any, Any], memory: Memory) -> Label:
    """Copy the tensors into `memory`. Other values travel in the label."""
    places, others, size = {}, {}, 0
    for key, value in entries.items():
        if isinstance(value, Tensor):
            places[key] = (size, value.dtype, value.shape)
            size += -(-value.nbytes // 64) * 64
        else:
            others[key] = value
    for key, view in unpack((size, places, {}), memory).items():
        view.copy_(entries[key].detach())
    return size, places, others


def joined(parts: Sequence[Any], dim: int) -> object:
    """`torch.cat` into memory from numpy, which takes large pages and so fills far sooner."""
    if not isinstance(first := parts[0], Tensor) or not first.numel():
        return torch.cat(list(parts), dim)
    shape = (*first.shape[:dim], sum(part.shape[dim] for part in parts), *first.shape[dim + 1 :])
    raw = torch.from_numpy(np.empty(sum(part.nbytes for part in parts), np.uint8))
    return torch.cat(list(parts), dim, out=raw.view(first.dtype).view(shape))


def unpack(label: Label, memory: Memory) -> dict[Any, Any]:
    """Views of the tensors, good until `memory` is packed again."""
    size, places, others = label
    raw = torch.frombuffer(memory.view(size), dtype=torch.uint8)
    views = {
        key: raw[start : start + shape.numel() * dtype.itemsize].view(dtype).view(shape)
        for key, (start, dtype, shape) in places.items()
    }
    return views | others
