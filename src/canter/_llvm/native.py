"""Calls a hand-written function. It compiles in milliseconds, where numba takes seconds."""

import ctypes
import functools
import struct
from collections.abc import Callable
from typing import ParamSpec

import numpy as np
from torch import Tensor

from canter._llvm.builder import Function
from canter._llvm.machine import load

_P = ParamSpec("_P")
_Argument = Tensor | np.ndarray | int | float


class Native:
    """Contiguous arrays arrive as their addresses, and floats as their bits."""

    def __init__(self, function: Function) -> None:
        self._library = load([function])
        kind = ctypes.CFUNCTYPE(*[ctypes.c_int64] * (1 + len(function.arguments)))
        self._call = kind(self._library.addresses[0])

    def __call__(self, *arguments: _Argument) -> int:
        return self._call(*[x if type(x) is int else _as_int(x) for x in arguments])


def _as_int(x: _Argument) -> int:
    if isinstance(x, Tensor):
        return x.data_ptr()
    if isinstance(x, np.ndarray):
        return x.ctypes.data
    return struct.unpack("q", struct.pack("d", x))[0]


def native(write: Callable[_P, Function]) -> Callable[_P, Native]:
    """Compiles the function that `write` writes, once for each set of its arguments."""
    return functools.cache(lambda *key: Native(write(*key)))  # type: ignore[call-arg,return-value]
