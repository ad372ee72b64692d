"""The replay buffer that the others are thin variants of."""

import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path as FilePath
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from canter._clock import counted_as
from canter._devices import widest_float
from canter._errors import UsageError
from canter._keys import Key, Leaves, Path, as_key, as_path
from canter._storage import objects
from canter._storage.archive import materialize, read_archive, write_archive
from canter._storage.raw import to_numpy
from canter._trees import State
from canter.data.replay_buffers._hindsight import Hindsight
from canter.data.replay_buffers._indexing import integers
from canter.data.replay_buffers._layout import stack_rows
from canter.data.replay_buffers._multi_step import MultiStep
from canter.data.replay_buffers._objects import lazily_stacked, pinned, snapshot, stack, unstack
from canter.data.replay_buffers._prefetch import Prefetcher, Sample
from canter.data.replay_buffers._saving import table_loader, table_state
from canter.data.replay_buffers._sharing import share
from canter.data.replay_buffers._table import CPU, Table
from canter.data.replay_buffers.samplers import PrioritizedSampler, RandomSampler
from canter.data.replay_buffers.samplers._base import Sampler
from canter.data.replay_buffers.storages import (
    CompressedListStorage,
    LazyStackStorage,
    ListStorage,
    Storage,
    positive,
)

FILE_NAME = "replay.canter"


class ReplayBuffer:
    """A ring of rows in a `storage`, drawn by a `sampler`. The oldest rows are overwritten first.

    Args:
        storage: by default `ListStorage(1000)`.
        sampler: by default `RandomSampler()`.
        collate_fn: makes a batch from a list storage's rows, or reworks another storage's batch.
        pin_memory: pin samples, if there is a GPU to pin them for.
        prefetch: how many samples of `batch_size` a background thread keeps ready.
        transform: a callable applied to all that comes out, and inverted on what is written.
        generator: the source of randomness. By default a new one, seeded from torch's.
        shared: `share` it at the first write.
        compilable: every buffer is; see the manual.
        multi_step: sample n-step transitions.
        hindsight: give samples the goals that their episodes achieved.
        compact: keep each observation once, and rebuild "next" on the way out.
        frame_stacks: for `compact`, the entries that are stacks of frames, as `{key: frames}` or
            `{key: (frames, dim)}`. `dim` is a dimension of one row's entry, by default its first.

    >>> import torch
    >>> from canter.data import LazyTensorStorage, ReplayBuffer
    >>> buffer = ReplayBuffer(storage=LazyTensorStorage(100), batch_size=4)
    >>> buffer.extend({"x": torch.ones(3, 2), "y": torch.zeros(3)})
    tensor([0, 1, 2])
    >>> buffer.sample()["x"].shape
    torch.Size([4, 2])
    """

    _sample_keys: tuple[Path, ...] = ()  # what samples carry beside the stored entries

    def __init__(
        self,
        *,
        storage: Storage | None = None,
        sampler: Sampler | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        prefetch: int | None = None,
        transform: Callable[[Any], object] | None = None,
        batch_size: int | None = None,
        generator: torch.Generator | None = None,
        shared: bool = False,
        compilable: bool | None = None,
        multi_step: MultiStep | None = None,
        hindsight: Hindsight | None = None,
        compact: bool = False,
        frame_stacks: Mapping[Key, int | tuple[int, int]] | None = None,
    ) -> None:
        storage = ListStorage(1000) if storage is None else storage
        sampler = RandomSampler() if sampler is None else sampler
        for label, part, kind in (
            ("storage", storage, Storage),
            ("sampler", sampler, Sampler),
            ("multi_step", multi_step, MultiStep | None),
            ("hindsight", hindsight, Hindsight | None),
        ):
            if not isinstance(part, kind):
                raise TypeError(f"{label} must be one of canter's, not {part!r}")
        if storage._table is not None or sampler._in_use:
            raise UsageError("a storage or a sampler serves one buffer; make a new one for each")
        if prefetch and batch_size is None:
            raise UsageError("prefetch needs the buffer's batch_size")
        if frame_stacks and not compact:
            raise UsageError("frame_stacks says how to store frames once, so it needs compact=True")
        stacks = {}
        for key, value in (frame_stacks or {}).items():
            count, dim = value if isinstance(value, tuple | list) else (value, 0)
            stacks[as_path(key)] = positive("the number of frames", count), dim
        self._table = Table(
            storage,
            sampler,
            multi_step,
            stacks if compact else None,
            hindsight=hindsight,
            any_object=isinstance(storage, LazyStackStorage)
            or (isinstance(storage, ListStorage) and not self._sample_keys),
            never_stored=self._sample_keys,
        )
        self._storage = storage
        self._prioritized = isinstance(sampler, PrioritizedSampler)
        self._batch_size = None if batch_size is None else positive("batch_size", batch_size)
        self._collate_fn = collate_fn
        self._pin = pin_memory and torch.cuda.is_available()
        self._prefetcher = Prefetcher(positive("prefetch", prefetch) if prefetch else 0)
        self._transforms: list[Callable[[Any], object]] = []
        if transform is not None:
            self.append_transform(transform)
        if generator is None:
            generator = torch.Generator().manual_seed(int(torch.randint(2**62, (), device="cpu")))
        self.set_rng(generator)
        storage._table, sampler._in_use = self._table, True
        self._awaits_sharing = shared
        if storage._first_rows is not None:
            self.extend(storage._first_rows)
            storage._first_rows = self._table.storage._first_rows = None

    @property
    def storage(self) -> Storage:
        return self._storage

    @property
    def sampler(self) -> Sampler:
        return self._table.sampler

    @property
    def batch_size(self) -> int | None:
        return self._batch_size

    @property
    def write_count(self) -> int:
        """How many rows have been written, the overwritten ones included."""
        with self._table.lock:
            return 0 if self._table.layout is None else self._table.ring.write_count

    @torch.compiler.disable
    def __len__(self) -> int:
        return len(self._table)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(storage={self.storage}, sampler={self.sampler})"

    def __getstate__(self) -> State:
        if self._awaits_sharing:
            raise UsageError(
                "a shared buffer can be copied once it has had a write, or share(example)"
            )
        return vars(self)

    def __setstate__(self, state: State) -> None:
        vars(self).update(state)
        if self._table.is_shared:  # or every process would draw the same samples
            self._generator.seed()

    def set_rng(self, generator: torch.Generator) -> None:
        if not isinstance(generator, torch.Generator):
            raise TypeError(f"generator must be a torch.Generator, not {generator!r}")
        self._prefetcher.replace([])
        self._generator = generator

    def append_transform(self, transform: Callable[[Any], object]) -> Self:
        return self.insert_transform(len(self._transforms), transform)

    def insert_transform(self, index: int, transform: Callable[[Any], object]) -> Self:
        if not callable(transform):
            raise TypeError(f"a transform must be callable, not {transform!r}")
        if isinstance(transform, MultiStep):
            raise UsageError("a sample's rows are not one stream; pass MultiStep as multi_step=")
        parts = transform.modules() if isinstance(transform, torch.nn.Module) else ()
        if self._prefetcher.depth and any(getattr(x, "_reads_weights", False) for x in parts):
            raise UsageError("with prefetch, this transform would read weights as they are updated")
        self._prefetcher.replace([])
        self._transforms.insert(index, transform)
        return self

    def share(self, example: object = None) -> Self:
        """Move to shared memory: pickled copies in other processes are then this same buffer.

        A buffer that has had no write needs `example`, a batch like those that `extend` will get.
        """
        self._prefetcher.wait()
        share(self._table, example)
        self._awaits_sharing = False
        return self

    @torch.compiler.disable
    def add(self, data: object) -> Any:
        """Write one row and return its index; with `ndim=2`, one step of every env, and theirs."""
        return self._write(data, single=True)

    @torch.compiler.disable
    def extend(self, data: object) -> Tensor:
        """Write a batch or a list of rows, and return their indices in the batch's shape."""
        return self._write(data, single=False)

    @counted_as("replay")
    def _write(self, data: object, single: bool, priorities: np.ndarray | None = None) -> Any:
        table = self._table
        for transform in reversed(self._transforms):
            if getattr(transform, "_has_inverse", False):
                rows = data if isinstance(data, list) else [data]
                rows = [transform.inv(own) for own in rows]
                data = rows if isinstance(data, list) else rows[0]
        if not single and table.any_object:
            data = unstack(data)
        elif not single and isinstance(data, list | range):
            if not data:
                return torch.empty(0, dtype=torch.int64, device="cpu")
            data = stack_rows(data)
        self._prefetcher.wait()
        first, count = table.write(data, single, priorities)
        if self._awaits_sharing:
            self.share()
        index: Tensor | int
        if single and self._storage.ndim == 1:
            index = first % table.ring.capacity
        else:
            slots = table.ring.span(first, first + count)
            if not single and self._storage.ndim == 2:
                slots = slots.reshape(-1, table.ring.num_envs).T.copy()
            index = torch.from_numpy(slots)
        if self._prioritized:
            table.issued.wrote(index, table.ring.first_stamp + first + count - 1)
        return index

    def sample(self, batch_size: int | None = None, return_info: bool = False) -> Any:
        """A batch; with `return_info`, also a dict of its `index` and what the sampler adds."""
        batch, info, _ = self._next(batch_size)
        return (batch, {as_key(p): value for p, value in info.items()}) if return_info else batch

    def __iter__(self) -> Iterator[Any]:
        """Samples without end, or until the epoch ends if the sampler has epochs."""
        ends_epoch = False
        while not ends_epoch:
            batch, _, ends_epoch = self._next(None)
            yield batch

    @torch.compiler.disable
    @counted_as("replay")
    def _next(self, batch_size: int | None) -> Sample:
        if batch_size is not None and batch_size != self._batch_size:
            self._prefetcher.wait()
            sample = self._sample(positive("batch_size", batch_size))
        elif (size := self._batch_size) is None:
            raise RuntimeError("give a batch_size, to the buffer or to sample()")
        elif self._prefetcher.depth:
            sample = self._prefetcher.next(lambda: self._sample(size))
        else:
            sample = self._sample(size)
        if self._prioritized:
            self._table.issued.sampled(sample[1]["index",], sample[1]["write_stamp",])
        return sample

    def _noise(self, count: int) -> np.ndarray:
        generator = self._generator
        if (device := generator.device) != CPU:
            noise = torch.rand(
                count, generator=generator, dtype=widest_float(device), device=device
            )
            return to_numpy(noise.cpu().double())
        array = np.empty(count)  # the numbers of `torch.rand`, at half its fixed cost
        torch.from_numpy(array).uniform_(generator=generator)
        return array

    def _sample(self, batch_size: int) -> Sample:
        table = self._table
        entries, draw = table.sample(batch_size, self._noise)
        extras: Leaves = {("index",): torch.from_numpy(draw.slots)}
        if draw.weights is not None and draw.stamps is not None:
            extras[("priority_weight",)] = draw.weights
            extras[("write_stamp",)] = torch.from_numpy(draw.stamps)
        extras = table.to_device(extras)
        marks = table.sampler._mark(draw, entries, table.device)
        entries.update(marks)
        batch = self._finish(entries, extras, draw.slots.shape, draw.steps is not None)
        return (pinned(batch) if self._pin else batch), extras | marks, draw.ends_epoch

    def _finish(
        self, entries: Leaves, extras: Leaves, shape: tuple[int, ...], timed: bool
    ) -> object:
        """Build rows [*shape], collate and transform them. `timed` says that time is last."""
        layout = self._table.layout
        assert layout is not None
        if self._sample_keys and layout.is_tensordict:
            for path, value in extras.items():
                if layout.row_shape:
                    value = value.reshape(shape + (1,) * len(layout.row_shape))
                    value = value.expand(shape + layout.row_shape).contiguous()
                entries[path] = value
        batch = layout.build(entries, shape, self._table.device, timed)
        if shape and self._collate_fn:
            if layout.is_object:
                batch = snapshot(batch)
            elif isinstance(self._storage, ListStorage | CompressedListStorage):
                batch = unstack(batch)
            batch = self._collate_fn(batch)
        elif layout.is_object and isinstance(self._storage, LazyStackStorage):
            batch = lazily_stacked(
                batch, extras if self._sample_keys else {}, self._storage.stack_dim
            )
        elif layout.is_object:
            batch = stack(batch) if shape else snapshot(batch)
        for transform in self._transforms:
            batch = transform(batch)
        return batch

    @torch.compiler.disable
    def __getitem__(self, index: Any) -> Any:
        """Copies of the rows in those slots, transformed. A key gives that entry of every row."""
        if isinstance(index[0] if isinstance(index, tuple) and index else index, str):
            column = None if self._transforms else self._table.read_column(as_path(index))
            return self[:][index] if column is None else column
        table = self._table
        with table.lock:
            entries, slots = table.read(index)
            newest = table.ring.first_stamp + table.ring.written - 1
        extras = table.to_device({("index",): torch.from_numpy(slots)})
        if self._prioritized:
            table.issued.read(extras["index",], newest)
        return self._finish(entries, extras, slots.shape, False)

    def __setitem__(self, index: Any, value: object) -> None:
        """Replace stored rows. They keep their priorities and their place in the ring."""
        self._prefetcher.wait()
        is_many = self._table.any_object and (isinstance(index, slice) or np.ndim(index) > 0)
        self._table.overwrite(index, unstack(value) if is_many else value)

    @torch.compiler.disable
    @counted_as("replay")
    def update_priority(self, index: object, priority: ArrayLike | Tensor) -> None:
        """Give the rows at `index` one priority, or one each. Other samplers ignore this.

        Rows that were overwritten after a sample or a write gave out that index are skipped.
        """
        if isinstance(sampler := self.sampler, PrioritizedSampler):
            slots = integers(index)
            if not isinstance(priority, Tensor):
                priority = np.asarray(priority)
            count = math.prod(priority.shape)
            if count != 1 and _squeezed(priority.shape) != _squeezed(slots.shape):
                raise UsageError(
                    f"priority has shape {list(priority.shape)}, but index has {list(slots.shape)}"
                )
            values = np.broadcast_to(sampler._reduce(priority, (count, 1)), slots.size)
            self._prefetcher.wait()
            self._table.update_priority(index, slots.ravel(), values, None)

    def empty(self, empty_write_count: bool = True) -> None:
        """Drop every row. The layout and the memory for it stay."""
        self._prefetcher.replace([])
        self._table.empty(keep_count=not empty_write_count)

    @contextmanager
    def _still(self) -> Iterator[None]:
        with self._prefetcher.lock:
            self._prefetcher.wait()
            with self._table.lock:
                yield

    def _stateful_transforms(self) -> list[Any]:
        return [t for t in self._transforms if hasattr(t, "state_dict") and t.state_dict()]

    def _state(self) -> State:
        transforms = [dict(t.state_dict()) for t in self._stateful_transforms()]
        return table_state(self._table) | {
            "generator": self._generator.get_state(),
            "prefetched": objects.encode(self._prefetcher.ready()),
            "transforms": objects.encode(transforms),
        }

    def state_dict(self) -> State:
        """A copy of all that `dumps` saves, as nested tensors and JSON values."""
        with self._still():
            return materialize(self._state())

    def load_state_dict(self, state_dict: State) -> None:
        """Become the saved buffer, or raise and stay as before."""
        table, transforms = self._table, self._stateful_transforms()
        with self._still():
            layout, before = table.layout, [snapshot(dict(t.state_dict())) for t in transforms]
            try:
                commit = table_loader(table, state_dict)
                random_state = state_dict["generator"].clone()
                torch.Generator(self._generator.device).set_state(random_state)
                prefetched = objects.decode(state_dict["prefetched"])
                saved = objects.decode(state_dict["transforms"])
                if len(saved) != len(transforms):
                    raise UsageError(
                        f"the save has {len(saved)} transforms with state, but this buffer has "
                        f"{len(transforms)}"
                    )
                for transform, state in zip(transforms, saved, strict=True):
                    transform.load_state_dict(state)
            except BaseException as error:
                table.layout = layout
                for transform, state in zip(transforms, before, strict=True):
                    transform.load_state_dict(state)
                if isinstance(error, KeyError):
                    raise UsageError(f"this is not a whole saved buffer: no {error}") from error
                raise
            commit()
            self._generator.set_state(random_state)
            self._prefetcher.replace(prefetched and snapshot(prefetched, table.device))

    def dumps(self, path: str | os.PathLike[str]) -> None:
        """Save to the folder `path`. An earlier save there stays whole until this one is."""
        FilePath(path).mkdir(parents=True, exist_ok=True)
        with self._still():
            write_archive(FilePath(path, FILE_NAME), self._state())

    def loads(self, path: str | os.PathLike[str]) -> None:
        """Load what `dumps` saved from a buffer with the same settings."""
        self.load_state_dict(read_archive(FilePath(path, FILE_NAME)))

    save, load = dumps, loads


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
