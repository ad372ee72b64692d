"""Takes random draws out of a graph, so that they come from torch's generators as eager ones do."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from canter._capture.graph import Draw, Fill, Op, Trace, View, found_in
from canter._capture.tracing import require

aten = torch.ops.aten
_FILLS = {"uniform_", "normal_", "exponential_", "bernoulli_", "random_", "cauchy_", "geometric_"}
_AS_FILLS = {"rand": "uniform_", "randn": "normal_", "randint": "random_"}
_JITTER = torch.Generator()


def _normal(
    mean: Tensor | float, std: Tensor | float, *, generator: torch.Generator | None = None
) -> Tensor:
    shapes = [x.shape for x in (mean, std) if isinstance(x, Tensor)]
    like = mean if isinstance(mean, Tensor) else std
    assert isinstance(like, Tensor)
    blank = like.new_empty(torch.broadcast_shapes(*shapes))
    if not isinstance(std, Tensor):
        return blank.normal_(0, std, generator=generator) + mean
    require(std >= 0, RuntimeError("normal expects all elements of std >= 0.0"))
    return blank.normal_(generator=generator) * std + mean


def _multinomial(
    weights: Tensor,
    count: int,
    replacement: bool = False,
    *,
    generator: torch.Generator | None = None,
) -> object:
    """One draw is the winner of a race among exponential clocks."""
    if count != 1:
        return NotImplemented
    valid = ((weights >= 0) & (weights < torch.inf)).all() & (weights.sum(-1) > 0).all()
    require(valid, RuntimeError("probability tensor contains `inf`, `nan`, element < 0, or only 0"))
    clocks = torch.empty_like(weights).exponential_(generator=generator)
    return (weights / clocks).argmax(-1, keepdim=True)


# Draws that depend on values, in terms of those that do not. They give torch's own numbers.
REWRITES: dict[OpOverload, Callable[..., Any]] = {
    aten.normal.Tensor_Tensor: _normal,
    aten.normal.Tensor_float: _normal,
    aten.normal.float_Tensor: _normal,
    aten.multinomial.default: _multinomial,
}


def hoist(trace: Trace, places: Sequence[tuple[int, torch.device]]) -> None:
    """All the draws at `places` or none of them, so that they keep their order."""
    fills = [_fill_of(trace.ops[place]) for place, _ in places]
    trace.unhoisted = None in fills
    for (place, device), fill in zip(places, () if trace.unhoisted else fills, strict=False):
        assert fill is not None
        op = trace.ops[place]
        view = View(len(trace.sizes), 0, op.out.shape, op.out.strides, op.out.dtype)
        trace.sizes.append(view.span()[1])
        trace.draws.append(Draw(view, device, fill))
        if op.writes:
            trace.ops[place] = Op(aten.copy_.default, (op.out, view), {}, op.out, op.writes)
        else:
            trace.ops[place] = Op(aten.clone.default, (view,), {}, op.out)


def _fill_of(op: Op) -> Fill | None:
    name, tensors = op.func._opname, len(list(found_in((op.args, op.kwargs), View)))
    generator = {key: x for key, x in op.kwargs.items() if key == "generator" and x is not None}
    is_like = name.endswith("_like")
    method = _AS_FILLS.get(name.removesuffix("_like"), name)
    if method in _FILLS and tensors == (is_like or name in _FILLS):
        numbers = op.args[1:] if tensors else op.args[:-1]
        return Fill(getattr(Tensor, method), True, numbers, generator)
    return None if tensors else Fill(op.func, False, op.args, op.kwargs)


def in_bulk(draws: Sequence[Draw], calls: int) -> list[Tensor] | None:
    """For each draw, [calls, numbers]: from one call of torch, if that gives the numbers of many.

    Uniform numbers come one by one. Normal ones do too, except in contiguous blocks of 16.
    """
    if not draws:
        return []
    (first, device, fill), sizes = draws[0], [draw.view.numel for draw in draws]
    for view, own_device, own in draws:
        is_dense = view.expand(view.shape) == View.dense(
            view.buffer, view.shape, view.dtype
        ).expand(view.shape)
        if not is_dense or (view.dtype, own_device.type, own) != (first.dtype, "cpu", fill):
            return None
    singly = fill.func is Tensor.normal_ and max(sizes) < 16
    in_blocks = fill.func is Tensor.normal_ and not any(size % 16 for size in sizes)
    if first.dtype is not torch.float32 or not (
        fill.func is Tensor.uniform_ or singly or in_blocks
    ):
        return None
    block = torch.empty((calls, sum(sizes) + singly), dtype=first.dtype, device=device)
    block = block[:, :-1] if singly else block
    fill.into(block)()
    return [block] if len(draws) == 1 else list(block.split(sizes, 1))


def jitter(tensors: Iterable[Tensor], share: float) -> None:
    """Moves each float by up to that share of itself and of the others' size, as a sum's error."""
    for x in tensors:
        if x.is_floating_point() and x.numel() and 0 not in x.stride():
            size = x.abs().nan_to_num(0, 0, 0)
            shift = 2 * torch.rand(x.shape, generator=_JITTER, device="cpu").to(x.device) - 1
            x.add_((share * shift * (size + size.median() * (x != 0))).to(x.dtype))
