"""Lowerings of convolutions, as matrix products that read the windows of an image in place."""

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

from canter._capture.cpu.emitter import Emitter, NoLowering, same
from canter._capture.graph import Op, View, found_in, mapped

Sizes = Sequence[int]  # one for each dimension of the image, or one for all


def with_channels_last(ops: Sequence[Op], fixed: Collection[int]) -> list[Op]:
    """The same operations, with feature maps laid out as products write them, unless `fixed`."""
    shapes = {op.out.shape for op in ops if op.func._opname == "convolution"}
    views: dict[int, set[View]] = defaultdict(set)
    for view in found_in([op[1:] for op in ops], View):
        views[view.buffer].add(view)
    turned = {
        x: _channels_first(View.dense(buffer, _channels_last(x).shape, x.dtype))
        for buffer, (x, *others) in views.items()
        if not others and buffer not in fixed and x.shape in shapes
        if x == View.dense(buffer, x.shape, x.dtype)
    }
    return [Op(op.func, *mapped(op[1:], View, lambda x: turned.get(x, x))) for op in ops]


def _channels_last(x: View) -> View:
    return x.permute([0, *range(2, len(x.shape)), 1])


def _channels_first(x: View) -> View:
    return x.permute([0, len(x.shape) - 1, *range(1, len(x.shape) - 1)])


def _each(sizes: Sizes, x: View) -> list[int]:
    return list(sizes) * ((len(x.shape) - 2) // len(sizes))


def _within(x: View, starts: Sizes, sizes: Sizes) -> View:
    for dim, (start, size) in enumerate(zip(starts, sizes, strict=True), 2):
        x = x.narrow(dim, start, size)
    return x


def _padded(emitter: Emitter, x: View, before: Sizes, sizes: Sizes) -> View:
    """`x` after so many zeros, in a temporary with channels last whose image has `sizes`."""
    out = _channels_first(emitter.temporary((x.shape[0], *sizes, x.shape[1]), x.dtype))
    if tuple(sizes) != x.shape[2:]:
        emitter.copy(out, 0)
    emitter.copy(_within(out, before, x.shape[2:]), x)
    return out


def _windows(
    emitter: Emitter, x: View, kernel: Sizes, stride: Sizes, padding: Sizes
) -> tuple[View, list[int]]:
    """[batch, *places, *taps], and the weights' dimensions in the order of the taps."""
    stride, padding = _each(stride, x), _each(padding, x)
    if any(padding):
        sizes = [n + 2 * own for n, own in zip(x.shape[2:], padding, strict=True)]
        x = _padded(emitter, x, padding, sizes)
    order = sorted(range(1, len(x.shape)), key=lambda dim: -x.strides[dim])
    places = [(n - k) // s + 1 for n, k, s in zip(x.shape[2:], kernel, stride, strict=True)]
    taps = [(*x.shape[:2], *kernel)[dim] for dim in order]
    steps = [*map(operator.mul, x.strides[2:], stride), *(x.strides[dim] for dim in order)]
    return x.strided((x.shape[0], *places, *taps), (x.strides[0], *steps)), order


def _product(emitter: Emitter, a: View, row_dims: int, b: View) -> View:
    """A temporary [*rows, *columns], from [*rows, *inner] and [*inner, *columns]."""
    rows, inner = a.shape[:row_dims], a.shape[row_dims:]
    out = emitter.temporary((*rows, *b.shape[len(inner) :]), a.dtype)
    if b.expand(b.shape).strides != View.dense(0, b.shape, b.dtype).expand(b.shape).strides:
        b = emitter.copy(emitter.temporary(b.shape, b.dtype), b)
    columns = out.numel // math.prod(rows)
    out_rows, b_rows = (
        x.strided((1, x.numel // columns, columns), (0, columns, 1)) for x in (out, b)
    )
    emitter.product(out_rows, a.unsqueeze(0), b_rows, row_dims)
    return out


def _check(x: View, dilation: Sizes, transposed: bool, groups: int) -> None:
    if transposed or groups != 1 or set(dilation) != {1} or not x.dtype.is_floating_point:
        raise NoLowering


def _convolution(
    emitter: Emitter,
    out: View,
    x: View,
    weight: View,
    bias: View | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    _: Sizes,
    groups: int,
) -> None:
    _check(x, dilation, transposed, groups)
    windows, order = _windows(emitter, x, weight.shape[2:], stride, padding)
    sums = _product(emitter, windows, len(order), weight.permute([*order, 0]))
    emitter.store(_channels_last(out), operator.add, sums, bias or 0)


def _convolution_backward(
    emitter: Emitter,
    outs: Sequence[View | None],
    grad: View,
    x: View,
    weight: View,
    _: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    __: Sizes,
    groups: int,
    wanted: Sequence[bool],
) -> None:
    _check(x, dilation, transposed, groups)
    to_x, to_weight, to_bias = outs
    if to_x is not None:
        _spread(emitter, to_x, grad, weight, _each(stride, x), _each(padding, x))
    if to_weight is not None:
        windows, order = _windows(emitter, x, weight.shape[2:], stride, padding)
        turned = windows.permute([*range(len(order), 2 * len(order)), *range(len(order))])
        sums = _product(emitter, turned, len(order), _channels_last(grad))
        emitter.copy(to_weight.permute([*order, 0]), sums)
    if to_bias is not None:
        rows = _channels_last(grad)
        channels = to_bias.expand((1,) * (len(rows.shape) - 1) + to_bias.shape)
        emitter.reduce_into("sum", channels, rows.shape, same, rows)


def _spread(
    emitter: Emitter, out: View, grad: View, weight: View, stride: Sizes, padding: Sizes
) -> None:
    """The gradient of the input, as a convolution with stride 1.

    With stride s, pixel s i + r gets the sum over j of grad[i - j] weight[s j + r]. So each r is
    a channel of its own, and the kernel is flipped.
    """
    image = range(len(stride))
    taps = [-(-weight.shape[2 + d] // stride[d]) for d in image]
    blocks = [-(-(padding[d] + out.shape[2 + d]) // stride[d]) for d in image]
    reached = [min(grad.shape[2 + d], blocks[d]) for d in image]
    sizes = [blocks[d] + taps[d] - 1 for d in image]
    grad = _padded(emitter, _within(grad, [0] * len(taps), reached), [n - 1 for n in taps], sizes)
    windows, order = _windows(emitter, grad, taps, [1], [0])

    whole = _padded(emitter, weight, [0] * len(taps), [taps[d] * stride[d] for d in image])
    jumps = [whole.strides[2 + d] * stride[d] for d in image]
    flipped = whole.strided(
        (0, whole.shape[0], *taps, *stride, whole.shape[1]),
        (0, whole.strides[0], *(-n for n in jumps), *whole.strides[2:], whole.strides[1]),
        sum(jumps[d] * (taps[d] - 1) for d in image),
    ).permute([*order, *range(2 + len(taps), 3 + 2 * len(taps))])
    sums = _product(emitter, windows, len(order), flipped)  # [batch, *blocks, *stride, channels]

    sizes = [blocks[d] * stride[d] for d in image]
    full = out
    if tuple(sizes) != out.shape[2:]:
        full = _channels_first(emitter.temporary((out.shape[0], *sizes, out.shape[1]), out.dtype))
    steps = (*map(operator.mul, full.strides[2:], stride), *full.strides[2:])
    emitter.copy(full.strided(sums.shape, (full.strides[0], *steps, full.strides[1])), sums)
    if full is not out:
        emitter.copy(out, _within(full, padding, out.shape[2:]))


LOWERINGS: dict[str, Callable[..., object]] = {
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
}
