"""Finding broadcasts that pair every row of a batch with every other, in a user's own loss.

A shape cannot tell [rows, 1] less [rows] from as many features as rows. The operations can, so a
loss's first call on each shape of batch is watched, and later calls cost nothing.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from itertools import permutations, zip_longest
from typing import TypeVar
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from canter._errors import UsageError
from canter._keys import leaves

_T = TypeVar("_T")
_ELEMENTWISE = {
    *("add", "sub", "subtract", "rsub", "mul", "multiply", "div", "divide", "true_divide", "rdiv"),
    *("pow", "max", "min", "maximum", "minimum", "clamp", "clip", "where", "masked_fill", "lerp"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "logical_and", "logical_or", "xlogy"),
    *("addcmul", "addcdiv", "logaddexp", "broadcast_tensors", "kl_div", "gaussian_nll_loss"),
    *("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "poisson_nll_loss"),
}
_WATCHER: ContextVar["_Watcher | None"] = ContextVar("watcher", default=None)
# Each loss's calls and terms that have passed. A captured step may not change its attributes.
_PASSED: WeakKeyDictionary[nn.Module, set[Hashable]] = WeakKeyDictionary()


def call_checked(loss: nn.Module, name: str, batch: TensorDictBase, call: Callable[[], _T]) -> _T:
    """Make `call`, which gives `batch` to the method `name` of `loss`."""
    if type(loss).__module__.startswith("canter.") or _WATCHER.get() is not None:
        return call()
    passed, key = _PASSED.setdefault(loss, set()), (name, batch.batch_size)
    if key in passed:
        return call()
    token = _WATCHER.set(watcher := _Watcher(batch))
    try:
        with watcher:
            out = call()
    finally:
        _WATCHER.reset(token)
    passed.add(key)
    return out


def check_term(loss: nn.Module, values: Tensor, batch: TensorDictBase) -> None:
    """Refuse `values` in which a dimension of the batch comes again, unless as features."""
    size, shape = batch.batch_size, values.shape
    if not any(n > 1 and n in size for n in shape[len(size) :]):
        return
    is_eager = not torch.compiler.is_compiling()
    if is_eager and (watcher := _WATCHER.get()) is not None:
        if not watcher.crossed:
            _PASSED.setdefault(loss, set()).add((size, shape))
            return
    elif (is_eager and (size, shape) in _PASSED.get(loss, ())) or _has_entry_like(batch, shape):
        return
    raise UsageError(
        f"a loss of shape {list(shape)} repeats a dimension of its batch of {list(size)}, as "
        "[rows, 1] less [rows] does: give both sides one shape, with squeeze(-1). If the shape is "
        "meant, average its last dimensions before reduce"
    )


def _has_entry_like(batch: TensorDictBase, shape: torch.Size) -> bool:
    """Whether the batch itself has those dimensions, as it does for agents, actions or tokens."""
    shape = shape[:-1] if shape[-1] == 1 else shape
    entries = leaves(batch).values()
    return any(isinstance(x, Tensor) and x.shape[: len(shape)] == shape for x in entries)


class _Watcher(TorchFunctionMode):
    def __init__(self, batch: TensorDictBase) -> None:
        super().__init__()
        self.crossed = False  # whether one operand's rows were spread over another's columns
        self._sizes = {*batch.batch_size, batch.batch_size.numel()}
        self._from_batch = WeakValueDictionary({id(x): x for x in _tensors(leaves(batch))})

    def __torch_function__(
        self,
        func: Callable[..., _T],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> _T:
        given = list(_tensors((args, kwargs)))
        if getattr(func, "__name__", "").strip("_") in _ELEMENTWISE:
            for a, b in permutations(given, 2):
                self._check(a, b)
        out = func(*args, **(kwargs or {}))
        if any(id(x) in self._from_batch for x in given):
            self._from_batch.update({id(x): x for x in _tensors(out)})
        return out

    def _check(self, a: Tensor, b: Tensor) -> None:
        pairs = list(zip_longest(a.shape[::-1], b.shape[::-1], fillvalue=1))[::-1]
        shape = [max(pair) for pair in pairs]
        fits = all(m == n or 1 in (m, n) for m, n in pairs)
        if not fits or math.prod(shape) <= max(a.numel(), b.numel()):
            return
        is_column = a.shape[-1 - b.ndim :] == (*b.shape, 1) and not self._sizes.isdisjoint(b.shape)
        self.crossed |= is_column or pairs[0][0] != pairs[0][1]
        # `x[:, None] - x` asks for all pairs, and a constant such as a support has no rows.
        is_data = id(a) in self._from_batch and id(b) in self._from_batch
        if is_column and is_data and not _are_one(a, b):
            raise UsageError(
                f"the loss broadcasts shapes {list(a.shape)} and {list(b.shape)} to {shape}, which "
                "pairs each row with every other: give both one shape, with squeeze(-1). If all "
                "pairs are meant, give the second its dimension of 1 too, with unsqueeze(-2)"
            )


def _are_one(column: Tensor, row: Tensor) -> bool:
    """Whether they are views of the same elements."""
    same_place = column.storage_offset() == row.storage_offset()
    return same_place and column.untyped_storage() is row.untyped_storage()


def _tensors(thing: object) -> Iterator[Tensor]:
    if isinstance(thing, Tensor):
        yield thing
    elif isinstance(thing, dict | list | tuple):
        for part in thing.values() if isinstance(thing, dict) else thing:
            yield from _tensors(part)
