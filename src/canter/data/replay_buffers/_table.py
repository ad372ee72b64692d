"""The core of every buffer: a ring of rows in columns, with its indexes, behind one lock."""

import copy
import math
import threading
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch

from canter._errors import UsageError
from canter._keys import Leaves, Path
from canter._storage.memory import ProcessLock
from canter._trees import State
from canter.data.replay_buffers._columns import (
    ArrayColumn,
    CodecColumn,
    Column,
    ObjectColumn,
    RowColumn,
    ZstdColumn,
)
from canter.data.replay_buffers._compact import Frames, find_stacks
from canter.data.replay_buffers._hindsight import Hindsight
from canter.data.replay_buffers._indexing import select
from canter.data.replay_buffers._issued import Issued
from canter.data.replay_buffers._layout import (
    OBJECT,
    Field,
    Layout,
    Rows,
    flatten,
    leading_shape,
    object_array,
)
from canter.data.replay_buffers._multi_step import (
    AgentEnds,
    MultiStep,
    check_followed,
    reward_paths,
)
from canter.data.replay_buffers._objects import snapshot, stack
from canter.data.replay_buffers._ring import Ring, extremes, write_around
from canter.data.replay_buffers._runs import EpisodeRule, NumpyRuns, Runs
from canter.data.replay_buffers._successors import Joints, Successors
from canter.data.replay_buffers.samplers._base import Draw, Noise, Sampler
from canter.data.replay_buffers.samplers._prioritized import PrioritizedSampler
from canter.data.replay_buffers.storages import UNBOUNDED, Storage

CPU = torch.device("cpu")


class Table:
    """Rows and their sampler. Nothing is allocated until the first data shows the layout.

    `frame_stacks` is None unless storage is compact. With `any_object`, rows are not looked into.
    Writes lose their keys in `never_stored`, and those in `optional` that the layout lacks.
    """

    def __init__(
        self,
        storage: Storage,
        sampler: Sampler,
        multi_step: MultiStep | None,
        frame_stacks: Mapping[Path, tuple[int, int]] | None,
        *,
        hindsight: Hindsight | None,
        any_object: bool,
        never_stored: Collection[Path],
    ) -> None:
        self.storage = copy.copy(storage)  # the original points here, and a cycle would pin RAM
        self.sampler = sampler
        self.multi_step, self.hindsight = multi_step, hindsight
        self._looks_ahead = multi_step is not None or hindsight is not None
        if hindsight and (multi_step or sampler._episode_keys):
            raise UsageError("hindsight relabels single steps, so it takes no multi_step or slices")
        self.frame_stacks = frame_stacks
        self.episode_keys = sampler._episode_keys or ((None, None) if self._looks_ahead else None)
        indexed = self.episode_keys is not None or frame_stacks is not None
        if storage.max_size == UNBOUNDED and (indexed or isinstance(sampler, PrioritizedSampler)):
            raise UsageError(
                "priorities, slices, multi_step, hindsight and compact need a max_size"
            )
        sampler._check_capacity(storage.max_size)
        self.any_object = any_object and not indexed
        self._never_stored = never_stored
        self.optional = {*never_stored, *sampler._marks}
        self.lock: Any = threading.RLock()
        self.layout: Layout | None = None
        self._settled = False  # once true the layout is final, and writers read it without the lock
        self._breaks = 0
        self.issued = Issued()

    def __len__(self) -> int:
        with self.lock:
            return 0 if self.layout is None else len(self.ring)

    def __getstate__(self) -> State:
        return {**vars(self), "lock": self.lock if self.is_shared else None}

    def __setstate__(self, state: State) -> None:
        vars(self).update(state, lock=state["lock"] or threading.RLock())

    @property
    def is_shared(self) -> bool:
        return isinstance(self.lock, ProcessLock)

    def stored_bytes(self) -> int:
        total = 0
        with self.lock:
            for column in self.all_columns():
                if isinstance(column, ArrayColumn):
                    total += column.tensor[: self.ring.used].nbytes
                elif isinstance(column, ZstdColumn | CodecColumn):
                    total += sum(getattr(v, "nbytes", None) or len(v) for v in column.items)
        return total

    def all_columns(self) -> list[Column]:
        if self.layout is None:
            return []
        return [*self.columns.values(), *(frames.column for frames in self.frames)]

    def lay_out(self, layout: Layout, num_envs: int, device: torch.device) -> None:
        storage, fields = self.storage, dict(layout.fields)
        self.device = storage.device or device
        self._on_cpu = self.device == CPU
        self.ring = ring = Ring(-(-storage.max_size // num_envs) * num_envs, num_envs)
        if layout.row_shape and (self.episode_keys or self.frame_stacks is not None):
            raise UsageError(
                f"each row would have batch shape {list(layout.row_shape)}, but slices, multi_step "
                "and compact need a row to be one step; use a storage with ndim=2, or reshape(-1)"
            )
        if self.multi_step and not layout.is_tensordict:
            raise UsageError("multi_step adds entries to samples, so rows must be TensorDicts")
        self._rewards = reward_paths(fields) if self.multi_step else []
        self._agent_ends = AgentEnds(fields if self.multi_step else ()) or None
        self._rule = EpisodeRule(fields, *self.episode_keys) if self.episode_keys else None
        stacks = [] if self.frame_stacks is None else find_stacks(fields, self.frame_stacks)
        for each in stacks:
            del fields[each.path], fields[("next", *each.path)]
        overhead = self.sampler._bytes_per_row + Runs.BYTES_PER_ROW * (
            bool(self._rule) + len(stacks)
        )
        is_flat_stream = self._looks_ahead and storage.ndim == 1
        overhead += Successors.BYTES_PER_ROW * is_flat_stream
        kept = [*fields.values(), *(each.frame for each in stacks)]
        storage._check_room(ring.capacity, kept, overhead, self.device)

        def column(field: Field, size: int) -> Column:
            if field.dtype is None:
                return RowColumn(field, storage.device) if layout.is_object else ObjectColumn(field)
            return storage._column(field, size, self.device)

        self.columns = {path: column(field, ring.capacity) for path, field in fields.items()}
        self.frames = [Frames(each, ring, column) for each in stacks]
        kind = Runs if self.sampler._episode_keys or stacks else NumpyRuns  # they need numba anyway
        self.runs = kind(ring.capacity, num_envs, self._rule.width) if self._rule else None
        self.successors = None
        if is_flat_stream and self._rule:
            self.successors = Successors(ring, layout.fields, self._rule)
        in_arrays = {p: c.block for p, c in self.columns.items() if type(c) is ArrayColumn}
        is_plain = len(in_arrays) == len(layout.fields) and not self.runs
        self._blocks = in_arrays if is_plain else {}  # set if a row is only elements of arrays
        self.sampler._lay_out(ring, self.runs, self._rule.advice() if self._rule else "")
        self.layout = layout

    def _lay_out_like(self, data: object, entries: Leaves, batch: tuple[int, ...]) -> None:
        if self.any_object:
            layout = Layout(OBJECT, {(): Field((), None)})
        else:
            entries = {p: value for p, value in entries.items() if p not in self._never_stored}
            layout = Layout.of(data, entries, len(batch))
        num_envs = batch[0] if self.storage.ndim == 2 else 1
        if not num_envs:
            raise UsageError("the batch has no envs")
        devices = (value.device for value in entries.values() if isinstance(value, torch.Tensor))
        self.lay_out(layout, num_envs, next(devices, CPU))

    def _take_apart(self, data: Any, single: bool) -> tuple[Leaves, tuple[int, ...]]:
        if self.any_object:
            items = object_array([data] if single else data)
            return {(): items}, items.shape
        entries = flatten(data)
        return entries, leading_shape(data, entries, self.storage.ndim - single)

    def _checked(self, entries: Leaves, batch: tuple[int, ...]) -> dict[Path, Rows]:
        """Entries [*batch, ...] as rows in the order in which they are stored."""
        assert self.layout is not None
        if self.any_object:
            return entries
        if self.storage.ndim == 2 and batch[0] != self.ring.num_envs:
            raise UsageError(
                f"the storage holds {self.ring.num_envs} envs, but the batch is {list(batch)}"
            )
        rows = self.layout.check(entries, batch, self.optional)
        if not batch:
            return {path: value[None] for path, value in rows.items()}
        if len(batch) == 2:
            if batch[0] == 1:
                return {path: value[0] for path, value in rows.items()}
            count = math.prod(batch)
            return {p: v.swapaxes(0, 1).reshape(count, *v.shape[2:]) for p, v in rows.items()}
        return rows

    def write(self, data: object, single: bool, priorities: np.ndarray | None) -> tuple[int, int]:
        """Append one step or a batch, whole or not at all. Returns its first row and its size."""
        entries, batch = self._take_apart(data, single)
        if not self._settled:
            with self.lock:
                if self.layout is None:
                    try:
                        self._lay_out_like(data, entries, batch)
                        return self._write(entries, batch, priorities)
                    except BaseException:
                        self.layout = None  # a refused first write does not fix the layout
                        raise
                self._settled = True
        return self._write(entries, batch, priorities)

    def _write(
        self, entries: Leaves, batch: tuple[int, ...], priorities: np.ndarray | None
    ) -> tuple[int, int]:
        if self._blocks and not batch:
            return self._write_row(entries, priorities), 1
        rows, count, ring = self._checked(entries, batch), math.prod(batch), self.ring
        if not count:
            return 0, 0
        if self.hindsight:
            self.hindsight._check(rows)
        prepared = [column.prepare(rows[path]) for path, column in self.columns.items()]
        frames = [each.prepare(rows) for each in self.frames]
        evidence = self._rule.evidence(rows, count) if self._rule else []
        joints = self.successors.joints(rows, count) if self.successors else None
        with self.lock:
            self.repair()
            first = ring.written
            if count <= ring.capacity:
                self._append(count, prepared, frames, evidence, joints, priorities)
            else:
                for start in range(0, count, ring.capacity):
                    part = slice(start, start + ring.capacity)
                    self._append(
                        min(ring.capacity, count - start),
                        [values[part] for values in prepared],
                        [[values[part] for values in each] for each in frames],
                        [values[part] for values in evidence],
                        joints and Joints(*(values[part] for values in joints)),
                        None if priorities is None else priorities[part],
                    )
        return first, count

    def _write_row(self, entries: Leaves, priorities: np.ndarray | None) -> int:
        """`_write` for one row of plain arrays, as a loop over one env adds at every step."""
        assert self.layout is not None
        ring, values = self.ring, self.layout.check(entries, (), self.optional, on_cpu=True)
        with self.lock:
            self.repair()
            row = ring.begin_write(1)
            slot = row % ring.capacity
            for path, block in self._blocks.items():
                block.array[slot] = values[path]
            self.sampler._wrote(row, row + 1, priorities)
            ring.end_write(row + 1)
        return row

    def _append(
        self,
        count: int,
        prepared: list[object],
        frames: list[list[Any]],
        evidence: list[np.ndarray],
        joints: Joints | None,
        priorities: np.ndarray | None,
    ) -> None:
        ring = self.ring
        first = ring.begin_write(count)
        write_around(self.columns.values(), prepared, ring.capacity, first, count)
        for each, parts in zip(self.frames, frames, strict=True):
            each.write(first, *parts)
        if self.runs:
            self._breaks += self.runs.extend(first, *evidence)
        if self.successors and joints:
            self.successors.extend(first, joints)
        self.sampler._wrote(first, first + count, priorities)
        ring.end_write(first + count)
        if self.successors:
            self.successors.is_writing = False

    def repair(self) -> None:
        """Mend the indexes if their last change was cut short. Call it under the lock."""
        if self.ring.changing:
            if self.runs:
                self.runs.cut()
            if self.successors:
                self.successors.repair()
            for frames in self.frames:
                frames.repair()
            self.sampler._reindex()
            self.ring.changing = False

    def empty(self, keep_count: bool) -> None:
        with self.lock:
            if self.layout is not None:
                self.ring.empty(keep_count)
                for column in self.all_columns():
                    column.clear()
                self.sampler._reset()
                self._breaks = 0
                self.repair()

    def _read(self, slots: np.ndarray, window: np.ndarray | None = None) -> Leaves:
        """With a `window` [*slots.shape, steps], "next" is its last step, but for the rewards.

        Those come for every step of it, for `MultiStep` to add up.
        """
        if window is None:
            last, entries = slots, {p: column.read(slots) for p, column in self.columns.items()}
        else:
            last = np.ascontiguousarray(window[..., -1])
            entries = {
                p: column.read(window if p in self._rewards else last if p[0] == "next" else slots)
                for p, column in self.columns.items()
            }
        for frames in self.frames:
            entries.update(frames.read(slots, last))
        return entries

    def to_device(self, entries: Leaves) -> Leaves:
        if self._on_cpu:
            return entries
        return {p: v.to(self.device) if torch.is_tensor(v) else v for p, v in entries.items()}

    def sample(self, batch_size: int, noise: Noise) -> tuple[Leaves, Draw]:
        with self.lock:
            if self.layout is None or not len(self.ring):
                raise RuntimeError("cannot sample from an empty buffer; write to it first")
            self.repair()
            draw = self.sampler._draw(batch_size, noise)
            slots = draw.slots
            if self.multi_step:
                window, real = self._windows(slots.ravel(), self.multi_step.n_steps)
                if self._agent_ends:
                    window, real = self._agent_ends.cut(
                        window, real, lambda path, at: self.columns[path].read(at)
                    )
                window, real = window.reshape(*slots.shape, -1), real.reshape(slots.shape)
                entries = self._read(slots, window)
                rewards = {path: entries[path] for path in self._rewards}
                entries.update(self.multi_step._returns(entries, rewards, real))
            else:
                entries = self._read(slots)
                if self.hindsight:
                    self._relabel(self.hindsight, entries, slots, noise)
        return self.to_device(entries), draw

    def _relabel(self, rule: Hindsight, entries: Leaves, slots: np.ndarray, noise: Noise) -> None:
        rows = np.flatnonzero(noise(len(slots)) < rule.share)
        if not len(rows):
            return
        slots, ring, links = slots[rows], self.ring, self.successors
        if links:
            check_followed(links.unfollowed, len(ring))
            ahead = rule._steps_ahead(links.walk(slots, ring.capacity)[1], noise(len(rows)))
            later = links.walk(slots, ahead)[0]
        else:
            assert self.runs is not None
            check_followed(self._breaks, ring.written)
            ahead = rule._steps_ahead(self.runs.remaining(slots, ring.written), noise(len(rows)))
            later = (slots + ahead * ring.num_envs) % ring.capacity
        column = self.columns.get(rule._achieved)
        goals = column.read(later) if column else self._read(later)[rule._achieved]
        rule._relabel(entries, torch.from_numpy(rows).to(goals.device), goals)

    def _windows(self, slots: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
        """The slots [rows, length] of the steps from each of `slots` on, and how many are real."""
        if self.successors:
            check_followed(self.successors.unfollowed * (length > 1), len(self.ring))
            return self.successors.following(slots, length)
        assert self.runs is not None
        check_followed(self._breaks * (length > 1), self.ring.written)
        return self.runs.following(slots, self.ring.written, length)

    def read(self, index: object) -> tuple[Leaves, np.ndarray]:
        """The entries of the rows that `buffer[index]` names, and their slots."""
        with self.lock:
            if self.layout is None:
                raise IndexError("the buffer is empty")
            slots = select(self.ring, self.storage.ndim, index)
            entries = self._read(slots.reshape(-1))
        entries = {p: v.reshape(slots.shape + v.shape[1:]) for p, v in entries.items()}
        return self.to_device(entries), slots

    def read_column(self, path: Path) -> torch.Tensor | None:
        """One entry of every row, if it is a tensor that can be read without the others."""
        with self.lock:
            if self.layout and path in self.columns and self.layout.fields[path].dtype:
                slots = select(self.ring, self.storage.ndim, slice(None))
                return self.columns[path].read(slots).to(self.device)
        return None

    def get(self, index: object) -> Any:
        entries, slots = self.read(index)
        assert self.layout is not None
        rows = self.layout.build(entries, slots.shape, self.device)
        if self.any_object:
            return stack(rows) if slots.ndim else snapshot(rows)
        return rows

    def overwrite(self, index: object, data: object) -> None:
        if self.episode_keys or self.frame_stacks is not None or self.is_shared:
            raise UsageError(
                "rows cannot be replaced in a buffer that is shared or compact or tracks episodes"
            )
        with self.lock:
            if self.layout is None:
                raise IndexError("the buffer is empty")
            slots = select(self.ring, self.storage.ndim, index)
            if self.any_object:
                rows, batch = self._take_apart(data, not slots.ndim)
                if batch != (slots.size,):
                    raise UsageError(f"{batch[0]} rows cannot replace {slots.size}")
            else:
                rows = self.layout.check(flatten(data), slots.shape, self.optional)
                rows = {p: v.reshape(slots.size, *v.shape[slots.ndim :]) for p, v in rows.items()}
            prepared = [column.prepare(rows[path]) for path, column in self.columns.items()]
            for column, values in zip(self.columns.values(), prepared, strict=True):
                for position, slot in enumerate(slots.ravel().tolist()):
                    column.write(slot, values[position : position + 1])

    def update_priority(
        self, index: object, slots: np.ndarray, priorities: np.ndarray, stamps: np.ndarray | None
    ) -> None:
        """Set the priorities that are not NaN, but for rows that were overwritten meanwhile.

        `stamps` say which rows were meant, or else `index`, the object that held the `slots`.
        """
        assert isinstance(self.sampler, PrioritizedSampler)
        with self.lock:
            if self.layout is None:
                raise IndexError("the buffer is empty, so there are no priorities to update")
            self.repair()
            ring, kept = self.ring, ~np.isnan(priorities)
            if stamps is not None and len(stamps):
                low, high = extremes(stamps)
                oldest, written = ring.first_stamp + ring.oldest, ring.first_stamp + ring.written
                if low < oldest or high >= written:
                    kept &= (stamps >= oldest) & (stamps < written)
            elif len(slots) and (newest := self.issued.newest(index, slots, ring)) is not None:
                kept &= ring.stamps(slots) <= newest
            slots, priorities = slots[kept], priorities[kept]
            if len(slots):
                ring.check_held(slots)
                ring.changing = True
                self.sampler._set(slots, priorities, ring.written)
                ring.changing = False
