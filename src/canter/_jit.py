"""Numba kernels. Import a module that defines some on first use: numba is slow to load."""

from collections.abc import Callable
from typing import Any

# A division that could raise makes numba count references to every view of an array in the loop.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy"}


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a serial kernel, cached on disk wherever there is a writable place for it."""
    import numba

    try:
        return numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:
        return numba.njit(**_OPTIONS)(function)
