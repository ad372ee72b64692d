"""Lowerings of matrix products, layer normalisation and the usual losses."""

import functools
import operator
from collections.abc import Callable, Sequence

from canter._capture.cpu.emitter import Emitter, Formula, NoLowering
from canter._capture.cpu.maths import exp, log1p, sqrt
from canter._capture.cpu.reductions import count, moments
from canter._capture.graph import View
from canter._llvm import Value, where

_MEAN, _SUM = 1, 2  # ATen's numbers for a loss's reduction


def _matmul(emitter: Emitter, out: View, a: View, b: View) -> None:
    if not out.dtype.is_floating_point:
        raise NoLowering
    if len(a.shape) == 2:
        out, a, b = out.unsqueeze(0), a.unsqueeze(0), b.unsqueeze(0)
    (batch, rows, inner), columns = a.shape, b.shape[2]
    if inner <= 2:  # outer products, which join the loop that reads them
        pairs = [x for k in range(inner) for x in (a.narrow(2, k, 1), b.narrow(1, k, 1))]
        emitter.store(
            out, lambda x, y, *more: more[0].fma(more[1], x * y) if more else x * y, *pairs
        )
    elif min(rows, columns) <= 2 and a.strides[2] == b.strides[1] == 1:  # dot products
        left, right = a.unsqueeze(2), b.permute([0, 2, 1]).unsqueeze(1)
        shape = (batch, rows, columns, inner)
        emitter.reduce_into("sum", out.unsqueeze(3), shape, operator.mul, left, right)
    else:
        emitter.product(out, a, b)


def _addmm(
    emitter: Emitter, out: View, bias: View, a: View, b: View, beta: float, alpha: float
) -> None:
    """The bias is added apart from the product, in the same loop as the activation."""
    if beta != 1 or alpha != 1:
        raise NoLowering
    _matmul(emitter, product := emitter.temporary(out.shape, out.dtype), a, b)
    emitter.store(out, operator.add, product, bias)


def _mv(emitter: Emitter, out: View, a: View, b: View) -> None:
    _matmul(emitter, out.unsqueeze(1), a, b.unsqueeze(1))


def _dot(emitter: Emitter, out: View, a: View, b: View) -> None:
    emitter.reduce_into("sum", out.unsqueeze(0), a.shape, operator.mul, a, b)


def _layer_norm(
    emitter: Emitter,
    outs: Sequence[View],
    x: View,
    shape: Sequence[int],
    weight: View | None,
    bias: View | None,
    eps: float,
) -> None:
    out, mean, scale = outs
    own, variance = moments(emitter, x, list(range(len(x.shape) - len(shape), len(x.shape))))
    emitter.copy(mean, own)
    emitter.store(scale, lambda variance: 1 / sqrt(variance + eps), variance)
    given = (x, mean, scale, weight or 1, bias or 0)
    emitter.store(out, lambda x, m, s, w, b: (x - m) * s * w + b, *given)


def _layer_norm_backward(
    emitter: Emitter,
    outs: Sequence[View | None],
    grad: View,
    x: View,
    shape: Sequence[int],
    mean: View,
    scale: View,
    weight: View | None,
    *_: object,
) -> None:
    dims = list(range(len(x.shape) - len(shape), len(x.shape)))
    normal = emitter.new(lambda x, mean, scale: (x - mean) * scale, x, mean, scale)
    if (to_x := outs[0]) is not None:
        size, inner = count(x, dims), emitter.new(operator.mul, grad, weight or 1)
        total = emitter.reduce("sum", inner, dims)
        along = emitter.reduce("sum", emitter.new(operator.mul, inner, normal), dims)
        given = (inner, normal, total, along, scale)
        emitter.store(to_x, lambda g, y, t, a, s: (g - (t + y * a) * (1 / size)) * s, *given)
    leading = (1,) * dims[0] + tuple(shape)
    if (to_weight := outs[1]) is not None:
        emitter.reduce_into("sum", to_weight.expand(leading), x.shape, operator.mul, grad, normal)
    if (to_bias := outs[2]) is not None:
        emitter.reduce_into("sum", to_bias.expand(leading), x.shape, lambda g: g, grad)


def _reduced(emitter: Emitter, out: View, reduction: int, formula: Formula, *inputs: View) -> None:
    shape = inputs[0].shape
    if any(x.shape != shape or x.dtype is not out.dtype for x in inputs):
        raise NoLowering
    if reduction not in (_MEAN, _SUM):
        emitter.store(out, formula, *inputs)
        return
    total = emitter.reduce("sum", emitter.new(formula, *inputs), range(len(shape)))
    size = inputs[0].numel if reduction == _MEAN else 1
    emitter.store(out.expand(total.shape), lambda total: total / size, total)


def _loss(formula: Formula) -> Callable[..., None]:
    """From a function of the difference and the loss's own setting."""

    def lowering(
        emitter: Emitter, out: View, x: View, y: View, reduction: int, *own: float
    ) -> None:
        _reduced(emitter, out, reduction, lambda x, y: formula(x - y, *own), x, y)

    return lowering


def _loss_backward(slope: Formula) -> Callable[..., None]:
    def lowering(
        emitter: Emitter, out: View, grad: View, x: View, y: View, reduction: int, *own: float
    ) -> None:
        if x.shape != y.shape or 0 in own:
            raise NoLowering
        share = 1 / x.numel if reduction == _MEAN else 1
        emitter.store(
            out, lambda g, x, y: slope(x - y, *own) * share * g, grad, x, y, dtype=out.dtype
        )

    return lowering


def _huber(gap: Value, delta: float, divided: bool = False) -> Value:
    size = abs(gap)
    if divided:
        return where(size < delta, 0.5 * size * size / delta, size - 0.5 * delta)
    return where(size < delta, 0.5 * size * size, delta * (size - 0.5 * delta))


def _logistic_loss(
    emitter: Emitter, out: View, x: View, y: View, weight: object, positive: object, reduction: int
) -> None:
    if weight is not None or positive is not None:
        raise NoLowering
    _reduced(
        emitter,
        out,
        reduction,
        lambda x, y: (1 - y) * x - (x.at_most(0) - log1p(exp(-abs(x)))),
        x,
        y,
    )


LOWERINGS: dict[str, Callable[..., object]] = {
    "mm": _matmul,
    "bmm": _matmul,
    "addmm": _addmm,
    "baddbmm": _addmm,
    "mv": _mv,
    "dot": _dot,
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": _layer_norm_backward,
    "mse_loss": _loss(lambda gap: gap * gap),
    "mse_loss_backward": _loss_backward(lambda gap: 2 * gap),
    "huber_loss": _loss(_huber),
    "huber_loss_backward": _loss_backward(lambda gap, delta: gap.at_least(-delta).at_most(delta)),
    "smooth_l1_loss": _loss(functools.partial(_huber, divided=True)),
    "smooth_l1_loss_backward": _loss_backward(lambda gap, b: (gap / b).at_least(-1).at_most(1)),
    "binary_cross_entropy_with_logits": _logistic_loss,
}
