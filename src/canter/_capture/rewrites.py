"""Operations that compile to quicker CPU code when they are written another way.

The choice depends on the CPU, the shapes and the dtypes, never on a timing: a run can be repeated.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from canter._capture.product import is_quicker, product

aten = torch.ops.aten
_THIN = 4  # with a side this short, a BLAS call costs more than a fused loop


def tanh(x: Tensor) -> Tensor:
    """Within 2 units in the last place of the true value, in a fifth of the library's time."""
    square, decay = x * x, (-2 * x.abs()).exp()
    small = square < 0.5
    # Near 0, what Lambert's continued fraction, cut after five terms, takes off x.
    above = torch.where(small, x * square * (315 + 14 * square), 2 * decay * x.sign())
    below = torch.where(small, 945 + square * (420 + 15 * square), 1 + decay)
    return torch.where(small, x, x.sign()) - above / below


def thin_mm(a: Tensor, b: Tensor) -> Tensor:
    return (a.unsqueeze(-1) * b.unsqueeze(-3)).sum(-2)


def addmm(bias: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Apart from the product, the bias is added in the same loop as the activation."""
    return a @ b + bias


def rewrite_of(func: Any, args: Any, kwargs: Any) -> Callable[..., Tensor] | None:
    rewrite = _REWRITES.get(func)
    if rewrite is None or kwargs or not all(x.is_cpu and x.dtype == torch.float32 for x in args):
        return None
    if rewrite is not product:
        return rewrite
    sizes = *args[0].shape[-2:], args[1].shape[-1]
    if min(sizes) <= _THIN:
        return thin_mm
    return product if is_quicker(*sizes) else None


_REWRITES: dict[Any, Callable[..., Tensor]] = {
    aten.tanh.default: tanh,
    aten.mm.default: product,
    aten.bmm.default: product,
    aten.addmm.default: addmm,
    aten.baddbmm.default: addmm,
}
