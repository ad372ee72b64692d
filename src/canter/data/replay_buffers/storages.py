"""Where a replay buffer keeps its rows."""

import abc
import math
import operator
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import torch

from canter._errors import UsageError, require
from canter._limits import gigabytes, memory_room
from canter._storage.memory import check_disk
from canter._torchrl.keywords import ignores_tuning
from canter.data.replay_buffers._columns import (
    ArrayColumn,
    CodecColumn,
    Column,
    DeviceColumn,
    GrowingColumn,
    ZstdColumn,
)
from canter.data.replay_buffers._layout import Field, flatten, leading_shape
from canter.data.specs.base import Device

__all__ = [
    "CompressedListStorage",
    "LazyMemmapStorage",
    "LazyStackStorage",
    "LazyTensorStorage",
    "ListStorage",
    "TensorStorage",
]

UNBOUNDED = 2**62


def positive(name: str, value: Any) -> int:
    """`value` as a count. A whole float such as 1e6 is one."""
    try:
        count = int(value) if isinstance(value, float) and value.is_integer() else value
        if not isinstance(count, bool) and operator.index(count) > 0:
            return operator.index(count)
    except TypeError:
        pass
    raise UsageError(f"{name} must be a positive whole number, not {value!r}")


class _Rows(Protocol):
    """A buffer's table, which holds what a storage describes."""

    def __len__(self) -> int: ...

    def get(self, index: object) -> Any: ...

    def stored_bytes(self) -> int: ...


class Storage(abc.ABC):
    """A capacity and a choice of columns. The buffer that is given it does the rest."""

    _format = "arrays"  # storages of one format can load each other's saves
    _first_rows: object = None  # which a buffer writes as soon as it is given this storage

    def __init__(self, max_size: int, device: Device, ndim: int = 1) -> None:
        self.max_size = positive("max_size", max_size)
        if self.max_size > UNBOUNDED:
            raise UsageError(f"max_size={max_size} cannot fit; the limit is 2**62")
        if ndim not in (1, 2):
            raise UsageError(f"ndim is 1 for flat rows or 2 for [envs, time], not {ndim!r}")
        self.ndim = ndim
        self.device = None if device is None or device == "auto" else torch.device(device)
        self._table: _Rows | None = None

    def __len__(self) -> int:
        return 0 if self._table is None else len(self._table)

    def __getitem__(self, index: object) -> Any:
        """Copies of stored rows, without the buffer's transforms."""
        if self._table is None:
            raise IndexError("the storage is empty: write to it through a replay buffer")
        return self._table.get(index)

    _wording = "max_size", "keep the rows in a LazyMemmapStorage"  # of a refusal for lack of room

    def __repr__(self) -> str:
        return f"{type(self).__name__}(max_size={self.max_size}, rows={len(self)})"

    @abc.abstractmethod
    def _column(self, field: Field, capacity: int, device: torch.device) -> Column:
        """A column for a tensor entry."""

    def _check_room(
        self, capacity: int, fields: list[Field], overhead: int, device: torch.device
    ) -> None:
        """Refuse what cannot fit. `overhead` is the bytes of RAM per row beside the fields."""
        needed = capacity * overhead
        if needed > (room := memory_room()):
            key, way_out = self._wording
            raise UsageError(
                f"{key}={self.max_size:,} cannot fit: it needs {gigabytes(needed)} of memory "
                f"and this process may have {gigabytes(room)}; lower it, or {way_out}"
            )


class LazyTensorStorage(Storage):
    """One array per entry, allocated on `device` at the first write.

    With `ndim=2` it takes batches [envs, time] and keeps each env's steps in order; `max_size`
    still counts steps. `device="auto"` is the device of the first write.

    >>> import torch
    >>> from canter.data import LazyTensorStorage, ReplayBuffer
    >>> buffer = ReplayBuffer(storage=LazyTensorStorage(4))
    >>> _ = buffer.extend(torch.arange(6))
    >>> buffer[:]
    tensor([4, 5, 2, 3])
    """

    @ignores_tuning("Storages")
    def __init__(
        self, max_size: int, *, device: Device = "cpu", ndim: int = 1, compilable: bool = False
    ) -> None:
        super().__init__(max_size, device, ndim)

    def _column(self, field: Field, capacity: int, device: torch.device) -> Column:
        if device.type == "cpu":
            return ArrayColumn(field, capacity)
        return DeviceColumn(field, capacity, device)

    def _check_room(
        self, capacity: int, fields: list[Field], overhead: int, device: torch.device
    ) -> None:
        if device.type == "cpu":  # other devices allocate at once, and so refuse by themselves
            overhead += sum(field.nbytes for field in fields)
        super()._check_room(capacity, fields, overhead, device)


class TensorStorage(LazyTensorStorage):
    """A `LazyTensorStorage` that starts full, with a copy of the rows of `storage`.

    >>> import torch
    >>> from canter.data import ReplayBuffer, TensorStorage
    >>> ReplayBuffer(storage=TensorStorage(torch.arange(4)))[:]
    tensor([0, 1, 2, 3])
    """

    def __init__(
        self,
        storage: object,
        max_size: int | None = None,
        *,
        device: Device = "cpu",
        ndim: int = 1,
        compilable: bool = False,
    ) -> None:
        rows = math.prod(leading_shape(storage, flatten(storage), ndim))
        if max_size is not None and max_size < rows:
            raise UsageError(f"max_size={max_size} cannot hold the {rows} rows that were given")
        super().__init__(max_size or rows, device=device, ndim=ndim)
        self._first_rows = storage


class LazyMemmapStorage(Storage):
    """One memory-mapped file per entry, for rows that exceed RAM. Samples go to `device`.

    The files are in `scratch_dir`, or else the temporary folder. They have no names and vanish
    with the process: `dumps` is what keeps a buffer.

    >>> import torch
    >>> from canter.data import LazyMemmapStorage, ReplayBuffer
    >>> buffer = ReplayBuffer(storage=LazyMemmapStorage(1000))
    >>> _ = buffer.extend(torch.ones(10, 3))
    >>> buffer.sample(2).shape
    torch.Size([2, 3])
    """

    @ignores_tuning("Storages")
    def __init__(
        self,
        max_size: int,
        *,
        scratch_dir: str | os.PathLike[str] | None = None,
        device: Device = "cpu",
        ndim: int = 1,
        compilable: bool = False,
    ) -> None:
        super().__init__(max_size, device, ndim)
        self.scratch_dir = Path(scratch_dir or tempfile.gettempdir()).absolute()

    def _column(self, field: Field, capacity: int, device: torch.device) -> Column:
        return ArrayColumn(field, capacity, self.scratch_dir)

    def _check_room(
        self, capacity: int, fields: list[Field], overhead: int, device: torch.device
    ) -> None:
        self.scratch_dir.mkdir(parents=True, exist_ok=True)
        check_disk(self.scratch_dir, capacity * sum(field.nbytes for field in fields))
        super()._check_room(capacity, fields, overhead, device)


class ListStorage(Storage):
    """A storage whose memory grows with use. `max_size=None` has no limit.

    Under a plain `ReplayBuffer` a row may be any object, and rows need not be alike.

    >>> from canter.data import ListStorage, ReplayBuffer
    >>> buffer = ReplayBuffer(storage=ListStorage(10))
    >>> _ = buffer.extend(["a", {"b": 2}, 3.0])
    >>> buffer[:]
    ['a', {'b': 2}, 3.0]
    """

    def __init__(
        self, max_size: int | None = None, *, compilable: bool = False, device: Device = None
    ) -> None:
        super().__init__(UNBOUNDED if max_size is None else max_size, device)

    def _column(self, field: Field, capacity: int, device: torch.device) -> Column:
        return GrowingColumn(field, capacity)


class LazyStackStorage(ListStorage):
    """A `ListStorage` of TensorDicts that may differ in keys and shapes. Samples are lazy stacks.

    The rows of a sample lie along its dimension `stack_dim`.

    >>> import torch
    >>> from tensordict import TensorDict
    >>> from canter.data import LazyStackStorage, TensorDictReplayBuffer
    >>> buffer = TensorDictReplayBuffer(storage=LazyStackStorage(10))
    >>> _ = buffer.extend([TensorDict(tokens=torch.ones(n)) for n in (2, 5)])
    >>> [len(row["tokens"]) for row in buffer[:]]
    [2, 5]
    """

    def __init__(
        self,
        max_size: int | None = None,
        *,
        compilable: bool = False,
        stack_dim: int = 0,
        device: Device = None,
    ) -> None:
        super().__init__(max_size, device=device)
        self.stack_dim = stack_dim


class CompressedListStorage(Storage):
    """Each row's tensors compressed one by one, with zstd unless functions are given.

    `compression_fn(tensor)` returns bytes or a tensor. `decompression_fn(that, metadata)` gets a
    dict with the `shape`, `dtype` and `device` of the tensor to return.

    >>> import torch
    >>> from canter.data import CompressedListStorage, ReplayBuffer
    >>> buffer = ReplayBuffer(storage=CompressedListStorage(100))
    >>> _ = buffer.extend(torch.zeros(10, 84, 84, dtype=torch.uint8))
    >>> buffer.storage.bytes() < 1000
    True
    """

    _SMALL = 64  # bytes; an entry up to this size would grow if it were compressed

    def __init__(
        self,
        max_size: int,
        *,
        compression_fn: Callable[..., object] | None = None,
        decompression_fn: Callable[..., object] | None = None,
        compression_level: int = 3,
        device: Device = "cpu",
        compilable: bool = False,
    ) -> None:
        super().__init__(max_size, device)
        if (compression_fn is None) != (decompression_fn is None):
            raise UsageError("give both compression_fn and decompression_fn, or neither")
        if compression_fn is None:
            require("zstandard", "zstd").ZstdCompressor(compression_level)  # checks the level
        self.compression_fn = compression_fn
        self.decompression_fn = decompression_fn
        self.compression_level = compression_level
        self._format = "zstd" if compression_fn is None else "custom compression"

    def _column(self, field: Field, capacity: int, device: torch.device) -> Column:
        if self.compression_fn and self.decompression_fn:
            return CodecColumn(field, self.compression_fn, self.decompression_fn)
        if field.nbytes <= self._SMALL:
            return GrowingColumn(field, capacity)
        return ZstdColumn(field, self.compression_level)

    def bytes(self) -> int:
        """The size of the stored tensors after compression."""
        return 0 if self._table is None else self._table.stored_bytes()
