"""Lowerings of sums, extremes, moments and softmax."""

import math
from collections.abc import Callable, Sequence

import torch

from canter._capture.cpu.emitter import Emitter, Formula, NoLowering, same
from canter._capture.cpu.indexing import along
from canter._capture.cpu.maths import exp, log, sqrt
from canter._capture.cpu.statements import IOTA, Reduction, iota
from canter._capture.graph import View
from canter._llvm import Value, where

Dims = Sequence[int] | int | None
_FEW = 32  # elements, up to which comparing all pairs beats a call of torch


def _listed(x: View, dims: Dims) -> list[int]:
    """No dimension means all."""
    given = [dims] if isinstance(dims, int) else dims or range(len(x.shape))
    return sorted(dim % len(x.shape) for dim in given) if x.shape else []


def _kept(out: View, x: View, dims: Sequence[int]) -> View:
    """A result as it is with `keepdim`."""
    for dim in dims if len(out.shape) < len(x.shape) else ():
        out = out.unsqueeze(dim)
    return out


def count(x: View, dims: Sequence[int]) -> int:
    return math.prod(x.shape[dim] for dim in dims)


def _plain(mode: Reduction, formula: Formula = same) -> Callable[..., None]:
    def lowering(emitter: Emitter, out: View, x: View, dims: Dims = None, _: bool = False) -> None:
        emitter.reduce_into(mode, _kept(out, x, _listed(x, dims)), x.shape, formula, x)

    return lowering


def _logical(mode: Reduction) -> Callable[..., None]:
    def lowering(emitter: Emitter, out: View, x: View, dims: Dims = None, _: bool = False) -> None:
        if out.dtype is not torch.bool or dims == ():
            raise NoLowering
        _plain(mode)(emitter, out, x, dims)

    return lowering


def _mean(emitter: Emitter, out: View, x: View, dims: Dims = None, _: bool = False) -> None:
    dims = _listed(x, dims)
    total = emitter.reduce("sum", x, dims, out.dtype)
    emitter.store(_kept(out, x, dims), lambda total: total / count(x, dims), total)


def _position(emitter: Emitter, out: View, x: View, dims: list[int], best: View) -> None:
    """The first index at which `x` is `best` or NaN."""
    index = iota(x.shape, dims[0]) if len(dims) == 1 else View.dense(IOTA, x.shape, torch.int64)
    size, narrow = count(x, dims), torch.int32 if x.numel < 2**31 else torch.int64
    found = emitter.store(
        emitter.temporary(x.shape, narrow),
        lambda x, best, i: where(x.eq(best) | x.isnan(), i.to(narrow), size),
        x,
        best,
        index,
    )
    emitter.copy(_kept(out, x, dims), emitter.reduce("min", found, dims))


def _argument(mode: Reduction) -> Callable[..., None]:
    def lowering(emitter: Emitter, out: View, x: View, dim: Dims, _: bool) -> None:
        dims = _listed(x, dim)
        _position(emitter, out, x, dims, emitter.reduce(mode, x, dims))

    return lowering


def _extreme(mode: Reduction) -> Callable[..., None]:
    def lowering(
        emitter: Emitter, out: View | tuple[View, View], x: View, dim: Dims = None, _: bool = False
    ) -> None:
        dims, values = _listed(x, dim), out if isinstance(out, View) else out[0]
        _plain(mode)(emitter, values, x, dims)
        if not isinstance(out, View):
            _position(emitter, out[1], x, dims, _kept(values, x, dims))

    return lowering


def moments(emitter: Emitter, x: View, dims: list[int], correction: float = 0) -> tuple[View, View]:
    """The mean and the variance, in float64, so that a constant has a variance of exactly 0."""
    size, wide = count(x, dims), torch.float64
    mean = emitter.new(lambda total: total / size, emitter.reduce("sum", x, dims, wide))
    squares = emitter.temporary(mean.shape, wide)
    emitter.reduce_into("sum", squares, x.shape, lambda x, m: (x - m) * (x - m), x, mean)
    return mean, emitter.new(lambda total: total / max(size - correction, 0), squares)


def _spread(formula: Formula) -> Callable[..., None]:
    def lowering(
        emitter: Emitter,
        out: View | tuple[View, View],
        x: View,
        dims: Dims,
        correction: float | None,
        _: bool,
    ) -> None:
        dims = _listed(x, dims)
        mean, variance = moments(emitter, x, dims, 1 if correction is None else correction)
        emitter.store(_kept(out if isinstance(out, View) else out[0], x, dims), formula, variance)
        if not isinstance(out, View):
            emitter.copy(_kept(out[1], x, dims), mean)

    return lowering


def _norm(emitter: Emitter, out: View, x: View, order: float, dims: Dims, _: bool) -> None:
    dims = _listed(x, dims)
    if order == 2:
        squares = emitter.temporary(_kept(out, x, dims).shape, out.dtype)
        emitter.reduce_into("sum", squares, x.shape, lambda x: x * x, x)
        emitter.store(_kept(out, x, dims), sqrt, squares)
    elif order in (1, math.inf):
        _plain("sum" if order == 1 else "max", abs)(emitter, out, x, dims)
    else:
        raise NoLowering


def _softmax(emitter: Emitter, out: View, x: View, dim: int, _: bool) -> None:
    dims = _listed(x, dim)
    powers = emitter.new(lambda x, top: exp(x - top), x, emitter.reduce("max", x, dims))
    emitter.store(out, lambda x, total: x / total, powers, emitter.reduce("sum", powers, dims))


def _log_sum_of_powers(emitter: Emitter, x: View, shift: View, dims: list[int]) -> View:
    powers = emitter.new(lambda x, shift: exp(x - shift), x, shift)
    return emitter.new(log, emitter.reduce("sum", powers, dims))


def _log_softmax(emitter: Emitter, out: View, x: View, dim: int, _: bool) -> None:
    dims = _listed(x, dim)
    top = emitter.reduce("max", x, dims)
    rest = _log_sum_of_powers(emitter, x, top, dims)
    emitter.store(out, lambda x, top, rest: x - top - rest, x, top, rest)


def _logsumexp(emitter: Emitter, out: View, x: View, dims: Dims, _: bool) -> None:
    if x.dtype is not out.dtype:
        raise NoLowering
    dims = _listed(x, dims)
    top = emitter.new(lambda x: where(abs(x).eq(math.inf), 0, x), emitter.reduce("max", x, dims))
    rest = _log_sum_of_powers(emitter, x, top, dims)
    emitter.store(_kept(out, x, dims), lambda top, rest: top + rest, top, rest)


def _softmax_backward(
    emitter: Emitter, out: View, grad: View, y: View, dim: int, _: object
) -> None:
    total = emitter.reduce("sum", emitter.new(lambda g, y: g * y, grad, y), _listed(y, dim))
    emitter.store(out, lambda g, y, total: y * (g - total), grad, y, total)


def _log_softmax_backward(
    emitter: Emitter, out: View, grad: View, y: View, dim: int, _: object
) -> None:
    total = emitter.reduce("sum", grad, _listed(y, dim))
    emitter.store(out, lambda g, y, total: g - exp(y) * total, grad, y, total)


def _cumsum(emitter: Emitter, out: View, x: View, dim: int) -> None:
    """As a masked sum for each index, which is worth it for few, such as a policy's actions."""
    if not x.shape or x.shape[dim] > _FEW:
        raise NoLowering
    dim %= len(x.shape)
    terms, shape = x.unsqueeze(dim), list(x.unsqueeze(dim).shape)
    shape[dim] = x.shape[dim]
    masked = emitter.store(
        emitter.temporary(shape, out.dtype),
        lambda x, i, j: where(j.to(torch.int32) <= i.to(torch.int32), x.to(out.dtype), 0),
        terms,
        iota(shape, dim),
        iota(shape, dim + 1),
    )
    emitter.reduce_into("sum", out.unsqueeze(dim + 1), shape, same, masked)


def _sort(emitter: Emitter, outs: Sequence[View], x: View, *options: int) -> None:
    """Each of few elements goes to its rank: how many come before it. NaN is the largest."""
    dim, descending = options[-2:]
    if not x.shape or x.shape[dim] > _FEW:
        raise NoLowering
    dim %= len(x.shape)
    shape = (*x.shape[: dim + 1], *x.shape[dim:])

    def is_before(own: Value, other: Value, i: Value, j: Value) -> Value:
        a, b = (own, other) if descending else (other, own)
        tied = a.eq(b) | (a.isnan() & b.isnan())
        return where(tied, j < i, (a < b) | b.isnan())

    pairs = x.unsqueeze(dim + 1), x.unsqueeze(dim), iota(shape, dim), iota(shape, dim + 1)
    before = emitter.store(emitter.temporary(shape, torch.int32), is_before, *pairs)
    ranks = emitter.reduce("sum", before, [dim + 1])
    ranks = View.dense(ranks.buffer, x.shape, ranks.dtype)
    for out, source in zip(outs, (x, iota(x.shape, dim)), strict=True):
        target, picks = along(out, dim, ranks, x.shape)
        emitter.scatter(target, source, picks, False)


LOWERINGS: dict[str, Callable[..., object]] = {
    "sum": _plain("sum"),
    "prod": _plain("prod"),
    "amax": _plain("max"),
    "amin": _plain("min"),
    "any": _logical("max"),
    "all": _logical("min"),
    "mean": _mean,
    "max": _extreme("max"),
    "min": _extreme("min"),
    "argmax": _argument("max"),
    "argmin": _argument("min"),
    **dict.fromkeys(["var", "var_mean"], _spread(same)),
    **dict.fromkeys(["std", "std_mean"], _spread(sqrt)),
    "linalg_vector_norm": _norm,
    "_softmax": _softmax,
    "_log_softmax": _log_softmax,
    "logsumexp": _logsumexp,
    "_softmax_backward_data": _softmax_backward,
    "_log_softmax_backward_data": _log_softmax_backward,
    "cumsum": _cumsum,
    "sort": _sort,
}
