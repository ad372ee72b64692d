"""Tracing a whole step into one compiled graph. Every private torch API is used here only."""

from canter._capture.capture import Capture, Program
from canter._capture.tracing import in_graph, is_tracing

__all__ = ["Capture", "Program", "in_graph", "is_tracing"]
