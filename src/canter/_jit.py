"""Numba kernels. Import a module that defines some on first use: numba is slow to load."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

from canter._trees import Options

_Result = TypeVar("_Result")
# A division that could raise makes numba count references to every view of an array in the loop.
_OPTIONS: Options = {"nogil": True, "error_model": "numpy"}


class _OptionalCache:
    """Numba's cache of one kernel. A full disk or a damaged file costs only a compilation."""

    def __init__(self, cache: Any) -> None:
        self._cache = cache

    def __getattr__(self, name: str) -> object:
        return getattr(self._cache, name)

    def load_overload(self, signature: object, context: object) -> object:
        try:
            return self._cache.load_overload(signature, context)
        except Exception:  # reading a damaged file can raise nearly anything
            with contextlib.suppress(OSError):
                self._cache.flush()  # or saving would stumble over the same index
            return None

    def save_overload(self, signature: object, compiled: object) -> None:
        with contextlib.suppress(Exception):
            self._cache.save_overload(signature, compiled)


def kernel(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """Compile a serial kernel, cached on disk wherever there is a writable place for it."""
    import numba

    try:
        compiled = numba.njit(cache=True, **_OPTIONS)(function)
    except (RuntimeError, OSError):
        return numba.njit(**_OPTIONS)(function)
    if hasattr(compiled, "_cache"):  # with NUMBA_DISABLE_JIT it is the plain function
        compiled._cache = _OptionalCache(compiled._cache)
    return compiled
