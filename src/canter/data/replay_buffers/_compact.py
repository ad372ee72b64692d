"""Keeping each observation or frame once.

An entry and its "next" are stacks of N frames (N is 1 for a plain observation), and each step
adds one frame. So a row keeps only that frame. A row whose stack is not the "next" stack of the
row before, as at an episode's start, also keeps its stack, as a head. Rows are compared byte for
byte as they are written, so what comes out is what went in, whatever the flags say.
"""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from canter._errors import UsageError
from canter._keys import Leaves, Path, show
from canter._storage import objects
from canter._storage.raw import from_bytes, row_bytes, to_numpy
from canter._trees import State
from canter.data.replay_buffers._columns import Column, Commit
from canter.data.replay_buffers._layout import Field, Rows
from canter.data.replay_buffers._ring import Ring, write_around
from canter.data.replay_buffers._runs import Runs, observation_paths


class Stack:
    """How an entry divides into `count` frames along its dimension `dim`."""

    def __init__(self, path: Path, field: Field, count: int, dim: int) -> None:
        shape = field.shape or (1,)
        if not -len(shape) <= dim < len(shape) or shape[dim] % count:
            raise UsageError(
                f"{show(path)} has shape {list(field.shape)}, which is not {count} frames along "
                f"dimension {dim}"
            )
        self.path, self.field, self.count, self.dim = path, field, count, dim % len(shape)
        self._outer, self._inner = shape[: self.dim], shape[self.dim + 1 :]
        self._depth = shape[self.dim] // count
        self.frame = Field((*self._outer, self._depth, *self._inner), field.dtype)

    def split(self, values: Rows) -> np.ndarray:
        """[rows, *entry] as [rows, count, *frame]."""
        shape = (len(values), *self._outer, self.count, self._depth, *self._inner)
        return np.moveaxis(to_numpy(values).reshape(shape), self.dim + 1, 1)

    def join(self, frames: torch.Tensor, batch: tuple[int, ...]) -> torch.Tensor:
        return frames.movedim(1, self.dim + 1).reshape(batch + self.field.shape)


def find_stacks(
    fields: Mapping[Path, Field], frame_stacks: Mapping[Path, tuple[int, int]]
) -> list[Stack]:
    paths = list(dict.fromkeys([*observation_paths(fields), *frame_stacks]))
    if not paths:
        raise UsageError('compact=True, but no observation is both at the root and under "next"')
    for path in frame_stacks:
        field = fields.get(path)
        if field is None or not field.nbytes or fields.get(("next", *path)) != field:
            raise UsageError(
                f"frame_stacks names {show(path)}, but the data has no such tensor, with one "
                'shape, both at the root and under "next"'
            )
    return [Stack(path, fields[path], *frame_stacks.get(path, (1, 0))) for path in paths]


class Frames:
    """The frames of one entry and its "next"."""

    def __init__(self, stack: Stack, ring: Ring, column: Callable[[Field, int], Column]) -> None:
        self.stack = stack
        self._ring = ring
        self._size = (
            ring.capacity + stack.count * ring.num_envs
        )  # the oldest rows look further back
        self.column = column(stack.frame, self._size)
        self._runs = Runs(self._size, ring.num_envs, stack.field.nbytes)
        self._heads: OrderedDict[int, bytes] = OrderedDict()  # by row, less leading repeats

    def prepare(self, rows: Mapping[Path, Rows]) -> list[Any]:
        stack = self.stack
        before = row_bytes(stack.split(rows[stack.path]))
        frames = stack.split(rows[("next", *stack.path)])
        after, step = row_bytes(frames), stack.frame.nbytes
        if stack.count > 1 and not np.array_equal(before[:, step:], after[:, :-step]):
            raise UsageError(
                f"{show(stack.path)} is not a stack of {stack.count} frames, oldest first, along "
                f'dimension {stack.dim}: its "next" is not the same stack moved on by one frame'
            )
        return [before, after, self.column.prepare(frames[:, -1])]

    def write(self, first: int, before: np.ndarray, after: np.ndarray, newest: object) -> None:
        count, step = len(before), self.stack.frame.nbytes
        self._runs.extend(first, before, after, np.zeros(count, np.bool_))
        write_around([self.column], [newest], self._size, first, count)
        ages = self._runs.age.array[np.arange(first, first + count) % self._size]
        for position in np.flatnonzero(ages == 0).tolist():
            head = before[position].tobytes()
            while len(head) > step and head[:step] == head[step : 2 * step]:
                head = head[step:]
            self._heads[first + position] = head
        while self._heads and next(iter(self._heads)) < first + count - self._size:
            self._heads.popitem(last=False)

    def read(self, slots: np.ndarray, next_slots: np.ndarray) -> Leaves:
        path = self.stack.path
        return {path: self._stacks(slots, 0), ("next", *path): self._stacks(next_slots, 1)}

    def _stacks(self, slots: np.ndarray, shift: int) -> torch.Tensor:
        """The stacks at the root (`shift` 0) or under "next" (1)."""
        stack, ring = self.stack, self._ring
        rows = ring.rows(slots.ravel())
        window, real = self._runs.window(rows, ring.written, back=stack.count)
        frames = self.column.read(np.ascontiguousarray(window[:, shift : shift + stack.count]))
        missing = stack.count + 1 - shift - real  # leading frames that only the head has
        if len(short := np.flatnonzero(missing > 0)):
            step, parts = stack.frame.nbytes, []
            starts = rows[short] - (real[short] - 1) * ring.num_envs
            for start, count in zip(starts.tolist(), missing[short].tolist(), strict=True):
                head = self._heads[start]
                parts += [head[:step]] * (count - len(head) // step) + [head[-count * step :]]
            patch = from_bytes(parts, frames.dtype, (-1, *stack.frame.shape))
            where = map(torch.from_numpy, np.nonzero(np.arange(stack.count) < missing[:, None]))
            frames[tuple(where)] = patch.to(frames.device)
        return stack.join(frames, slots.shape)

    def repair(self) -> None:
        """Forget whatever lies past the newest row."""
        self._runs.cut()
        while self._heads and next(reversed(self._heads)) >= self._ring.written:
            self._heads.popitem()

    def state(self) -> State:
        written = self._ring.written
        return {
            "frames": self.column.state(min(written, self._size)),
            "runs": self._runs.state(written),
            "heads": objects.encode(self._heads.items()),
        }

    def loaders(self, saved: State, written: int) -> list[Commit]:
        heads = OrderedDict(objects.decode(saved["heads"]))
        return [
            self.column.loader(saved["frames"], min(written, self._size)),
            *self._runs.loaders(saved["runs"], written),
            lambda: setattr(self, "_heads", heads),
        ]
