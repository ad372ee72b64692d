"""Tracing a whole step into one compiled graph. Every private torch API is used here only."""

from canter._capture.capture import Capture
from canter._capture.cpu.threads import using_cores
from canter._capture.loops import Queue, Tape
from canter._capture.program import Program
from canter._capture.tracing import (
    diagnostic,
    in_graph,
    is_plain_autograd,
    is_tracing,
    leaves_behind,
    require,
)

__all__ = [
    "Capture",
    "Program",
    "Queue",
    "Tape",
    "diagnostic",
    "in_graph",
    "is_plain_autograd",
    "is_tracing",
    "leaves_behind",
    "require",
    "using_cores",
]
