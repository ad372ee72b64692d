"""Tracing a whole step into one compiled graph. Every private torch API is used here only."""

from canter._capture.capture import Capture
from canter._capture.program import Program, Tape
from canter._capture.tracing import in_graph, is_tracing

__all__ = ["Capture", "Program", "Tape", "in_graph", "is_tracing"]
