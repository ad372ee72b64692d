"""The few kinds of work that all operations are lowered to."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, TypeAlias

import torch

from canter._capture.graph import Op, View, found_in
from canter._llvm import Function, Value

IOTA = -1  # a buffer that needs no memory: each of its elements is its own index
Reduction: TypeAlias = Literal["sum", "prod", "max", "min"]
Mode: TypeAlias = Literal["store", "gather", "scatter", "scatter_add", "assert"] | Reduction
REDUCTIONS = ("sum", "prod", "max", "min")


class Access(NamedTuple):
    """Bytes that a piece of work reads or writes."""

    buffer: int
    start: int
    stop: int
    writes: bool

    @classmethod
    def of(cls, view: View, writes: bool) -> "Access":
        return cls(view.buffer, *view.span(), writes)

    def conflicts(self, other: "Access") -> bool:
        """Whether the order of two accesses matters."""
        return (
            self.buffer == other.buffer
            and (self.writes or other.writes)
            and self.start < other.stop
            and other.start < self.stop
        )


class Lookup(NamedTuple):
    """A dimension that an index tensor picks from."""

    size: int
    stride: int
    wraps: bool  # whether a negative index counts from the end


@dataclass
class Statement:
    """`out = compute(inputs)` at each index of one shape, which all its views have.

    A reduction's `out` has stride 0 in the dimensions that it reduces. With `lookups`, the last
    inputs are indices. They move the first input of a gather, or the `out` of a scatter. An
    assertion has no `out`, and stops the graph with `error` where `compute` gives False.
    """

    mode: Mode
    out: View | None
    inputs: tuple[View, ...]
    compute: Callable[[Function, Sequence[Value]], Value]
    lookups: tuple[Lookup, ...] = ()
    error: int = 0
    accesses: list[Access] = field(default_factory=list)  # one for each of `views`

    def __post_init__(self) -> None:
        if self.accesses:
            return
        self.accesses = [Access.of(x, i == len(self.inputs)) for i, x in enumerate(self.views)]
        if self.lookups:
            moved = 0 if self.mode == "gather" else -1
            reach = sum((size - 1) * stride for size, stride, _ in self.lookups)
            old = self.accesses[moved]
            stop = old.stop + reach * self.views[moved].dtype.itemsize
            self.accesses[moved] = old._replace(stop=stop)

    @property
    def views(self) -> tuple[View, ...]:
        return self.inputs if self.out is None else (*self.inputs, self.out)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.views[0].shape

    def with_views(self, change: Callable[[View], View]) -> "Statement":
        """The same work under other indices."""
        out = None if self.out is None else change(self.out)
        return replace(self, out=out, inputs=tuple(map(change, self.inputs)))

    def simplified(self) -> "Statement":
        """Without dimensions of size 1, and with those joined that can be walked as one."""
        shape = coalesced(self.shape, self.views)
        return self if shape == self.shape else self.with_views(lambda x: reshaped(x, shape))


@dataclass
class Product:
    """[batch, m, k] x [batch, k, n] -> [batch, m, n], in floats.

    In `a`, m may be `row_dims` dimensions, and k all the rest: the windows of an image, say.
    """

    out: View
    a: View
    b: View
    row_dims: int = 1

    @property
    def accesses(self) -> list[Access]:
        return [Access.of(self.a, False), Access.of(self.b, False), Access.of(self.out, True)]


@dataclass
class InTorch:
    """An operation with no lowering, which torch runs between two compiled regions."""

    op: Op
    parts: int = 1
    nanoseconds: float = 1.0

    @property
    def accesses(self) -> list[Access]:
        op = self.op
        reads = [Access.of(x, False) for x in found_in((op.args, op.kwargs), View) if x.numel]
        return reads + [Access.of(x, True) for x in found_in((op.out, op.writes), View) if x.numel]


Work: TypeAlias = Statement | Product | InTorch


def coalesced(shape: Sequence[int], views: Sequence[View]) -> tuple[int, ...]:
    """The fewest dimensions in which all `views` can be walked in the same order."""
    out: list[int] = []
    before = None
    for dim, size in enumerate(shape):
        if size == 1:
            continue
        if before is not None and all(x.strides[before] == x.strides[dim] * size for x in views):
            out[-1] *= size
        else:
            out.append(size)
        before = dim
    return tuple(out)


def reshaped(view: View, shape: Sequence[int]) -> View:
    """The same elements in the same order. `shape` may split dimensions, or join coalesced ones."""
    own = [(n, step) for n, step in zip(view.shape, view.strides, strict=True) if n > 1]
    strides, inner, below = [], 1, 1  # elements inside this dimension, and inside `own[-1]`
    for size in reversed(shape):
        while own and inner >= below * own[-1][0]:
            below *= own.pop()[0]
        strides.append(own[-1][1] * (inner // below) if own and size > 1 else 0)
        inner *= size
    return view.strided(shape, strides[::-1])


def common_shape(a: Sequence[int], b: Sequence[int]) -> tuple[int, ...] | None:
    """A shape that splits the dimensions of both, if there is one."""
    if math.prod(a) != math.prod(b):
        return None
    cuts = sorted({math.prod(shape[i:]) for shape in (a, b) for i in range(len(shape) + 1)})
    pairs = list(zip(cuts[1:], cuts, strict=False))[::-1]
    return None if any(x % y for x, y in pairs) else tuple(x // y for x, y in pairs)


def iota(shape: Sequence[int], dim: int) -> View:
    """The index along `dim`."""
    strides = tuple(int(d == dim % len(shape)) for d in range(len(shape)))
    return View(IOTA, 0, tuple(shape), strides, torch.int64)
