"""Columns: each keeps one entry of every row. A storage only chooses which kind to use."""

import abc
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from canter._errors import UsageError, require
from canter._storage import objects
from canter._storage.archive import CHUNK, Stream
from canter._storage.memory import Block
from canter._storage.raw import carrier, from_bytes, numpy_dtype, row_bytes, to_numpy, to_tensor
from canter.data.replay_buffers._layout import Field, Rows, from_nested
from canter.data.replay_buffers._objects import keep, snapshot

# Loading has two steps, so that a bad save changes nothing: a loader checks all that can fail,
# and returns this to do the rest.
Commit = Callable[[], None]


def check_saved(saved: object, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    if not isinstance(saved, torch.Tensor) or saved.shape != shape or saved.dtype != dtype:
        raise ValueError(f"a saved array is not {Field(shape, dtype)}, as it should be")
    return saved


def array_loader(target: np.ndarray, saved: object) -> Commit:
    source = to_numpy(check_saved(saved, target.shape, torch.from_numpy(target).dtype))
    return lambda: np.copyto(target, source)


class Column(abc.ABC):
    @abc.abstractmethod
    def prepare(self, values: Rows) -> Any:
        """The part of a write that can fail or is slow. It changes nothing."""

    @abc.abstractmethod
    def write(self, start: int, values: object) -> None:
        """Put prepared values in consecutive slots."""

    @abc.abstractmethod
    def read(self, slots: np.ndarray) -> Any:
        """A new tensor [*slots.shape, ...]; for non-tensor data, an array of objects."""

    @abc.abstractmethod
    def state(self, used: int) -> Stream: ...

    @abc.abstractmethod
    def loader(self, saved: torch.Tensor, used: int) -> Commit: ...

    def clear(self) -> None:  # noqa: B027
        """Release what the rows hold."""


class DeviceColumn(Column):
    """A tensor on any device."""

    def __init__(self, field: Field, capacity: int, device: torch.device) -> None:
        with torch.inference_mode(False):  # or only inference mode could write to it
            self._tensor = torch.empty((capacity, *field.shape), dtype=field.dtype, device=device)

    @property
    def tensor(self) -> torch.Tensor:
        return self._tensor

    def prepare(self, values: Rows) -> Any:
        if isinstance(values, np.ndarray):
            values = to_tensor(values, self.tensor.dtype)
        return values.to(self.tensor.device)

    def write(self, start: int, values: Any) -> None:
        self.tensor[start : start + len(values)] = values

    def read(self, slots: np.ndarray) -> torch.Tensor:
        return self.tensor[torch.from_numpy(slots).to(self.tensor.device)]

    def state(self, used: int) -> Stream:
        tensor = self.tensor
        rows = max(1, CHUNK // max(1, tensor[0].nbytes))
        return Stream(tensor.dtype, tuple(tensor.shape[1:]), tensor[:used].split(rows))

    def loader(self, saved: torch.Tensor, used: int) -> Commit:
        check_saved(saved, (used, *self.tensor.shape[1:]), self.tensor.dtype)
        return lambda: self.tensor.__setitem__(slice(used), saved)


class ArrayColumn(DeviceColumn):
    """An array in RAM or on disk. numpy copies rows at a fraction of torch's cost per call."""

    def __init__(self, field: Field, capacity: int, folder: Path | None = None) -> None:
        assert field.dtype is not None
        self._dtype = field.dtype
        self._as_bits = carrier(field.dtype) is not field.dtype
        self.block = Block((capacity, *field.shape), numpy_dtype(field.dtype), folder)

    @property
    def tensor(self) -> torch.Tensor:
        return to_tensor(self.block.array, self._dtype)

    def prepare(self, values: Rows) -> Any:
        return values if type(values) is np.ndarray else to_numpy(values)

    def write(self, start: int, values: Any) -> None:
        self.block.array[start : start + len(values)] = values

    def read(self, slots: np.ndarray) -> torch.Tensor:
        rows = torch.from_numpy(self.block.array.take(slots, 0))
        return rows.view(self._dtype) if self._as_bits else rows


class GrowingColumn(ArrayColumn):
    """An array that doubles as it fills, so that a large capacity costs nothing in advance."""

    def __init__(self, field: Field, capacity: int) -> None:
        super().__init__(field, 1)
        self._capacity = capacity

    def _reserve(self, rows: int) -> None:
        old = self.block.array
        if rows > len(old):
            size = min(max(rows, 2 * len(old)), self._capacity)
            block = Block((size, *old.shape[1:]), old.dtype)
            block.array[: len(old)] = old
            self.block = block

    def write(self, start: int, values: Any) -> None:
        self._reserve(start + len(values))
        super().write(start, values)

    def loader(self, saved: torch.Tensor, used: int) -> Commit:
        self._reserve(used)
        return super().loader(saved, used)


class ObjectColumn(Column):
    """Python objects. Only the slots in use cost memory."""

    def __init__(self, field: Field) -> None:
        self._field = field
        self.items: list[Any] = []

    def prepare(self, values: Rows) -> Any:
        return snapshot(values.tolist())

    def write(self, start: int, values: Any) -> None:
        self.items[start : start + len(values)] = values

    def _take(self, slots: np.ndarray) -> list[Any]:
        return list(map(self.items.__getitem__, slots.ravel().tolist()))

    def read(self, slots: np.ndarray) -> Any:
        return from_nested(self._take(slots), slots.shape, self._field.shape)

    def state(self, used: int) -> Stream:
        return objects.encode(self.items[:used])

    def loader(self, saved: torch.Tensor, used: int) -> Commit:
        items = objects.decode(saved)
        if len(items) != used:
            raise ValueError(f"{len(items)} objects were saved for {used} rows")
        items = self._restore(items)
        return lambda: setattr(self, "items", items)

    def _restore(self, items: list[object]) -> list[object]:
        return items

    def clear(self) -> None:
        self.items = []


class RowColumn(ObjectColumn):
    """Whole rows of any kind. What it reads must go through `snapshot` or `stack`."""

    def __init__(self, field: Field, device: torch.device | None) -> None:
        super().__init__(field)
        self._device = device

    def prepare(self, values: Rows) -> Any:
        return self._restore(values.tolist())

    def _restore(self, items: list[object]) -> list[Any]:
        return [keep(item, self._device) for item in items]

    def state(self, used: int) -> Stream:
        return objects.encode(map(snapshot, self.items[:used]))


class ZstdColumn(ObjectColumn):
    """Each row's tensor as a zstd frame."""

    _contexts = threading.local()  # zstd's are costly to make, and not thread-safe

    def __init__(self, field: Field, level: int) -> None:
        super().__init__(field)
        self._level = level

    def _context(self, kind: str, *arguments: int) -> Any:
        contexts, key = vars(self._contexts), f"{kind}{arguments}"
        if key not in contexts:
            contexts[key] = getattr(require("zstandard", "zstd"), kind)(*arguments)
        return contexts[key]

    def prepare(self, values: Rows) -> Any:
        compress = self._context("ZstdCompressor", self._level).compress
        # Each result sits in an allocation sized for the worst case. Its copy does not.
        return [bytes(memoryview(compress(row))) for row in row_bytes(values)]

    def read(self, slots: np.ndarray) -> torch.Tensor:
        shape, dtype = self._field
        assert dtype is not None
        rows = map(self._context("ZstdDecompressor").decompress, self._take(slots))
        return from_bytes(rows, dtype, slots.shape + shape)


class CodecColumn(ObjectColumn):
    """Each row's tensor as whatever the user's function makes of it."""

    def __init__(
        self, field: Field, compress: Callable[..., object], decompress: Callable[..., Any]
    ) -> None:
        super().__init__(field)
        self._compress, self._decompress = compress, decompress

    def prepare(self, values: Rows) -> Any:
        assert self._field.dtype is not None
        rows = to_tensor(to_numpy(values), self._field.dtype)
        return [snapshot(self._compress(row)) for row in rows]

    def read(self, slots: np.ndarray) -> torch.Tensor:
        shape, dtype = self._field
        metadata = {"shape": torch.Size(shape), "dtype": dtype, "device": torch.device("cpu")}
        out = torch.empty((slots.size, *shape), dtype=dtype, device="cpu")
        for position, item in enumerate(self._take(slots)):
            row = self._decompress(item, metadata)
            if row.shape != shape or row.dtype != dtype:
                found = Field(tuple(row.shape), row.dtype)
                raise UsageError(f"decompression_fn returned {found}, expected {self._field}")
            out[position] = row
        return out.reshape(slots.shape + shape)
