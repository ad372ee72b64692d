"""Runs of consecutive steps, found as rows are written.

Slices, n-step returns and frame stacks are all windows cut from runs.
"""

import functools
import importlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from canter._errors import UsageError
from canter._keys import MASK, TRAJ_IDS, Leaves, Path, show
from canter._storage.memory import Block
from canter._storage.raw import row_bytes, to_numpy
from canter._trees import State
from canter.data._order import ENDS, is_recorded, witnesses
from canter.data.replay_buffers._columns import Commit, array_loader
from canter.data.replay_buffers._layout import Field, Rows

DONE, TERMINATED, TRUNCATED = ENDS
_MAX_AGE = 2**31 - 1


@functools.cache
def kernels() -> Any:
    return importlib.import_module("canter.data.replay_buffers._kernels")


class Runs:
    """Each row's age within its run, for the newest `size` rows of `num_envs` envs."""

    BYTES_PER_ROW = 4

    def __init__(self, size: int, num_envs: int, width: int) -> None:
        self.num_envs = num_envs
        self.age = Block((size,), np.int32)
        self._last = Block((num_envs, width), np.uint8)
        self._open = Block((num_envs,), np.bool_)

    def blocks(self) -> list[Block]:
        return [self.age, self._last, self._open]

    def extend(self, first: int, before: np.ndarray, after: np.ndarray, ended: np.ndarray) -> int:
        """Link rows to those before them, and count the runs broken off before their end."""
        state = self.age.array, self._last.array, self._open.array
        return kernels().link(*state, first, before, after, ended)

    def cut(self) -> None:
        """Make the next row of every env begin a run."""
        self._open.array[:] = False

    def window(
        self, rows: np.ndarray, written: int, *, back: int = 0, ahead: int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Slots [rows, back + 1 + ahead] around each row, and how many of each are real."""
        return kernels().window(self.age.array, self.num_envs, written, rows, back, ahead)

    def following(
        self, slots: np.ndarray, written: int, length: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """`window` for `length` steps from each of `slots`, without numba."""
        age, steps = self.age.array, np.arange(length)
        size, offsets = len(age), steps * self.num_envs
        window, real = slots[:, None] + offsets, np.full(len(slots), length)
        newer = (written - 1 - slots) % size  # how many rows were written after each
        # A step is in the run if it is written, and has that many steps of its run before it.
        # So the last step shows that a window is whole, as most are.
        last = slots + offsets[-1]
        whole = (last < size) & (newer >= offsets[-1]) & (age.take(last, mode="clip") >= length - 1)
        if len(others := (~whole).nonzero()[0]):
            starts, offsets = slots[others], offsets[:, None]  # time first, for long inner loops
            inside = age.take(starts + offsets, mode="wrap") >= steps[:, None]
            real[others] = counts = (inside & (newer[others] >= offsets)).sum(0)
            window[others] = ((starts + np.minimum(offsets, (counts - 1) * self.num_envs)) % size).T
        return window, real

    def remaining(self, slots: np.ndarray, written: int) -> np.ndarray:
        """How many steps of its run are stored after each of `slots`, by bisection."""
        age = self.age.array
        low, high = np.zeros_like(slots), (written - 1 - slots) % len(age) // self.num_envs
        while (low < high).any():
            steps = (low + high + 1) // 2
            inside = age.take(slots + steps * self.num_envs, mode="wrap") >= steps
            low, high = np.where(inside, steps, low), np.where(inside, high, steps - 1)
        return low

    def _arrays(self, written: int) -> dict[str, np.ndarray]:
        return {"age": self.age.array[:written], "last": self._last.array, "open": self._open.array}

    def state(self, written: int) -> State:
        return {key: torch.from_numpy(array) for key, array in self._arrays(written).items()}

    def resume_after(self, after: np.ndarray) -> None:
        """Set what the next row of each env must have, [num_envs, bytes], to continue its run."""
        self._last.array[:] = after

    def loaders(self, saved: State, written: int, with_last: bool = True) -> list[Commit]:
        """Without `with_last`, call `resume_after` once the rows are loaded."""
        arrays = {k: x for k, x in self._arrays(written).items() if with_last or k != "last"}
        commits = [array_loader(array, saved[key]) for key, array in arrays.items()]
        if written and saved["age"].min() < 0:  # the kernels index by it, without bounds checks
            raise ValueError("the saved episode index is impossible")
        return commits


class NumpyRuns(Runs):
    """The same runs without numba, which takes seconds to load and compile.

    A write costs a few more calls. It is for n-step returns, which need no kernel but `link`.
    """

    def extend(self, first: int, before: np.ndarray, after: np.ndarray, ended: np.ndarray) -> int:
        age, last, is_open, num_envs = (
            self.age.array,
            self._last.array,
            self._open.array,
            self.num_envs,
        )
        continues, breaks = np.concatenate((is_open, ~ended[:-num_envs])), 0
        previous = np.concatenate((last, after[:-num_envs]))
        if before.tobytes() != previous.tobytes():
            broken = continues & (before != previous).any(1)
            continues, breaks = continues ^ broken, int(np.count_nonzero(broken))
        last[:], is_open[:] = after[-num_envs:], ~ended[-num_envs:]

        start, newest = first % len(age), (first - num_envs) % len(age)
        steps = np.arange(len(before) // num_envs)[:, None]
        began = ~age[newest : newest + num_envs]  # -1 - age: the step at which each run began
        if np.count_nonzero(continues) < len(continues):
            began = np.maximum.accumulate(np.where(continues.reshape(-1, num_envs), began, steps))
        ages = np.minimum(steps - began, _MAX_AGE).ravel()  # [time * num_envs]
        room = len(age) - start
        age[start : start + len(ages)] = ages[:room]
        if len(ages) > room:
            age[: len(ages) - room] = ages[room:]
        return breaks


def terminated(entries: Leaves, batch: tuple[int, ...], device: Any) -> torch.Tensor:
    """The "terminated" flags. Where the data has none, an end is one unless it was truncated."""
    if TERMINATED in entries:
        return entries[TERMINATED].bool()
    if DONE not in entries:
        return torch.zeros((*batch, 1), dtype=torch.bool, device=device)
    done = entries[DONE].bool()
    return done & ~entries[TRUNCATED].bool() if TRUNCATED in entries else done.clone()


def observation_paths(fields: Mapping[Path, Field]) -> list[Path]:
    """The entries that a step takes over from the "next" of the step before it."""
    return [
        path
        for path, field in fields.items()
        if field.nbytes
        and field.dtype is not torch.bool
        and fields.get(("next", *path)) == field
        and path[-1] not in ("reward", "done", "terminated", "truncated")
    ]


def joined_bytes(rows: Mapping[Path, Rows], paths: list[Path], count: int) -> np.ndarray:
    """The entries at `paths` side by side, as [count, bytes]."""
    parts = [row_bytes(rows[path]) for path in paths] or [np.empty((count, 0), np.uint8)]
    return parts[0] if len(parts) == 1 else np.concatenate(parts, 1)


class EpisodeRule:
    """Which entries say that a row continues the one before it.

    An episode ends at any end flag, where the trajectory id changes, and where a row's observations
    are not the "next" of the row before. Those are not compared if the user names a key, or if
    made-up rows have ids.
    """

    def __init__(
        self,
        fields: Mapping[Path, Field],
        traj_key: Path | None = None,
        end_key: Path | None = None,
    ) -> None:
        tensors = {path for path, field in fields.items() if field.dtype is not None}
        for argument, path in (("traj_key", traj_key), ("end_key", end_key)):
            if path is not None and path not in tensors:
                raise UsageError(f"{argument} is {show(path)}, but the data has no such tensor")
        ids = [path for path in (traj_key, TRAJ_IDS, ("episode",)) if path in tensors][:1]
        self.ends = [p for p in (end_key, DONE, TERMINATED, TRUNCATED) if p and p in tensors]
        if not ids and not self.ends:
            raise UsageError(
                f"cannot tell episodes apart: the data has neither {show(DONE)} nor "
                f"{show(TRAJ_IDS)}; add one, or give the sampler a traj_key or an end_key"
            )
        same = [path for path in (*ids, MASK) if path and path in tensors]
        compares = not (end_key or traj_key) and (is_recorded(fields) or not ids)
        carried = witnesses(observation_paths(fields)) if compares else []
        self.ids, self.carried = [path for path in ids if path], carried
        self.before = same + carried
        self.after = same + [("next", *path) for path in carried]
        self.width = sum(fields[path].nbytes for path in self.before)

    def ended(self, rows: Mapping[Path, Rows], count: int) -> np.ndarray:
        ended = np.zeros(count, np.bool_)
        for path in self.ends:
            flags = to_numpy(rows[path])
            each = flags.ravel() if flags.size == count else flags.reshape(count, -1).any(1)
            np.logical_or(ended, each, out=ended)
        return ended

    def evidence(self, rows: Mapping[Path, Rows], count: int) -> list[np.ndarray]:
        """The arguments of `Runs.extend` for `count` rows."""
        before = joined_bytes(rows, self.before, count)
        after = before if self.after == self.before else joined_bytes(rows, self.after, count)
        return [before, after, self.ended(rows, count)]

    def advice(self) -> str:
        """What to do when runs are much shorter than the episodes."""
        advice = "if several envs' steps are written interleaved, use a storage with ndim=2"
        if self.after != self.before:
            advice += (
                '; a row continues an episode only if its observation equals the "next" one of '
                "the row before (traj_key= or end_key= turns that off)"
            )
        return advice
