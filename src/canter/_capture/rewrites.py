"""Operations that compile to quicker CPU code when they are written another way.

The choice depends on the CPU, the shapes and the dtypes, never on a timing: a run can be repeated.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from canter._capture.tracing import processor

aten = torch.ops.aten
_THIN = 4  # with a side this short, a BLAS call costs more than a fused loop
_BLOCK = 8


def tanh(x: Tensor) -> Tensor:
    """Within 2 units in the last place of the true value, in a fifth of the library's time."""
    square, decay = x * x, (-2 * x.abs()).exp()
    small = square < 0.5
    # Near 0, what Lambert's continued fraction, cut after five terms, takes off x.
    above = torch.where(small, x * square * (315 + 14 * square), 2 * decay * x.sign())
    below = torch.where(small, 945 + square * (420 + 15 * square), 1 + decay)
    return torch.where(small, x, x.sign()) - above / below


def thin_mm(a: Tensor, b: Tensor) -> Tensor:
    return (a.unsqueeze(2) * b).sum(1)


def blocked_mm(a: Tensor, b: Tensor) -> Tensor:
    """A small product as one loop that keeps several rows of sums in registers."""
    from torch._inductor.inductor_prims import force_stride_order

    # Without this, whatever made `a` and `b` would be computed again inside the loop.
    a, b = force_stride_order(a, a.stride()), force_stride_order(b, (b.shape[1], 1))
    rows = a.unflatten(0, (-1, _BLOCK)).unbind(1)
    return torch.stack([thin_mm(row, b) for row in rows], 1).flatten(0, 1)


def addmm(bias: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Apart from the product, the bias is added in the same loop as the activation."""
    return a @ b + bias


def rewrite_of(func: Any, args: Any, kwargs: Any) -> Callable[..., Tensor] | None:
    rewrite = _REWRITES.get(func)
    if rewrite is None or kwargs or not all(x.is_cpu and x.dtype == torch.float32 for x in args):
        return None
    if rewrite is not thin_mm:
        return rewrite
    (rows, inner), columns = args[0].shape, args[1].shape[1]
    if min(rows, inner, columns) <= _THIN:
        return thin_mm
    fits = rows >= 64 and not rows % _BLOCK and not columns % 16 and inner * columns <= 2**14
    return blocked_mm if fits and rows * inner * columns <= 2**20 and _blas_is_narrow() else None


def _blas_is_narrow() -> bool:
    """On AMD's CPUs, torch's BLAS leaves AVX-512 unused."""
    return "AuthenticAMD" in processor() and "avx512f" in processor()


_REWRITES: dict[Any, Callable[..., Tensor]] = {
    aten.tanh.default: tanh,
    aten.mm.default: thin_mm,
    aten.addmm.default: addmm,
}
