"""Which slots hold rows.

Rows are numbered from 0 as they are written, and row r lives in slot r % capacity. With several
envs the rows of one time step are adjacent, so an env's next step is `num_envs` rows later.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from canter._storage.memory import Block
from canter._trees import State

_WRITTEN, _OLDEST, _EMPTIED, _UNCOUNTED, _CHANGING = range(5)


def extremes(values: np.ndarray) -> tuple[Any, Any]:
    """The least and the greatest, or NaN. Several times faster than `min` and `max` on a batch."""
    return values.item(values.argmin()), values.item(values.argmax())


class Ring:
    """The rows from `oldest` up to `written` are whole; no others may be read.

    A write first gives up the rows that it will overwrite, and counts its own last. If it is cut
    short, the slots in between are a gap that the next writes fill.
    """

    def __init__(self, capacity: int, num_envs: int) -> None:
        self.capacity = capacity
        self.num_envs = num_envs
        self.block = Block((5,), np.int64)

    @property
    def written(self) -> int:
        return self.block.array.item(_WRITTEN)

    @property
    def oldest(self) -> int:
        return self.block.array.item(_OLDEST)

    @property
    def used(self) -> int:
        """How many slots have ever been filled."""
        return min(self.written, self.capacity)

    @property
    def first_stamp(self) -> int:
        """Row r has the stamp `first_stamp + r`, which is never used again, even after `empty`."""
        return self.block.array.item(_EMPTIED)

    @property
    def write_count(self) -> int:
        return self.written + self.first_stamp - self.block.array.item(_UNCOUNTED)

    @property
    def changing(self) -> bool:
        """True while indexes are being changed. Found true under the lock, they need repair."""
        return bool(self.block.array.item(_CHANGING))

    @changing.setter
    def changing(self, value: bool) -> None:
        self.block.array[_CHANGING] = value

    def __len__(self) -> int:
        counters = self.block.array
        return counters.item(_WRITTEN) - counters.item(_OLDEST)

    def begin_write(self, count: int) -> int:
        """Make room for `count` rows, at most the capacity. Returns the number of the first."""
        counters = self.block.array
        first, oldest, *_ = counters.tolist()
        counters[_CHANGING] = 1
        counters[_OLDEST] = max(oldest, first + count - self.capacity)
        return first

    def end_write(self, stop: int) -> None:
        self.block.array[_WRITTEN] = stop
        self.block.array[_CHANGING] = 0

    def empty(self, keep_count: bool) -> None:
        stamp = self.first_stamp + self.written
        self.block.array[:] = 0, 0, stamp, stamp - (self.write_count if keep_count else 0), 1

    def slots(self, positions: np.ndarray) -> np.ndarray:
        """Numbers below `len(self)` as distinct slots that hold rows."""
        written, oldest, *_ = self.block.array.tolist()
        if not oldest or written - oldest == self.capacity:
            return positions
        return (positions + oldest) % self.capacity

    def rows(self, slots: np.ndarray) -> np.ndarray:
        oldest = self.oldest
        return (slots - oldest) % self.capacity + oldest

    def span(self, first: int, stop: int) -> np.ndarray:
        """The slots of the rows from `first` to `stop`."""
        start = first % self.capacity
        slots = np.arange(start, start + stop - first)
        return slots if start + len(slots) <= self.capacity else slots % self.capacity

    def stamps(self, slots: np.ndarray) -> np.ndarray:
        _, oldest, first_stamp, *_ = self.block.array.tolist()
        return (slots - oldest) % self.capacity + (oldest + first_stamp)

    def holds(self, slots: np.ndarray) -> np.ndarray:
        return (slots >= 0) & (slots < self.capacity) & (self.rows(slots) < self.written)

    def check_held(self, slots: np.ndarray) -> None:
        (low, high), used = extremes(slots) if slots.size else (0, -1), self.used
        if len(self) < used or low < 0 or high >= used:
            empty = slots[~self.holds(slots)]
            if len(empty):
                raise IndexError(f"index {empty[0]} holds no row; the buffer has {len(self)}")

    def state(self) -> dict[str, int]:
        return {
            "written": self.written,
            "oldest": self.oldest,
            "first_stamp": self.first_stamp,
            "write_count": self.write_count,
        }

    def restored(self, saved: State) -> "Ring":
        """A ring of this size with the saved counters."""
        written, oldest, stamp, count = (saved[key] for key in self.state())
        aligned = written % self.num_envs == oldest % self.num_envs == 0
        if not (aligned and 0 <= oldest <= written <= oldest + self.capacity):
            raise ValueError(f"the saved cursor is impossible: {saved}")
        ring = Ring(self.capacity, self.num_envs)
        ring.block.array[:] = written, oldest, stamp, written + stamp - count, 1
        return ring


def write_around(
    columns: Iterable[Any], rows: list[Any], size: int, first: int, count: int
) -> None:
    """Write `count` rows from row `first` to columns of `size` slots, which is no fewer."""
    start = first % size
    room = size - start
    for column, values in zip(columns, rows, strict=True):
        if count <= room:
            column.write(start, values)
        else:
            column.write(start, values[:room])
            column.write(0, values[room:])
