"""Writing functions in LLVM's IR, and turning them into machine code, through llvmlite."""

from canter._llvm.builder import Function, Pointer, Value, Variable, where
from canter._llvm.machine import Target, host, load
from canter._llvm.native import native

__all__ = [
    "Function",
    "Pointer",
    "Target",
    "Value",
    "Variable",
    "host",
    "load",
    "native",
    "where",
]
