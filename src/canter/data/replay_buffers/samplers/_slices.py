"""Samplers of consecutive steps from one episode."""

from typing import Any, Literal

import numpy as np
import torch

from canter._errors import UsageError
from canter._keys import MASK, SLICE_END, Key, Leaves, Path, align, as_path
from canter._storage.memory import Block
from canter._torchrl.keywords import ignores_tuning
from canter._trees import Options, State
from canter.data.replay_buffers._columns import Commit
from canter.data.replay_buffers._ring import Ring
from canter.data.replay_buffers._runs import Runs, kernels, terminated
from canter.data.replay_buffers.samplers._base import Draw, Noise, Sampler
from canter.data.replay_buffers.samplers._prioritized import PrioritizedSampler
from canter.data.replay_buffers.storages import positive


class _Slicer(Sampler):
    """Cuts and marks slices. Subclasses choose where they begin."""

    def __init__(
        self,
        num_slices: int | None,
        slice_len: int | None,
        end_key: Key | None,
        traj_key: Key | None,
        truncated_key: Key | None,
        init_key: Key | None,
        strict_length: bool,
        pad_output: bool,
        output_layout: str,
    ) -> None:
        if (num_slices is None) == (slice_len is None):
            raise TypeError("give either num_slices or slice_len")
        if output_layout not in ("flat", "batch_time"):
            raise UsageError(f'output_layout is "flat" or "batch_time", not {output_layout!r}')
        if output_layout == "batch_time" and not (strict_length or pad_output):
            raise UsageError('output_layout="batch_time" needs strict_length or pad_output')
        self.num_slices = None if num_slices is None else positive("num_slices", num_slices)
        self.slice_len = None if slice_len is None else positive("slice_len", slice_len)
        self._strict = strict_length
        self._pad = pad_output
        self._flat = output_layout == "flat"
        traj, end, truncated, self._init = (
            None if key is None else as_path(key)
            for key in (traj_key, end_key, truncated_key, init_key)
        )
        self._episode_keys = traj, end
        self._flags: tuple[Path, ...] = ()  # truncated, done, terminated
        if truncated and self._flat:
            self._flags = truncated, (*truncated[:-1], "done"), (*truncated[:-1], "terminated")
        self._marks = tuple(path for path in (*self._flags, self._init, SLICE_END) if path)

    def _lay_out(self, ring: Ring, runs: Runs | None, advice: str) -> None:
        super()._lay_out(ring, runs, advice)
        assert runs is not None
        self._runs, self._advice = runs, advice
        self._indexed = Block((1,), np.int64)  # the length that the index serves; 0 for none yet

    def _blocks(self) -> list[Block]:
        return [*super()._blocks(), self._indexed]

    def _shape(self, batch_size: int) -> tuple[int, int]:
        """The number of slices in a batch, and their length."""
        given = self.slice_len or self.num_slices
        assert given is not None
        other, rest = divmod(batch_size, given)
        if rest:
            name = "slice_len" if self.slice_len else "num_slices"
            raise UsageError(f"batch_size={batch_size} is not a multiple of {name}={given}")
        return (other, given) if self.slice_len else (given, other)

    def _index_for(self, length: int) -> None:
        if self._indexed.array.item() != length:
            self._ring.changing = True
            self._indexed.array[0] = length
            self._reindex()
            self._ring.changing = False

    def _longest(self) -> int:
        """The most consecutive steps stored. This scans, so it is only for errors."""
        ring = self._ring
        rows = np.arange(ring.oldest, ring.written)
        ages = self._runs.age.array[rows % ring.capacity]
        return int(np.minimum(ages, (rows - ring.oldest) // ring.num_envs).max()) + 1

    def _too_short(self, length: int) -> RuntimeError:
        return RuntimeError(
            f"cannot sample slices of {length} steps: the longest stored episode has "
            f"{self._longest()} in a row. Use shorter slices or strict_length=False; {self._advice}"
        )

    def _cut(self, starts: np.ndarray, length: int) -> tuple[Draw, np.ndarray]:
        """Slices from the rows `starts`, and for each of their rows the slice that it is in."""
        slots, real = self._runs.window(starts, self._ring.written, ahead=length - 1)
        places = kernels().places(real, length)
        if not (self._strict or self._pad):
            kept = places[1] < places[2]
            slots, places = slots[kept], places[:, kept]
        elif self._flat:
            slots, places = slots.ravel(), places.reshape(3, -1)
        return Draw(slots, steps=places[1], lengths=places[2]), places[0]

    def _mark(self, draw: Draw, entries: Leaves, device: torch.device) -> Leaves:
        assert draw.steps is not None
        assert draw.lengths is not None
        marks: Leaves = {}
        last = draw.steps + 1 == draw.lengths
        if self._init:
            marks[self._init] = _flag(draw.steps == 0, entries.get(self._init), device)
        marks[SLICE_END] = _flag(last.copy(), entries.get(SLICE_END), device)
        if self._flags:
            truncated, done, ended = self._flags
            if truncated not in entries and done in entries:  # so that the flags have one shape
                marks[truncated] = _flag(last, torch.zeros_like(entries[done]), device)
            else:
                marks[truncated] = _flag(last.copy(), entries.get(truncated), device)
            marks[done] = _flag(last, entries.get(done), device)
            if ended in entries:
                marks[ended] = entries[ended]
            else:
                marks[ended] = terminated(entries, last.shape, device)
        if self._pad:
            real = torch.from_numpy(draw.steps < draw.lengths).to(device)
            if (stored := entries.get(MASK)) is not None:
                real = stored.logical_and(align(real, stored)).to(stored)
            marks[MASK] = real
        return marks


def _flag(rows: np.ndarray, stored: torch.Tensor | None, device: torch.device) -> torch.Tensor:
    """The `stored` flags, if there are any, with those of `rows` set too."""
    if stored is None:
        return torch.from_numpy(rows[..., None]).to(device)
    rows = rows.reshape(rows.shape + (1,) * (stored.ndim - rows.ndim))
    if stored.is_cpu and stored.dtype is torch.bool:
        return torch.from_numpy(stored.numpy() | rows)
    return stored.logical_or(torch.from_numpy(rows).to(device)).to(stored)


class SliceSampler(_Slicer):
    """Slices of consecutive steps: an episode is drawn uniformly, and then a place in it.

    Give `num_slices` or `slice_len`; the batch size counts steps. Episodes that are too short are
    skipped, or with `strict_length=False` come whole, padded and masked if `pad_output` is set.
    A slice's first row has `init_key` set, and its last ("collector", "slice_end"), `truncated_key`
    and the "done" beside it. With `output_layout="batch_time"` the batch is [slices, time], and
    those two flags stay as stored.

    >>> import torch
    >>> from tensordict import TensorDict
    >>> from canter.data import LazyTensorStorage, SliceSampler, TensorDictReplayBuffer
    >>> sampler = SliceSampler(slice_len=3, traj_key="episode")
    >>> buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(10), sampler=sampler)
    >>> _ = buffer.extend(TensorDict(t=torch.arange(5), episode=[0, 0, 1, 1, 1], batch_size=[5]))
    >>> buffer.sample(6)["t"]
    tensor([2, 3, 4, 2, 3, 4])
    """

    _bytes_per_row = 8

    @ignores_tuning("Slice samplers")
    def __init__(
        self,
        *,
        num_slices: int | None = None,
        slice_len: int | None = None,
        end_key: Key | None = None,
        traj_key: Key | None = None,
        cache_values: bool = False,
        truncated_key: Key | None = ("next", "truncated"),
        init_key: Key | None = "is_init",
        strict_length: bool = True,
        pad_output: bool = False,
        output_layout: Literal["flat", "batch_time"] = "flat",
    ) -> None:
        keys = end_key, traj_key, truncated_key, init_key
        super().__init__(num_slices, slice_len, *keys, strict_length, pad_output, output_layout)

    def _lay_out(self, ring: Ring, runs: Runs | None, advice: str) -> None:
        super()._lay_out(ring, runs, advice)
        self._ends = Block((ring.capacity + 1,), np.int64)  # a queue; see `_kernels.list_ends`
        self._span = Block((2,), np.int64)  # its front and back
        self._indexed.array[0] = (self.slice_len or 0) if self._strict else 1

    def _blocks(self) -> list[Block]:
        return [*super()._blocks(), self._ends, self._span]

    def _queue(self) -> tuple[object, ...]:
        ring = self._ring
        return self._ends.array, self._span.array, self._runs.age.array, ring.num_envs, ring.oldest

    def _wrote(self, first: int, stop: int, priorities: np.ndarray | None) -> None:
        if need := self._indexed.array.item():
            kernels().list_ends(*self._queue(), first, stop, need)

    def _reindex(self) -> None:
        self._span.array[:] = 0
        self._wrote(self._ring.oldest, self._ring.written, None)

    def _draw(self, batch_size: int, noise: Noise) -> Draw:
        count, length = self._shape(batch_size)
        need = length if self._strict else 1
        self._index_for(need)
        written = self._ring.written
        starts = kernels().draw_starts(*self._queue(), written, need, length, noise(2 * count))
        if not len(starts):
            raise self._too_short(length)
        return self._cut(starts, length)[0]


class SliceSamplerWithoutReplacement(SliceSampler):
    """One slice from each episode in every epoch. Iteration over the buffer stops at its end.

    The last batch is short, or left out with `drop_last`. A write starts a new epoch. `options` are
    `SliceSampler`'s.

    >>> from tensordict import TensorDict
    >>> from canter.data import LazyTensorStorage, SliceSamplerWithoutReplacement
    >>> from canter.data import TensorDictReplayBuffer
    >>> sampler = SliceSamplerWithoutReplacement(slice_len=2, traj_key="episode", shuffle=False)
    >>> buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(9), sampler=sampler, batch_size=4)
    >>> _ = buffer.extend(TensorDict(episode=[0, 0, 0, 1, 1, 2, 2], batch_size=[7]))
    >>> [batch["episode"].tolist() for batch in buffer]
    [[0, 0, 1, 1], [2, 2]]
    """

    def __init__(self, *, drop_last: bool = False, shuffle: bool = True, **options: Any) -> None:
        super().__init__(**options)
        self.drop_last, self.shuffle = drop_last, shuffle
        self._reset()

    def _reset(self) -> None:
        self._left = np.empty(0, np.int64)  # the episodes that this epoch has still to give
        self._epoch = [0, 0]  # the rows written, and the length needed, when it began

    def _episodes(self, need: int) -> int:
        """How many have `need` rows stored."""
        ring = self._ring
        oldest = ring.oldest + (need - 1) * ring.num_envs
        newest = np.arange(max(ring.written - ring.num_envs, oldest), ring.written)
        are_open = self._runs.age.array[newest % ring.capacity] + 1 >= need
        return int(np.diff(self._span.array)[0] + are_open.sum())

    def _draw(self, batch_size: int, noise: Noise) -> Draw:
        count, length = self._shape(batch_size)
        need, written = length if self._strict else 1, self._ring.written
        self._index_for(need)
        if not (total := self._episodes(need)):
            raise self._too_short(length)
        if total < (fewest := count if self.drop_last else 1):
            raise RuntimeError(f"drop_last=True leaves no batch of {count} in {total} episodes")
        if len(self._left) < fewest or self._epoch != [written, need]:
            self._left = noise(total).argsort() if self.shuffle else np.arange(total)
            self._epoch = [written, need]
        chosen, self._left = self._left[:count] % total, self._left[count:]
        places = np.stack([(chosen + 0.5) / total, noise(len(chosen))], 1).ravel()
        starts = kernels().draw_starts(*self._queue(), written, need, length, places)
        draw = self._cut(starts, length)[0]
        draw.ends_epoch = len(self._left) < fewest
        return draw

    def _settings(self) -> Options:
        return {**super()._settings(), "shuffle": self.shuffle}

    def _state(self) -> State:
        return {"left": torch.from_numpy(self._left), "epoch": self._epoch}

    def _loaders(self, saved: State, ring: Ring) -> list[Commit]:
        left, epoch = saved["left"].numpy().copy(), list(saved["epoch"])

        def commit() -> None:
            self._left, self._epoch = left, epoch

        return [commit]


class PrioritizedSliceSampler(_Slicer, PrioritizedSampler):
    """Slices drawn by the priority of their first row, whose weight all their rows get.

    The arguments are those of `PrioritizedSampler` and `SliceSampler`.

    >>> from tensordict import TensorDict
    >>> from canter.data import LazyTensorStorage, PrioritizedSliceSampler, TensorDictReplayBuffer
    >>> sampler = PrioritizedSliceSampler(10, alpha=1.0, beta=1.0, eps=0.0, slice_len=2)
    >>> buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(10), sampler=sampler)
    >>> steps = TensorDict(episode=[0] * 4, td_error=[0.0, 1.0, 0.0, 9.0], batch_size=[4])
    >>> _ = buffer.extend(steps)
    >>> buffer.sample(4)["index"]
    tensor([1, 2, 1, 2])
    """

    _bytes_per_row = PrioritizedSampler._bytes_per_row + 8

    @ignores_tuning("Slice samplers")
    def __init__(
        self,
        max_capacity: int,
        alpha: float,
        beta: float,
        eps: float = 1e-8,
        dtype: torch.dtype = torch.float32,
        reduction: str = "max",
        *,
        num_slices: int | None = None,
        slice_len: int | None = None,
        end_key: Key | None = None,
        traj_key: Key | None = None,
        cache_values: bool = False,
        truncated_key: Key | None = ("next", "truncated"),
        init_key: Key | None = "is_init",
        strict_length: bool = True,
        pad_output: bool = False,
        output_layout: Literal["flat", "batch_time"] = "flat",
        final_beta: float = 1.0,
        anneal_samples: int | None = None,
    ) -> None:
        keys = end_key, traj_key, truncated_key, init_key
        super().__init__(num_slices, slice_len, *keys, strict_length, pad_output, output_layout)
        shared = max_capacity, alpha, beta, eps, dtype, reduction
        PrioritizedSampler.__init__(
            self, *shared, final_beta=final_beta, anneal_samples=anneal_samples
        )

    def _lay_out(self, ring: Ring, runs: Runs | None, advice: str) -> None:
        super()._lay_out(ring, runs, advice)
        # The tree has only the masses of rows at which a slice can begin, so all are kept here.
        self._masses = Block((ring.capacity,), np.float64)
        self._indexed.array[0] = self.slice_len or 0

    def _blocks(self) -> list[Block]:
        return [*super()._blocks(), self._masses]

    def _set_masses(self, slots: np.ndarray, masses: np.ndarray, stop: int) -> None:
        self._masses.array[slots] = masses
        self._refresh(self._ring.rows(slots), stop)

    def _refresh(self, rows: np.ndarray, stop: int) -> None:
        if length := self._indexed.array.item():
            ring, age = self._ring, self._runs.age.array
            can = kernels().can_start(
                age, ring.num_envs, ring.oldest, stop, rows, length, self._strict
            )
            slots = rows % ring.capacity
            self._tree.set(slots, self._masses.array[slots] * can)

    def _wrote(self, first: int, stop: int, priorities: np.ndarray | None) -> None:
        super()._wrote(first, stop, priorities)
        ring = self._ring
        reach = (self._indexed.array.item() - 1) * ring.num_envs
        self._refresh(np.arange(max(ring.oldest, first - reach), first), stop)  # slices now whole
        if not self._strict:  # what is left of an overwritten episode now begins here
            self._refresh(np.arange(ring.oldest, ring.oldest + ring.num_envs), stop)

    def _draw(self, batch_size: int, noise: Noise) -> Draw:
        count, length = self._shape(batch_size)
        self._index_for(length)
        if self._tree.total == 0 and self._strict and self._longest() < length:
            raise self._too_short(length)
        slots, weights = self._draw_leaves(count, noise)
        draw, owners = self._cut(self._ring.rows(slots), length)
        return self._weigh(draw, weights[owners])
