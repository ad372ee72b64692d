"""Operations that compile to quicker CPU code when they are written another way."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _addmm(bias: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Apart from the product, the bias is added in the same loop as the activation."""
    return (a.mm(b) if a.ndim == 2 else a.bmm(b)) + bias


def rewrite_of(func: Any, args: Any, kwargs: Any) -> Callable[..., Tensor] | None:
    if func in (aten.addmm.default, aten.baddbmm.default):
        rewrite: Callable[..., Tensor] = _addmm
    elif func in (aten.mm.default, aten.bmm.default) and args[0].shape[-1] == 1:
        rewrite = torch.mul  # an outer product joins the loop that reads it
    else:
        return None
    plain = not kwargs and all(x.is_cpu and x.dtype == torch.float32 for x in args)
    return rewrite if plain else None
