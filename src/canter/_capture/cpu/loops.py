"""Writes the kernel of fused statements: a nest of loops with one dimension in vectors."""

import math
import operator
from collections.abc import Callable, Collection, Sequence

import torch

from canter._capture.cpu.fusion import Fused
from canter._capture.cpu.kernel import Kernel, lanes_of
from canter._capture.cpu.maths import maximum, minimum
from canter._capture.cpu.statements import IOTA, REDUCTIONS, Statement, coalesced, reshaped
from canter._capture.graph import View
from canter._llvm import Pointer, Target, Value, Variable, where
from canter._llvm.builder import Index

_COMBINE: dict[str, Callable[[Value, Value], Value]] = {
    "sum": operator.add,
    "prod": operator.mul,
    "max": maximum,
    "min": minimum,
}
_LONGEST_SUM = 4096  # terms that one float32 lane adds up; longer sums are kept in float64
_LARGE = 2048  # elements, from which wider vectors repay their longer code
Position = dict[int, Index]  # by dimension


def loop_kernel(task: Fused, private: Collection[int], target: Target) -> Kernel:
    """No other task touches the buffers `private`, so their values stay in registers."""
    return _Nest(task, private, target).kernel


class _Nest:
    def __init__(self, task: Fused, private: Collection[int], target: Target) -> None:
        # A buffer that is read before it is written keeps its memory, as does a reduction's.
        written: set[View] = set()
        stored: dict[View, None] = {}
        for s in task.statements:
            stored |= {x: None for x in s.inputs if x not in written}
            if s.out is not None:
                written.add(s.out)
                if s.out.buffer not in private or s.mode not in ("store", "gather"):
                    stored[s.out] = None
        self.shape = shape = coalesced(task.shape, list(stored))
        self.statements = task.statements
        self.places = {x: reshaped(x, shape) for x in stored}
        outs = [self.places[s.out] for s in task.statements if s.out and s.mode in REDUCTIONS]
        self.reduced = [d for d in range(len(shape)) if outs and not outs[0].strides[d]]
        kept = [d for d in range(len(shape)) if d not in self.reduced]
        self.in_order = task.statements[0].mode.startswith("scatter")
        self.vector, self.width = self._vectors(target)

        buffers = {x.buffer for x in stored}
        self.kernel = kernel = Kernel(accesses=[a for a in task.accesses if a.buffer in buffers])
        self.f = f = kernel.function
        self.pointers: dict[tuple[int, int, torch.dtype], Pointer] = {}
        for x in stored:
            if x.buffer != IOTA and (x.buffer, x.offset, x.dtype) not in self.pointers:
                self.pointers[x.buffer, x.offset, x.dtype] = kernel.pointer(x)
        self.split = kept[0] if kept and not self.in_order and self._size >= _LARGE else None
        self.totals: dict[int, Variable] = {}  # by statement
        direct = {x: None for s in task.statements for x in s.inputs[s.mode == "gather" :]}
        scalars = (x for x in direct if shape and x in stored and not any(self.places[x].strides))
        self.scalars = {x: self._load(x, {}, 1) for x in scalars}  # loaded once, before the loops
        self._walk(kept, {}, 1, self._output)
        f.give()
        traffic = sum(min(a.stop - a.start, 8 * self._size) for a in set(kernel.accesses))
        kernel.nanoseconds += 20 + traffic / 50

    @property
    def _size(self) -> int:
        return math.prod(self.shape)

    def _vectors(self, target: Target) -> tuple[int | None, int]:
        """The dimension that is cheapest to run in vectors, and their lanes."""
        views = list(self.places.values())
        real = [x.dtype for x in views if x.dtype.is_floating_point] or [x.dtype for x in views]
        lanes = max((lanes_of(dtype, target.vector_bytes) for dtype in real), default=1)
        indices = [x for s in self.statements for x in s.inputs[-len(s.lookups) :] if s.lookups]

        def strided(dim: int) -> int:
            picked = sum(x not in self.places or self.places[x].strides[dim] != 0 for x in indices)
            return picked + sum(x.strides[dim] not in (0, 1) for x in views if x.buffer != IOTA)

        def cost(dim: int) -> float:
            size = self.shape[dim]
            each = len(views) + 2 * len(self.statements) + strided(dim) * 1.5 * min(lanes, size)
            across = 8 / math.prod(self.shape[d] for d in self.reduced) * (dim in self.reduced)
            return each * -(-size // lanes) / size + across

        dims = range(len(self.shape))
        if self.in_order:  # only within a row that one index picks can no two elements collide
            in_rows = (
                dims
                and not strided(dims[-1])
                and self.places[self.statements[0].views[-1]].strides[-1] == 1
            )
            dims = dims[-1:] if in_rows else range(0)
        if not dims:
            return None, 1
        dim = min(reversed(dims), key=cost)
        # Several registers side by side hide the latency of a sum, or of a long formula.
        if self._size >= _LARGE and not strided(dim):
            lanes *= 4 if len(self.statements) <= 4 else 2 if len(self.statements) <= 12 else 1
        return dim, min(lanes, 1 << (self.shape[dim].bit_length() - 1))

    def _walk(
        self, dims: Sequence[int], at: Position, lanes: int, body: Callable[[Position, int], None]
    ) -> None:
        if not dims:
            return body(at, lanes)
        f, (dim, *rest) = self.f, dims
        width = self.width if dim == self.vector else 1
        whole, tail = divmod(self.shape[dim], width)
        start: Index = 0
        stop: Index = whole
        has_tail: Value | bool = True
        if dim == self.split:
            self.kernel.parts = whole + bool(tail)
            start, end = f.arguments[2:]
            stop, has_tail = end.at_most(whole), end > whole
        with f.range(start, stop) as i:
            self._walk(rest, at | {dim: i * width}, width if dim == self.vector else lanes, body)
        if tail:
            with f.when(has_tail):
                self._walk(rest, at | {dim: whole * width}, tail, body)

    def _output(self, at: Position, lanes: int) -> None:
        """All the work for one vector of what is not reduced."""
        across = self.vector in self.reduced
        terms = math.prod(self.shape[d] for d in self.reduced) // (self.width if across else 1)
        reductions = {i: s for i, s in enumerate(self.statements) if s.mode in REDUCTIONS}
        for i, s in reductions.items():
            assert s.out is not None
            long = s.mode == "sum" and terms > _LONGEST_SUM and s.out.dtype is torch.float32
            dtype = torch.float64 if long else s.out.dtype
            first = self.f.constant(_neutral(s.mode, dtype), dtype, self.width if across else lanes)
            self.totals[i] = Variable(first)
        self._walk(self.reduced, at, lanes, self._element)
        for i, s in reductions.items():
            assert s.out is not None
            total = self.totals[i].get()
            while across and total.lanes > 1:
                half = total.lanes // 2
                halves = (total.shuffle(total, range(k, k + half)) for k in (0, half))
                total = _COMBINE[s.mode](*halves)
            self._address(s.out, at).store(total, lanes, self._stride(s.out))

    def _element(self, at: Position, lanes: int) -> None:
        f, begun = self.f, len(self.f.lines)
        values = dict(self.scalars)
        for i, s in enumerate(self.statements):
            direct = s.inputs[s.mode == "gather" :]
            values |= {x: self._load(x, at, lanes) for x in direct if x not in values}
            given = [values[x] for x in direct]
            skip = self._picked(s, given) if s.lookups else None
            if s.mode == "gather":
                assert skip is not None
                given = [self._gather(s.inputs[0], at, lanes, skip)]
            value = s.compute(f, given)
            if s.out is None:
                self._require(value, s.error)
            elif s.mode in REDUCTIONS:
                total = self.totals[i].get()
                term = value.to(total.dtype).broadcast(lanes)
                term = term.resized(total.lanes, _neutral(s.mode, total.dtype))
                self.totals[i].set(_COMBINE[s.mode](total, term))
            elif self.in_order:
                assert skip is not None
                place = self._address(s.out, at) + skip
                stride = self._stride(s.out)
                value = value + place.load(lanes, stride) if s.mode == "scatter_add" else value
                place.store(value, lanes, stride)
            else:
                values[s.out] = value
                if s.out in self.places:
                    self._address(s.out, at).store(value, lanes, self._stride(s.out))
        if lanes == self.width or self.vector is None:
            calls = sum("call" in line and "fmuladd" not in line for line in f.lines[begun:])
            instructions = len(f.lines) - begun + 2 * calls
            self.kernel.nanoseconds += self._size / min(lanes, 8) * instructions / 16

    def _picked(self, statement: Statement, given: Sequence[Value]) -> Value:
        """The elements that the statement's indices skip."""
        skip = self.f.constant(0)
        indices = given[-len(statement.lookups) :]
        for (size, stride, wraps), index in zip(statement.lookups, indices, strict=True):
            index = index.to(torch.int64)
            index = where(index < 0, index + size, index) if wraps else index
            self._require((index >= 0) & (index < size), statement.error)
            skip = skip + index * stride
        return skip

    def _gather(self, view: View, at: Position, lanes: int, skip: Value) -> Value:
        first, stride = self._address(view, at), self._stride(view)
        if skip.lanes == 1:
            return (first + skip).load(lanes, stride)
        return self.f.vector([first[skip.lane(i) + i * stride] for i in range(lanes)])

    def _require(self, condition: Value, error: int) -> None:
        with self.f.when(~condition.all()):
            self.f.give(error)

    def _stride(self, view: View) -> int:
        return 0 if self.vector is None else self.places[view].strides[self.vector]

    def _offset(self, view: View, at: Position) -> Index:
        strides = self.places[view].strides
        return sum(
            (i if strides[d] == 1 else i * strides[d] for d, i in at.items() if strides[d]), 0
        )

    def _address(self, view: View, at: Position) -> Pointer:
        return self.pointers[view.buffer, view.offset, view.dtype] + self._offset(view, at)

    def _load(self, view: View, at: Position, lanes: int) -> Value:
        stride = self._stride(view)
        if view.buffer != IOTA:
            return self._address(view, at).load(lanes, stride)
        first = self.f.as_value(self._offset(view, at) + view.offset, torch.int64)
        if not stride:
            return first
        return first + self.f.vector([self.f.constant(i * stride) for i in range(lanes)])


def _neutral(mode: str, dtype: torch.dtype) -> float:
    if mode in ("sum", "prod") or dtype is torch.bool:
        return mode in ("prod", "min")
    if dtype.is_floating_point:
        return math.inf if mode == "min" else -math.inf
    return torch.iinfo(dtype).max if mode == "min" else torch.iinfo(dtype).min
