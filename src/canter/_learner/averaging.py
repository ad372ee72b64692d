"""What a `Learner` does to keep its copies equal across ranks."""

import zlib
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from canter import _ranks
from canter._devices import widest_float
from canter._errors import UsageError


def start_alike(loss: nn.Module, trained: Sequence[Tensor]) -> None:
    """Take rank 0's weights."""
    found = [*trained, *loss.state_dict(keep_vars=True).values()]
    tensors = list({id(x): x for x in found if isinstance(x, Tensor)}.values())
    if any(map(is_lazy, tensors)):
        raise UsageError("the loss has lazy layers: call it once, so that all ranks start alike")
    if not _ranks.same(zlib.crc32(repr([(x.shape, x.dtype) for x in tensors]).encode())):
        raise UsageError(
            "the ranks have different networks; give Learner distributed=False if each is to "
            "learn alone"
        )
    _ranks.take_the_first(tensors)


def check_updates(count: int) -> None:
    if not _ranks.same(count):
        raise UsageError(f"every rank must make as many updates, but only some would make {count}")


def averaged(
    results: dict[Any, Tensor], parameters: Sequence[Tensor], rows: Tensor
) -> dict[Any, Tensor]:
    """The ranks' gradients and scalar results, each weighted by its real `rows`, in one message.

    A gradient that only some ranks have counts as zero on the others.
    """
    keys = [("gradient", i) for i in range(len(parameters))]
    found = [results.get(key) for key in keys]
    if any(gradient is not None and gradient.is_sparse for gradient in found):
        raise UsageError("sparse gradients cannot be averaged across ranks: use sparse=False")
    scalars = sorted(k for k, x in results.items() if k[0] in ("metric", "total") and not x.ndim)
    values = [
        torch.zeros_like(p) if g is None else g for p, g in zip(parameters, found, strict=True)
    ]
    values += [results[key] for key in scalars]
    dtype = reduce(torch.promote_types, (x.dtype for x in parameters), torch.float32)
    like = parameters[0].new_empty(0, dtype=dtype)
    tail = like.new_tensor([*(gradient is not None for gradient in found), 1])
    flat = torch.cat([*(x.reshape(-1).to(like) for x in values), tail])
    flat[: -len(tail)] *= rows.to(like)
    flat[-1] = rows
    *parts, present, weight = _ranks.total(flat).split([*(x.numel() for x in values), len(keys), 1])
    weight = weight.clamp(min=1)
    means = {
        key: (part / weight).view(x.shape).to(x if x.is_floating_point() else like)
        for key, part, x in zip(keys + scalars, parts, values, strict=True)
    }
    unused = {key for key, ranks in zip(keys, present.tolist(), strict=True) if not ranks}
    return results | {key: mean for key, mean in means.items() if key not in unused}


@torch.no_grad()
def average_changed(buffers: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Average each buffer that is no longer as it was on some rank, such as a batch norm's."""
    changed = [x.is_floating_point() and not torch.equal(x, before) for x, before in buffers]
    if not changed:
        return
    anywhere = _ranks.total(torch.tensor(changed, dtype=torch.int32)).tolist()
    for (buffer, _), ranks in zip(buffers, anywhere, strict=True):
        if ranks:
            buffer.copy_(_ranks.total(buffer.to(widest_float(buffer.device))) / _ranks.count())
