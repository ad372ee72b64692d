"""Whether a trace is being taken, in which modes, and on which CPU."""

import contextlib
import functools
import platform
import threading
from contextvars import ContextVar

import torch
from torch import Tensor

TRACING: ContextVar[bool] = ContextVar("tracing", default=False)
is_tracing = TRACING.get
ERRORS: ContextVar[dict[str, Exception]] = ContextVar("errors")  # of the trace that is being taken


def in_graph() -> bool:
    """Whether a trace or `torch.compile` is recording. The second cannot read a ContextVar."""
    return torch.compiler.is_compiling() or is_tracing()


def require(condition: Tensor, error: Exception) -> None:
    """Raise `error` unless all of `condition` is true. A captured step does so at each call."""
    if torch.compiler.is_compiling():
        return
    if is_tracing():
        ERRORS.get()[str(error)] = error
        torch._assert_async(condition.all(), str(error))
    elif not condition.all():
        raise error


class _Modes(threading.local):
    """Switches of ours that change what a step computes, so that each needs its own graph."""

    recurrent: bool | None = None


MODES = _Modes()


class CannotCapture(Exception):
    """The step does something that a graph would get wrong."""


@functools.cache
def processor() -> str:
    """The CPU's maker and instruction sets."""
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        found = {line for line in lines if line.startswith(("vendor_id", "flags", "Features"))}
        return "".join(sorted(found))
    return platform.platform()
