"""Whether a trace is being taken."""

from contextvars import ContextVar

TRACING: ContextVar[bool] = ContextVar("tracing", default=False)
is_tracing = TRACING.get


class CannotCapture(Exception):
    """The step does something that a graph would get wrong."""
