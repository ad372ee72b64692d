"""Tensors as numpy arrays and as bytes, without a copy wherever that is possible."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@functools.cache
def carrier(dtype: torch.dtype) -> torch.dtype:
    """`dtype` if numpy has it. Otherwise, as for bfloat16, an integer that holds its bits."""
    try:
        torch.empty(0, dtype=dtype, device="cpu").numpy()
    except TypeError:
        return _INTEGERS[dtype.itemsize]
    return dtype


@functools.cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    return torch.empty(0, dtype=carrier(dtype), device="cpu").numpy().dtype


def to_numpy(value: torch.Tensor | np.ndarray) -> np.ndarray:
    if isinstance(value, np.ndarray):
        return value
    try:
        return value.numpy()
    except (TypeError, RuntimeError):  # another device, a gradient, or a dtype that numpy lacks
        return value.detach().resolve_conj().resolve_neg().view(carrier(value.dtype)).cpu().numpy()


def to_tensor(array: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
    """The inverse of `to_numpy`."""
    tensor = torch.from_numpy(array)
    return tensor if tensor.dtype is dtype else tensor.view(dtype)


def to_bytes(value: torch.Tensor | np.ndarray) -> np.ndarray:
    """A flat uint8 array of the elements in row-major order."""
    return np.ascontiguousarray(to_numpy(value)).reshape(-1).view(np.uint8)


def from_bytes(parts: Iterable[Any], dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    """A new tensor made of strings of bytes."""
    array = np.frombuffer(bytearray().join(parts), numpy_dtype(dtype))
    return to_tensor(array.reshape(shape), dtype)


def row_bytes(value: torch.Tensor | np.ndarray) -> np.ndarray:
    """[rows, ...] as uint8 [rows, bytes]. Equal bytes mean equal rows, even with NaN."""
    return to_bytes(value).reshape(len(value), -1)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def named_dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name!r} is not a torch dtype")
    return dtype
