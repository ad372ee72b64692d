"""The in-place stepping protocol: envs write into arrays that the caller owns.

`env._bind(now, next)` returns a `Stepper` over two dicts of arrays, each shaped like its spec.
`now` is the root of a step (observations, flags and actions) and `next` is what comes of it
(observations, flags and rewards).
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack
from torch import Tensor

from canter._errors import SpecError
from canter._keys import Leaves, Path, show
from canter.data import NonTensor
from canter.data.specs.base import TensorSpec
from canter.envs._layout import Layout

Arrays: TypeAlias = dict[Path, np.ndarray]
Rows: TypeAlias = np.ndarray | None  # a boolean mask of the batch's shape, or None for every row


class Stepper(NamedTuple):
    """Both functions leave the simulators and the state of the other rows alone."""

    step: Callable[[Rows], None]  # reads `now` and writes `next`, whose other rows mean nothing
    reset: Callable[[Rows], None]  # writes the chosen rows of `now`, and only those


def numpy_dtype(spec: TensorSpec) -> np.dtype:
    return np.dtype(object if isinstance(spec, NonTensor) else str(spec.dtype).split(".")[1])


def has_numpy_dtype(spec: TensorSpec) -> bool:
    return isinstance(spec, NonTensor) or hasattr(np, str(spec.dtype).split(".")[1])


def scratch(spec: TensorSpec) -> np.ndarray:
    return np.zeros(spec.shape, numpy_dtype(spec))


class Frame:
    """The arrays of one step as views of one block, so that one copy records or advances it.

    Non-tensor entries are object arrays, and live outside the block.
    """

    def __init__(self, layout: Layout, allocate: Callable[[int], Any] = bytearray) -> None:
        self.layout = layout
        self.slots: dict[Path, tuple[int, np.dtype, torch.Size]] = {}  # offset, dtype, shape
        self.size = 0
        carried = self._place((), layout.carried)
        self._place((), layout.actions)
        following = self._place(("next",), layout.carried)
        self._place(("next",), layout.rewards)
        self.block = np.frombuffer(allocate(self.size), np.uint8, self.size)
        arrays = self.views(self.block)
        self.objects: Arrays = {
            (*prefix, *path): scratch(spec)
            for prefix, own in (((), layout.actions), (("next",), layout.rewards))
            for path, spec in (layout.carried | own).items()
            if isinstance(spec, NonTensor)
        }
        arrays |= self.objects
        self.now = {path: arrays[path] for path in layout.carried | layout.actions}
        self.next = {path: arrays["next", *path] for path in layout.carried | layout.rewards}
        self._from, self._to = self.block.data[following], self.block.data[carried]
        self._carried_objects = [path for path in layout.carried if path in self.objects]

    def _place(self, prefix: Path, specs: Mapping[Path, Any]) -> slice:
        start = self.size
        for path, spec in specs.items():
            if not isinstance(spec, NonTensor):
                dtype = numpy_dtype(spec)
                self.slots[prefix + path] = (self.size, dtype, spec.shape)
                self.size += -(-spec.shape.numel() * dtype.itemsize // 16) * 16
        return slice(start, self.size)

    def views(self, blocks: np.ndarray) -> Arrays:
        """The entries in a block, or in a [time, bytes] stack of blocks."""
        return {
            path: blocks[..., start : start + math.prod(shape) * dtype.itemsize]
            .view(dtype)
            .reshape(blocks.shape[:-1] + tuple(shape))
            for path, (start, dtype, shape) in self.slots.items()
        }

    def advance(self) -> None:
        """Make what came of this step the root of the following one."""
        self._to[:] = self._from
        for path in self._carried_objects:
            self.now[path][...] = self.next[path]

    def hold(self, rows: np.ndarray) -> None:
        """Let the rows that were not stepped stay as they were, with reward 0."""
        idle = ~rows
        for path, array in self.next.items():
            array[idle] = 0 if path in self.layout.rewards else self.now[path][idle]


def row_of(arrays: Arrays, index: int | slice) -> Arrays:
    return {path: array[index, ...] for path, array in arrays.items()}


def widen(rows: Rows, array: np.ndarray) -> np.ndarray | bool:
    """`rows` as the `where` argument of a numpy function that writes `array`."""
    return True if rows is None else rows.reshape(rows.shape + (1,) * (array.ndim - rows.ndim))


def read(arrays: Arrays) -> Leaves:
    """Copies of the arrays, as TensorDict entries."""
    return {path: to_entry(array.copy()) for path, array in arrays.items()}


def to_entry(array: np.ndarray) -> object:
    if array.dtype != object:
        return torch.from_numpy(array)
    if not array.ndim:
        return NonTensorData(array[()], batch_size=())
    return NonTensorStack(*[to_entry(array[i, ...]) for i in range(len(array))])


def write(array: np.ndarray, entry: Any, path: Path) -> None:
    """Copy a TensorDict entry into its array. Shapes may differ only by sizes of 1."""
    if array.dtype == object:
        for index in np.ndindex(array.shape):
            array[index] = (entry[index] if index else entry).data
        return
    check_shape(entry, array.shape, path)
    array[...] = entry.numpy(force=True).reshape(array.shape)


def check_shape(entry: object, shape: tuple[int, ...], path: Path) -> None:
    if not isinstance(entry, Tensor):
        raise SpecError(f"{show(path)} must be a tensor, and there is none")
    if entry.shape != shape and [n for n in entry.shape if n != 1] != [n for n in shape if n != 1]:
        raise SpecError(
            f"{show(path)} has shape {list(entry.shape)}, but the env's spec says {list(shape)}"
        )


def check_whole(entry: Tensor, dtype: torch.dtype, path: Path) -> None:
    """Refuse values that casting to a discrete dtype would change."""
    if entry.dtype != dtype and not dtype.is_floating_point and (entry.to(dtype) != entry).any():
        raise SpecError(f"{show(path)} has values that the env's dtype, {dtype}, cannot hold")


def writer(array: np.ndarray, path: Path) -> Callable[[Any], None]:
    """A function that copies a simulator's value into `array`, never broadcasting or wrapping."""
    shape, dtype, floating = array.shape, array.dtype, array.dtype.kind == "f"

    def write_array(value: object) -> None:
        if type(value) is np.ndarray and value.shape == shape and value.dtype == dtype:
            array[...] = value
            return
        value = np.asarray(value)
        if value.shape != shape and (value.shape, shape) != ((), (1,)):
            raise SpecError(
                f"the env returned {show(path)} with shape {list(value.shape)}, "
                f"but its spec says {list(shape)}"
            )
        if value.dtype.kind not in "biuf":
            raise SpecError(f"the env returned {value!r:.60} for {show(path)}, which is no number")
        with np.errstate(all="ignore"):  # a float that overflows is caught with the batch
            array[...] = value
        if not floating and (array != value).any():
            raise SpecError(f"the env returned values in {show(path)} that {dtype} cannot hold")

    def write_object(value: object) -> None:
        array[()] = value

    return write_object if dtype.kind == "O" else write_array
