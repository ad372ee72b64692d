"""Plain Python data, arrays and TensorDicts as bytes, without pickle.

Each object is one record: two sizes, a JSON description, and the bytes of the arrays in it.
"""

import json
import struct
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, TensorDictBase
from tensordict.utils import is_non_tensor

from canter._storage.archive import CHUNK, Stream
from canter._storage.raw import dtype_name, from_bytes, named_dtype, to_bytes

_SIZES = struct.Struct("<QQ")
_SEQUENCES = {"list": list, "tuple": tuple, "set": set}


def encode(objects: Iterable[Any]) -> Stream:
    return Stream(torch.uint8, (), _pieces(objects))


def _pieces(objects: Iterable[object]) -> Iterator[torch.Tensor]:
    piece = bytearray()
    for item in objects:
        payload = bytearray()
        text = json.dumps(_describe(item, payload)).encode()
        piece += _SIZES.pack(len(text), len(payload)) + text + payload
        if len(piece) >= CHUNK:
            yield torch.frombuffer(piece, dtype=torch.uint8)
            piece = bytearray()
    if piece:
        yield torch.frombuffer(piece, dtype=torch.uint8)


def _describe(item: Any, payload: bytearray) -> object:
    """JSON for `item`: itself if it is a scalar, and otherwise [kind, *parts]."""

    def attach(data: Any) -> list[int]:
        start = len(payload)
        payload.extend(data)
        return [start, len(payload)]

    kind = type(item)
    if item is None or kind in (bool, int, float, str):
        return item
    if kind is bytes:
        return ["bytes", attach(item)]
    if kind in _SEQUENCES.values():
        return [kind.__name__, *(_describe(part, payload) for part in item)]
    if kind is dict:
        return ["dict", *(_describe(pair, payload) for pair in item.items())]
    if isinstance(item, torch.Tensor):
        return ["tensor", attach(to_bytes(item).data), dtype_name(item.dtype), list(item.shape)]
    if isinstance(item, np.ndarray | np.generic) and item.dtype.kind in "biufcSU":
        name = "array" if isinstance(item, np.ndarray) else "scalar"
        return [name, attach(item.tobytes()), item.dtype.str, list(item.shape)]
    if isinstance(item, NonTensorStack):
        return ["non-tensor stack", *(_describe(part, payload) for part in item.unbind(0))]
    if is_non_tensor(item):
        return ["non-tensor", _describe(item.data, payload), list(item.batch_size)]
    if isinstance(item, TensorDictBase):
        entries = _describe(dict(item.items()), payload)
        return ["tensordict", entries, list(item.batch_size), list(item.names)]
    raise TypeError(
        f"cannot save a {kind.__qualname__} without pickle; only numbers, strings, bytes, arrays, "
        "tensors, TensorDicts, and lists, tuples, sets and dicts of them can be saved"
    )


def decode(data: torch.Tensor) -> list[Any]:
    view = to_bytes(data).data
    objects, position = [], 0
    while position < len(view):
        text_size, payload_size = _SIZES.unpack_from(view, position)
        text = position + _SIZES.size
        payload = text + text_size
        position = payload + payload_size
        objects.append(_rebuild(json.loads(bytes(view[text:payload])), view[payload:position]))
    return objects


def _rebuild(description: Any, payload: memoryview) -> Any:
    def array(span: list[int], dtype: np.dtype, shape: list[int]) -> np.ndarray:
        return np.frombuffer(payload[slice(*span)], dtype).reshape(shape).copy()

    match description:
        case ["bytes", span]:
            return bytes(payload[slice(*span)])
        case ["list" | "tuple" | "set" as kind, *parts]:
            return _SEQUENCES[kind](_rebuild(part, payload) for part in parts)
        case ["dict", *pairs]:
            return dict(_rebuild(pair, payload) for pair in pairs)
        case ["tensor", span, name, shape]:
            return from_bytes([payload[slice(*span)]], named_dtype(name), shape)
        case ["array", span, name, shape]:
            return array(span, np.dtype(name), shape)
        case ["scalar", span, name, shape]:
            return array(span, np.dtype(name), shape)[()]
        case ["non-tensor stack", *parts]:
            return NonTensorStack(*(_rebuild(part, payload) for part in parts))
        case ["non-tensor", item, shape]:
            return NonTensorData(_rebuild(item, payload), batch_size=shape)
        case ["tensordict", entries, shape, names]:
            return TensorDict(
                _rebuild(entries, payload), shape, names=names if any(names) else None
            )
        case list():
            raise ValueError(f"unknown kind of saved object: {description[:1]}")
    return description
