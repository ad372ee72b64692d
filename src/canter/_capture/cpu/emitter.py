"""Collects a graph's statements, and reads through copies and constants on the way."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch

from canter._capture.cpu.statements import (
    IOTA,
    Lookup,
    Mode,
    Product,
    Reduction,
    Statement,
    Work,
    iota,
)
from canter._capture.graph import Trace, View
from canter._llvm import Function, Value

Input: TypeAlias = View | float
Formula: TypeAlias = Callable[..., Value]
Compute: TypeAlias = Callable[[Function, Sequence[Value]], Value]
_DEEPEST_CONSTANT = 4  # each use computes it again


class NoLowering(Exception):
    """This call of the operation is left to torch."""


class _Constant(NamedTuple):
    dtype: torch.dtype
    compute: Compute
    depth: int


class _Copy(NamedTuple):
    source: View  # laid out as the copy is
    version: int


def same(x: Value) -> Value:
    return x


class Emitter:
    def __init__(self, trace: Trace) -> None:
        self.work: list[Work] = []
        self.sizes = list(trace.sizes)  # of the buffers, with the temporaries of lowerings
        self.errors: list[Exception] = []  # a kernel returns 1 + the index of its error
        self._known: dict[int, _Constant | _Copy] = {}  # what fills a whole buffer
        self._versions: dict[int, int] = {}

    def add(self, work: Work) -> None:
        self.work.append(work)
        for access in work.accesses:
            if access.writes:
                self._known.pop(access.buffer, None)
                self._versions[access.buffer] = len(self.work)

    def temporary(self, shape: Sequence[int], dtype: torch.dtype) -> View:
        view = View.dense(len(self.sizes), shape, dtype)
        self.sizes.append(view.nbytes)
        return view

    def store(
        self, out: View, formula: Formula, *inputs: Input, dtype: torch.dtype | None = None
    ) -> View:
        """out = formula(*inputs), which are broadcast. With `dtype` they are first cast to it.

        Numbers are given `dtype`, or else that of `out`.
        """
        if not out.numel:
            return out
        views, compute, depth = self._bound(out.shape, out.dtype, formula, inputs, dtype)
        out = out.expand(out.shape)
        if any(x != out and _overlap(x, out) for x in views):  # a later index would read a result
            spare = self.store(self.temporary(out.shape, out.dtype), formula, *inputs, dtype=dtype)
            self.add(_in_memory_order(Statement("store", out, (spare.expand(out.shape),), _first)))
            return out
        self.add(_in_memory_order(Statement("store", out, views, compute)))
        if out.nbytes == self.sizes[out.buffer]:
            if not views and depth < _DEEPEST_CONSTANT:
                self._known[out.buffer] = _Constant(out.dtype, compute, depth + 1)
            elif formula is same and views and _laid_out_alike(views[0], out):
                self._known[out.buffer] = _Copy(views[0], self._versions.get(views[0].buffer, 0))
        return out

    def copy(self, out: View, source: Input) -> View:
        return self.store(out, same, source)

    def new(self, formula: Formula, first: View, *inputs: Input) -> View:
        """`store` into a temporary that is like `first`."""
        return self.store(self.temporary(first.shape, first.dtype), formula, first, *inputs)

    def reduce(
        self, mode: Reduction, x: View, dims: Sequence[int], dtype: torch.dtype | None = None
    ) -> View:
        """A temporary in which `dims` have size 1."""
        shape = [1 if dim in dims else n for dim, n in enumerate(x.shape)]
        out = self.temporary(shape, dtype or x.dtype)
        self.reduce_into(mode, out, x.shape, same, x)
        return out

    def reduce_into(
        self, mode: Reduction, out: View, shape: Sequence[int], formula: Formula, *inputs: View
    ) -> None:
        views, compute, _ = self._bound(shape, out.dtype, formula, inputs, out.dtype)
        kind: Mode = "store" if out.shape == tuple(shape) else mode
        self.add(Statement(kind, out.expand(shape), views, compute).simplified())

    def gather(self, out: View, source: View, picks: Sequence[tuple[View, Lookup]]) -> None:
        """`source` has the shape of `out`, and stride 0 where the indices pick."""
        indices = tuple(self._source(index).expand(out.shape) for index, _ in picks)
        inputs = (self._source(source).expand(out.shape), *indices)
        lookups, error = tuple(lookup for _, lookup in picks), self._index_error(picks)
        self.add(
            Statement("gather", out.expand(out.shape), inputs, _first, lookups, error).simplified()
        )

    def scatter(
        self, out: View, value: Input, picks: Sequence[tuple[View, Lookup]], adds: bool
    ) -> None:
        """The reverse of `gather`. It goes through the indices in order."""
        if any(isinstance(x, View) and x.buffer == out.buffer for x in (value, *dict(picks))):
            raise NoLowering
        views, compute, _ = self._bound(out.shape, out.dtype, same, [value], None, out.buffer)
        inputs = (*views, *(index.expand(out.shape) for index, _ in picks))
        lookups, error = tuple(lookup for _, lookup in picks), self._index_error(picks)
        mode: Mode = "scatter_add" if adds else "scatter"
        self.add(
            Statement(mode, out.expand(out.shape), inputs, compute, lookups, error).simplified()
        )

    def product(self, out: View, a: View, b: View, row_dims: int = 1) -> None:
        self.add(Product(out, self._source(a), self._source(b), row_dims))

    def require(self, formula: Formula, x: View, error: Exception) -> None:
        """Stop the graph with `error`, unless `formula` is true of every element."""
        views, compute, _ = self._bound(x.shape, torch.bool, formula, [x], x.dtype)
        self.errors.append(error)
        views = views or (iota((1,), 0),)
        self.add(Statement("assert", None, views, compute, error=len(self.errors)).simplified())

    def _index_error(self, picks: Sequence[tuple[View, Lookup]]) -> int:
        sizes = " or ".join(str(lookup.size) for _, lookup in picks)
        self.errors.append(RuntimeError(f"index out of bounds for a dimension of size {sizes}"))
        return len(self.errors)

    def _source(self, view: View, avoided: int | None = None) -> View:
        """The same values where they were copied from, if they are still there."""
        known = self._known.get(view.buffer)
        if isinstance(known, _Copy):
            source = known.source
            fresh = self._versions.get(source.buffer, 0) == known.version
            if fresh and source.dtype is view.dtype and source.buffer != avoided:
                return source.strided(view.shape, view.strides, view.offset)
        return view

    def _bound(
        self,
        shape: Sequence[int],
        result: torch.dtype,
        formula: Formula,
        inputs: Sequence[Input],
        dtype: torch.dtype | None,
        avoided: int | None = None,
    ) -> tuple[tuple[View, ...], Compute, int]:
        """The views to load, a function of their values, and how deep its constants are nested."""
        views: list[View] = []
        parts: list[Compute] = []
        depth = 0
        for x in inputs:
            if not isinstance(x, View):
                parts.append(_number(x, dtype or result))
            elif (
                isinstance(known := self._known.get(x.buffer), _Constant) and known.dtype is x.dtype
            ):
                parts.append(known.compute)
                depth = max(depth, known.depth)
            else:
                parts.append(_loaded(len(views)))
                views.append(self._source(x, avoided).expand(shape))

        def compute(function: Function, values: Sequence[Value]) -> Value:
            given = [part(function, values) for part in parts]
            return formula(*(given if dtype is None else [x.to(dtype) for x in given])).to(result)

        return tuple(views), compute, depth


def _first(function: Function, values: Sequence[Value]) -> Value:
    return values[0]


def _loaded(index: int) -> Compute:
    return lambda function, values: values[index]


def _number(number: float, dtype: torch.dtype) -> Compute:
    return lambda function, values: function.constant(number, dtype)


def _overlap(a: View, b: View) -> bool:
    return a.buffer == b.buffer and a.span()[0] < b.span()[1] and b.span()[0] < a.span()[1]


def _laid_out_alike(a: View, b: View) -> bool:
    return a.buffer not in (IOTA, b.buffer) and (a.strides, a.dtype) == (b.strides, b.dtype)


def _in_memory_order(statement: Statement) -> Statement:
    assert statement.out is not None
    strides = statement.out.strides
    order = sorted(range(len(strides)), key=lambda dim: -strides[dim])
    if order != sorted(order):
        statement = statement.with_views(lambda x: x.permute(order))
    return statement.simplified()
