"""Whether a trace is being taken, and on which CPU."""

import contextlib
import functools
import platform
from contextvars import ContextVar

TRACING: ContextVar[bool] = ContextVar("tracing", default=False)
is_tracing = TRACING.get


class CannotCapture(Exception):
    """The step does something that a graph would get wrong."""


@functools.cache
def processor() -> str:
    """The CPU's maker and instruction sets."""
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        found = {line for line in lines if line.startswith(("vendor_id", "flags", "Features"))}
        return "".join(sorted(found))
    return platform.platform()
