"""Buffers for TensorDicts, and buffers that come with a prioritized sampler."""

import math
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase, is_tensorclass
from torch import Tensor

from canter._clock import counted_as
from canter._errors import UsageError
from canter._keys import MASK, Key, align, as_key, as_path, show
from canter._storage.raw import to_numpy
from canter.data.replay_buffers._buffer import ReplayBuffer
from canter.data.replay_buffers._indexing import integers
from canter.data.replay_buffers._layout import stack_rows
from canter.data.replay_buffers.samplers import PrioritizedSampler
from canter.data.replay_buffers.storages import ListStorage, Storage


class TensorDictReplayBuffer(ReplayBuffer):
    """A buffer of TensorDicts, whose samples carry their `index`.

    With a prioritized sampler they also carry `priority_weight` and `write_stamp`, and rows that
    are written with a `priority_key` start with that priority. `options` are `ReplayBuffer`'s.

    >>> import torch
    >>> from tensordict import TensorDict
    >>> from canter.data import LazyTensorStorage, TensorDictReplayBuffer
    >>> buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(100), batch_size=4)
    >>> _ = buffer.extend(TensorDict(observation=torch.ones(10, 3), batch_size=[10]))
    >>> sorted(buffer.sample().keys())
    ['index', 'observation']
    """

    _sample_keys = ("index",), ("priority_weight",), ("write_stamp",)

    def __init__(self, *, priority_key: Key = "td_error", **options: Any) -> None:
        self.priority_key = as_key(priority_key)
        super().__init__(**options)
        if self._prioritized:
            self._table.optional.add(as_path(priority_key))

    @torch.compiler.disable
    def extend(self, tensordicts: Any, *, update_priority: bool | None = None) -> Tensor:
        """Write a batch. With `update_priority=False` its `priority_key` sets no priorities."""
        return self._write(tensordicts, False, use_priority=update_priority is not False)

    def _write(
        self, data: Any, single: bool, priorities: Any = None, use_priority: bool = True
    ) -> Any:
        if is_tensorclass(data):  # which has no place for the keys of a sample
            return super()._write(data, single)
        if not single and isinstance(data, list):
            if self._table.any_object and use_priority and self._prioritized:
                return torch.tensor([self._write(row, True) for row in data], dtype=torch.int64)
            if not data or self._table.any_object:
                return super()._write(data, single)
            data = stack_rows(data)
        if type(data) is not TensorDict and not isinstance(data, TensorDictBase):
            raise TypeError(
                f"this buffer holds TensorDicts, not a {type(data).__qualname__}; use ReplayBuffer"
            )
        lead = self._storage.ndim - single
        if use_priority and self._prioritized and data.ndim >= lead:
            priorities = self._priorities(data, lead)
            if priorities is not None and lead == 2:
                priorities = priorities.reshape(data.shape[:2]).T.ravel()
        return super()._write(data, single, priorities)

    def _priorities(self, data: TensorDictBase, lead: int) -> np.ndarray | None:
        """One priority for each of the rows that `lead` dimensions count; NaN for padding."""
        if (values := data.get(self.priority_key, None)) is None:
            return None
        sampler = self._table.sampler
        assert isinstance(sampler, PrioritizedSampler)
        count = math.prod(data.batch_size[:lead])
        shape = count, values.numel() // count if count else 1
        if (real := data.get(MASK, None)) is not None:
            real = to_numpy(align(real.bool(), values).expand(values.shape)).reshape(shape)
        return sampler._reduce(values, shape, real)

    @torch.compiler.disable
    @counted_as("replay")
    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        """Set sampled rows' priorities from their `priority_key`.

        Padding is skipped, and so are rows that were overwritten after they were sampled.
        """
        if not self._prioritized:
            return
        row_shape = self._table.layout.row_shape if self._table.layout else ()
        shape = data.batch_size
        lead = len(shape) - len(row_shape)
        if lead < 0 or (row_shape and shape[lead:] != row_shape):
            raise UsageError(f"a batch {list(shape)} is not made of rows {list(row_shape)}")
        priorities, index = self._priorities(data, lead), data.get("index", None)
        if priorities is None or index is None:
            missing = "index" if index is None else self.priority_key
            raise KeyError(f"the batch has no {show(missing)}, which a priority update needs")
        rows = len(priorities), math.prod(row_shape)
        slots, stamps = integers(index).reshape(rows)[:, 0], data.get("write_stamp", None)
        if stamps is not None:
            stamps = integers(stamps).reshape(rows)[:, 0]
        self._prefetcher.wait()
        self._table.update_priority(index, slots, priorities, stamps)


class PrioritizedReplayBuffer(ReplayBuffer):
    """A `ReplayBuffer` with a `PrioritizedSampler`. `options` are `ReplayBuffer`'s.

    >>> import torch
    >>> from canter.data import LazyTensorStorage, PrioritizedReplayBuffer
    >>> buffer = PrioritizedReplayBuffer(alpha=0.6, beta=0.4, storage=LazyTensorStorage(100))
    >>> _ = buffer.extend(torch.arange(10))
    >>> batch, info = buffer.sample(4, return_info=True)
    >>> buffer.update_priority(info["index"], torch.rand(4))
    >>> info["priority_weight"]
    tensor([1., 1., 1., 1.])
    """

    def __init__(
        self,
        *,
        alpha: float,
        beta: float,
        eps: float = 1e-8,
        dtype: torch.dtype = torch.float32,
        storage: Storage | None = None,
        **options: Any,
    ) -> None:
        storage = ListStorage(1000) if storage is None else storage
        sampler = PrioritizedSampler(storage.max_size, alpha, beta, eps, dtype)
        super().__init__(storage=storage, sampler=sampler, **options)


class TensorDictPrioritizedReplayBuffer(TensorDictReplayBuffer):
    """A `TensorDictReplayBuffer` with a `PrioritizedSampler`. `options` are the former's.

    >>> import torch
    >>> from tensordict import TensorDict
    >>> from canter.data import LazyTensorStorage, TensorDictPrioritizedReplayBuffer
    >>> buffer = TensorDictPrioritizedReplayBuffer(
    ...     alpha=0.6, beta=0.4, storage=LazyTensorStorage(100), batch_size=4)
    >>> _ = buffer.extend(TensorDict(observation=torch.ones(10, 3), batch_size=[10]))
    >>> batch = buffer.sample()
    >>> batch["td_error"] = torch.full((4,), 3.0)
    >>> buffer.update_tensordict_priority(batch)
    >>> buffer.sampler.default_priority
    3.0
    """

    def __init__(
        self,
        *,
        alpha: float,
        beta: float,
        eps: float = 1e-8,
        reduction: str = "max",
        storage: Storage | None = None,
        **options: Any,
    ) -> None:
        storage = ListStorage(1000) if storage is None else storage
        sampler = PrioritizedSampler(storage.max_size, alpha, beta, eps, reduction=reduction)
        super().__init__(storage=storage, sampler=sampler, **options)
