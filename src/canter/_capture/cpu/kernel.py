"""A compiled task, and how it is called."""

from dataclasses import dataclass, field

import torch

from canter._capture.cpu.statements import Access
from canter._capture.graph import View
from canter._llvm import Function, Pointer


@dataclass
class Kernel:
    """A function of (bases, operands, start, stop), which returns 0 or the number of an error.

    It does the parts of its work from `start` to `stop`. An element's value never depends on how
    the parts are shared out. Operand i lies at `bases[operands[2 i]] + operands[2 i + 1]`, so the
    code holds no address, and tasks that differ only in their memory share it.
    """

    function: Function = field(default_factory=lambda: Function(4))
    operands: list[tuple[int, int]] = field(default_factory=list)  # a buffer, and a byte in it
    accesses: list[Access] = field(default_factory=list)
    parts: int = 1
    nanoseconds: float = 0.0  # a guess, for the schedule

    def pointer(self, view: View) -> Pointer:
        """The first element of `view`, as a new operand."""
        function, index = self.function, 2 * len(self.operands)
        bases, operands = map(function.pointer, function.arguments[:2])
        self.operands.append((view.buffer, view.offset * view.dtype.itemsize))
        return function.pointer(bases[operands[index]] + operands[index + 1], view.dtype)


def lanes_of(dtype: torch.dtype, vector_bytes: int) -> int:
    """Narrower types are computed in as many lanes as float32 is."""
    return vector_bytes // max(dtype.itemsize, 4)
