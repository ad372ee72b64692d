"""TensorDict entries as part of a state dict, whose leaves are tensors or plain values."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import NonTensorData, NonTensorStack
from torch import Tensor

from canter._keys import Leaves


def to_state(entries: Leaves) -> list[object]:
    """Copies of the entries, as [key, value] pairs."""
    return [
        [list(path), value.detach().clone() if isinstance(value, Tensor) else value.tolist()]
        for path, value in entries.items()
    ]


def from_state(pairs: Sequence[Any], batch_size: torch.Size) -> Leaves:
    return {
        tuple(path): value.clone()
        if isinstance(value, Tensor)
        else _objects(value, len(batch_size))
        for path, value in pairs
    }


def _objects(value: Any, ndim: int) -> object:
    if not ndim:
        return NonTensorData(value, batch_size=())
    return NonTensorStack(*[_objects(item, ndim - 1) for item in value])
