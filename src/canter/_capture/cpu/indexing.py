"""Lowerings of the operations that move elements: joining, shifting, gathering and scattering."""

from collections.abc import Callable, Sequence

import torch

from canter._capture.cpu.emitter import Emitter, Input, NoLowering
from canter._capture.cpu.statements import Lookup, iota
from canter._capture.graph import View
from canter._llvm import where

Picks = list[tuple[View, Lookup]]


def _cat(emitter: Emitter, out: View, parts: Sequence[View], dim: int) -> None:
    start = 0
    for part in parts:
        if part.numel:
            emitter.copy(out.narrow(dim, start, part.shape[dim]), part)
            start += part.shape[dim]


def _stack(emitter: Emitter, out: View, parts: Sequence[View], dim: int) -> None:
    _cat(emitter, out, [part.unsqueeze(dim) for part in parts], dim)


def _roll(emitter: Emitter, out: View, x: View, shifts: Sequence[int], dims: Sequence[int]) -> None:
    if len(dims) != 1 or not x.shape:
        raise NoLowering
    dim, size = dims[0], x.shape[dims[0]]
    cut = -shifts[0] % size
    _cat(emitter, out, [x.narrow(dim, cut, size - cut), x.narrow(dim, 0, cut)], dim)


def _flip(emitter: Emitter, out: View, x: View, dims: Sequence[int]) -> None:
    for dim in dims if x.shape else ():
        x = x.narrow(dim, x.shape[dim] - 1, x.shape[dim], -1)
    emitter.copy(out, x)


def _repeat(emitter: Emitter, out: View, x: View, times: Sequence[int]) -> None:
    x = x.expand((1,) * (len(times) - len(x.shape)) + x.shape)
    shape = [n for pair in zip(times, x.shape, strict=True) for n in pair]
    steps = [s for n, step in zip(x.shape, out.strides, strict=True) for s in (n * step, step)]
    source = x.strided(shape, [s for step in x.strides for s in (0, step)])
    emitter.copy(out.strided(shape, steps), source)


def _slice_backward(
    emitter: Emitter, out: View, grad: View, _: object, dim: int, start: int, end: int, step: int
) -> None:
    first = slice(start, end, step).indices(out.shape[dim])[0]
    emitter.copy(out, 0)
    emitter.copy(out.narrow(dim, first, grad.shape[dim], step), grad)


def _select_backward(emitter: Emitter, out: View, grad: View, _: object, dim: int, i: int) -> None:
    emitter.copy(out, 0)
    emitter.copy(out.narrow(dim, i % out.shape[dim], 1), grad.unsqueeze(dim))


def _triangle(lower: bool) -> Callable[..., None]:
    def lowering(emitter: Emitter, out: View, x: View, diagonal: int) -> None:
        sign, row, column = 1 if lower else -1, iota(x.shape, -2), iota(x.shape, -1)
        emitter.store(
            out, lambda x, i, j: where((j - i - diagonal) * sign <= 0, x, 0), x, row, column
        )

    return lowering


def along(x: View, dim: int, index: View, shape: Sequence[int]) -> tuple[View, Picks]:
    """`x` at the indices of `shape`, apart from `dim`, where `index` picks."""
    if not x.shape or len(x.shape) != len(shape):
        raise NoLowering
    strides = list(x.strides)
    strides[dim] = 0
    return x.strided(shape, strides), [(index, Lookup(x.shape[dim], x.strides[dim], False))]


def _spread(index: View, dim: int, ndim: int) -> View:
    """A vector of indices, placed at `dim` among `ndim` dimensions."""
    shape, strides = [1] * max(ndim, 1), [0] * max(ndim, 1)
    shape[dim], strides[dim] = index.numel, sum(index.strides)
    return index.strided(shape, strides)


def _gather(emitter: Emitter, out: View, x: View, dim: int, index: View, _: bool = False) -> None:
    emitter.gather(out, *along(x, dim, index, out.shape))


def _index_select(emitter: Emitter, out: View, x: View, dim: int, index: View) -> None:
    _gather(emitter, out, x, dim, _spread(index, dim, len(x.shape)))


def _embedding(emitter: Emitter, out: View, table: View, index: View, *_: object) -> None:
    source = table.strided(out.shape, (0,) * len(index.shape) + table.strides[1:])
    lookup = Lookup(table.shape[0], table.strides[0], False)
    emitter.gather(out, source, [(index.unsqueeze(-1), lookup)])


def _embedding_backward(
    emitter: Emitter, out: View, grad: View, index: View, rows: int, padding: int, scaled: bool
) -> None:
    if scaled:
        raise NoLowering
    emitter.copy(out, 0)
    target = out.strided(grad.shape, (0,) * len(index.shape) + out.strides[1:])
    emitter.scatter(
        target, grad, [(index.unsqueeze(-1), Lookup(rows, out.strides[0], False))], True
    )
    if padding >= 0:
        emitter.copy(out.narrow(0, padding, 1), 0)


def _begin_with(emitter: Emitter, out: View, x: View) -> None:
    if out != x:  # or the operation is in place
        emitter.copy(out, x)


def _scatter(adds: bool) -> Callable[..., None]:
    def lowering(
        emitter: Emitter, out: View, x: View, dim: int, index: View, value: Input, *reduce: str
    ) -> None:
        if reduce:
            raise NoLowering
        target, picks = along(out, dim, index, index.shape)
        if isinstance(value, View):
            value = value.strided(index.shape, value.strides)
        _begin_with(emitter, out, x)
        emitter.scatter(target, value, picks, adds)

    return lowering


def _index_add(
    emitter: Emitter, out: View, x: View, dim: int, index: View, value: View, alpha: float
) -> None:
    if alpha != 1:
        raise NoLowering
    target, picks = along(out, dim, _spread(index, dim, len(x.shape)), value.shape)
    _begin_with(emitter, out, x)
    emitter.scatter(target, value, picks, True)


def _indexed(x: View, indices: Sequence[View | None]) -> tuple[View, Picks]:
    """`x[indices]` by numpy's rules for arrays of whole numbers."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if not given or any(index.dtype not in (torch.int64, torch.int32) for index in given.values()):
        raise NoLowering
    picked = tuple(torch.broadcast_shapes(*(index.shape for index in given.values())))
    rest = [dim for dim in range(len(x.shape)) if dim not in given]
    at = min(given) if max(given) - min(given) < len(given) else 0
    shape, strides = [x.shape[dim] for dim in rest], [x.strides[dim] for dim in rest]
    shape[at:at], strides[at:at] = picked, [0] * len(picked)
    after = len(rest) - at
    picks = [
        (
            index.strided(index.shape + (1,) * after, index.strides + (0,) * after),
            Lookup(x.shape[dim], x.strides[dim], True),
        )
        for dim, index in given.items()
    ]
    return x.strided(shape, strides), picks


def _index(emitter: Emitter, out: View, x: View, indices: Sequence[View | None]) -> None:
    emitter.gather(out, *_indexed(x, indices))


def _index_put(
    emitter: Emitter,
    out: View,
    x: View,
    indices: Sequence[View | None],
    value: View,
    adds: bool,
) -> None:
    target, picks = _indexed(out, indices)
    if len(value.shape) > len(target.shape):
        raise NoLowering
    _begin_with(emitter, out, x)
    emitter.scatter(target, value, picks, adds)


LOWERINGS: dict[str, Callable[..., object]] = {
    "cat": _cat,
    "stack": _stack,
    "roll": _roll,
    "flip": _flip,
    "repeat": _repeat,
    "slice_backward": _slice_backward,
    "select_backward": _select_backward,
    "tril": _triangle(True),
    "triu": _triangle(False),
    "gather": _gather,
    "index_select": _index_select,
    "index": _index,
    "embedding": _embedding,
    "embedding_dense_backward": _embedding_backward,
    "scatter": _scatter(False),
    "scatter_add": _scatter(True),
    "index_add": _index_add,
    "index_put": _index_put,
}
