"""A replay buffer in a Ray actor."""

import dataclasses
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, Self

from tensordict import TensorDictBase

from canter._errors import UsageError, WorkerError
from canter._keys import MASK, build, groups, leaves
from canter._trees import Saved, State
from canter._workers.actor import Actor, Flat
from canter._workers.parcel import pack, unpack
from canter._workers.pool import DEFAULT_TIMEOUT, PATIENT_TIMEOUT
from canter._workers.ray_pool import DEFAULT_START_TIMEOUT, RayPool, cause_of, message, opened
from canter.data import TensorDictReplayBuffer
from canter.data.specs.base import Device
from canter.distributed._limiter import Limiter

_NAPS = 0.001, 0.25  # the shortest and the longest, in seconds, between two looks at the limiter


class RayReplayBuffer:
    """A `TensorDictReplayBuffer` in a Ray actor. Pass it to other actors and tasks to share it.

    Iterating gives samples until each `RayCollector` that writes into it has ended.

    Args:
        make: a function that makes the buffer, with its storage, sampler and batch size.
        samples_per_insert: rows to be sampled for each row that is inserted. Whichever side is
            more than `tolerance` sampled rows ahead waits for the other.
        min_size: rows that are inserted before the first sample. They earn none.
        timeout: seconds that a call waits while nobody else gets on, before a `TimeoutError`.
        device: where samples are put.
        resources: what the actor holds. Without any, it runs on this machine.
        address, start_timeout: as for `RayCollector`.

    >>> import torch
    >>> from tensordict import TensorDict
    >>> from canter.data import LazyTensorStorage, TensorDictReplayBuffer
    >>> from canter.distributed import RayReplayBuffer
    >>> make = lambda: TensorDictReplayBuffer(storage=LazyTensorStorage(100), batch_size=4)
    >>> with RayReplayBuffer(make, samples_per_insert=2) as buffer:  # doctest: +SKIP
    ...     _ = buffer.extend(TensorDict(x=torch.ones(10, 3), batch_size=[10]))
    ...     buffer.sample()["x"].shape
    torch.Size([4, 3])
    """

    def __init__(
        self,
        make: Callable[[], TensorDictReplayBuffer],
        *,
        samples_per_insert: float | None = None,
        tolerance: float = 0,
        min_size: int = 1,
        timeout: float = DEFAULT_TIMEOUT,
        device: Device = None,
        address: str = "auto",
        resources: Mapping[str, float] | None = None,
        start_timeout: float = DEFAULT_START_TIMEOUT,
    ) -> None:
        if not callable(make):
            raise TypeError(f"make must be a function that makes the buffer, not {make!r:.60}")
        if not timeout > 0:
            raise ValueError(f"timeout must be above 0, got {timeout}")
        limiter = Limiter(samples_per_insert, tolerance, min_size)
        self.timeout, self.device = timeout, device
        self._pool: RayPool | None = RayPool(
            _Server,
            lambda _: (make, limiter),
            1,
            PATIENT_TIMEOUT,
            0,
            address=address,
            resources={"CPU": 0, **(resources or {})},
            start_timeout=start_timeout,
            here=not resources,
        )
        self._actor = self._pool.workers[0].actor
        self._feeders: deque[Callable[[], Any]] = deque()  # weak references to collectors
        self._has_sampled = False  # since one of them last asked for room
        (ndim, self.batch_size, self.priority_key), _ = self._call("describe")
        self.storage = SimpleNamespace(ndim=ndim)

    def __getstate__(self) -> State:
        return vars(self) | {"_pool": None, "_feeders": deque()}

    def _call(
        self, method: str, *arguments: object, tensors: Flat | None = None
    ) -> tuple[Any, Flat]:
        import ray

        if self._pool is not None:
            self._pool.check()
        elif not ray.is_initialized():  # it would start a cluster
            raise UsageError("Ray has been shut down")
        try:
            reference = self._actor.call.remote(message(method, *arguments, tensors=tensors))
            return opened(ray.get(reference), "the replay actor")
        except ray.exceptions.RayError as error:
            raise WorkerError(
                f"the replay actor is lost with its rows: {cause_of(error)}"
            ) from None
        except WorkerError as error:
            raise error.original or error from None

    def __len__(self) -> int:
        return self._call("length")[0]

    @property
    def write_count(self) -> int:
        """How many rows have been inserted, the overwritten ones included."""
        return self._limiter().inserted

    @property
    def sample_count(self) -> int:
        """How many rows have been sampled."""
        return self._limiter().sampled

    def _limiter(self) -> Limiter:
        return self._call("counts")[0]

    def extend(self, data: TensorDictBase) -> Any:
        """Write a batch once the limiter allows it, and return the rows' indices."""
        while (indices := self._extend_now(data, force=False)) is None:
            self._wait("insert")
        return indices

    def _extend_now(self, data: TensorDictBase, force: bool = True) -> object:
        if not isinstance(data, TensorDictBase):
            raise TypeError(f"this buffer holds TensorDicts, not a {type(data).__qualname__}")
        return self._call("extend", _packed(data, flat := Flat()), force, tensors=flat)[0]

    def sample(self, batch_size: int | None = None) -> TensorDictBase:
        """A batch, once the limiter allows it."""
        if (sample := self._sample(batch_size)) is None:
            raise UsageError(
                "the collector has ended, and all the samples that it earned are taken"
            )
        return sample

    def __iter__(self) -> Iterator[TensorDictBase]:
        if self._feeders and self._limiter().samples_per_insert is None:
            raise UsageError(
                "without samples_per_insert, samples never run out and the collector would never "
                "get a turn: set it, or iterate over the collector"
            )
        while (sample := self._sample(None)) is not None:
            yield sample

    def _sample(self, batch_size: int | None) -> TensorDictBase | None:
        while (answer := self._call("sample", batch_size))[0] is None:
            # A collector in this process gets on only when it is called, so waiting is in vain.
            if not self._feeders:
                self._wait("sample")
            elif not self._collect():
                return None
        self._has_sampled = True
        sample = _unpacked(*answer)
        return sample if self.device is None else sample.to(self.device)

    def _feed_from(self, collector: object) -> None:
        self._feeders.append(weakref.ref(collector))

    def _collect(self) -> bool:
        """Have the collectors write a batch, each in its turn. False once all have ended."""
        for feeder in list(self._feeders):
            self._feeders.rotate(-1)
            if (collector := feeder()) is not None and collector._feed():
                return True
        return False

    def _has_room(self) -> bool:
        """For a collector. If its own process samples, it must go back to that, and not wait."""
        sampled, self._has_sampled = self._has_sampled, False
        if sampled:
            return self._limiter().allows("insert")
        self._wait("insert")
        return True

    def _wait(self, side: str) -> None:
        before, began = None, time.monotonic()
        since = began
        while not (now := self._limiter()).allows(side):
            if now != before:
                before, since = now, time.monotonic()
            elif time.monotonic() - since > self.timeout:
                other = "sampled" if side == "insert" else "inserted"
                raise TimeoutError(
                    f"cannot {side}: {now.inserted:,} rows are inserted and {now.sampled:,} "
                    f"sampled, with min_size={now.min_size} and samples_per_insert="
                    f"{now.samples_per_insert}, and nothing was {other} for {self.timeout:g} s"
                )
            time.sleep(min(max((time.monotonic() - began) / 8, _NAPS[0]), _NAPS[1]))

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        """Set sampled rows' priorities. Rows that were overwritten meanwhile are skipped."""
        needed = data.select("index", "write_stamp", self.priority_key, MASK, strict=False)
        self._call("prioritize", _packed(needed, flat := Flat()), tensors=flat)

    def state_dict(self) -> State:
        """A copy of the buffer's state, and the limiter's counts."""
        return self._call("state_dict")[0]

    def load_state_dict(self, state: Saved) -> None:
        self._call("load_state_dict", state)

    def shutdown(self) -> None:
        """End the actor. In a copy that was sent to another process, this does nothing."""
        if self._pool is not None:
            self._pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()


class _Server:
    """No call waits here, so none can hold up the one that it waits for."""

    def __init__(self, host: Actor, make: Callable[[], Any], limiter: Limiter) -> None:
        self.host, self.buffer, self.limiter = host, make(), limiter
        if not isinstance(self.buffer, TensorDictReplayBuffer):
            kind = type(self.buffer).__name__
            raise TypeError(f"make must give a TensorDictReplayBuffer, not a {kind}")
        limiter.inserted = self.buffer.write_count

    def describe(self) -> tuple[Any, ...]:
        return self.buffer.storage.ndim, self.buffer.batch_size, self.buffer.priority_key

    def length(self) -> int:
        return len(self.buffer)

    def counts(self) -> Limiter:
        return self.limiter

    def extend(self, parcel: Any, force: bool) -> Any:
        if not force and not self.limiter.allows("insert"):
            return None
        indices = self.buffer.extend(_unpacked(parcel, self.host.memories[1]))
        self.limiter.inserted += indices.numel()
        return indices

    def sample(self, batch_size: int | None) -> Any:
        if not self.limiter.allows("sample"):
            return None
        sample = self.buffer.sample(batch_size)
        self.limiter.sampled += sample["index"].numel() // self._row_size(sample)
        return _packed(sample, self.host.memories[0])

    def _row_size(self, sample: TensorDictBase) -> int:
        layout = self.buffer._table.layout
        assert layout is not None
        return max(sample.shape[sample.ndim - len(layout.row_shape) :].numel(), 1)

    def prioritize(self, parcel: Any) -> None:
        self.buffer.update_tensordict_priority(_unpacked(parcel, self.host.memories[1]))

    def state_dict(self) -> State:
        counts = {"inserted": self.limiter.inserted, "sampled": self.limiter.sampled}
        return {"buffer": self.buffer.state_dict(), "counts": counts}

    def load_state_dict(self, state: Saved) -> None:
        limiter = dataclasses.replace(self.limiter, **state["counts"])
        self.buffer.load_state_dict(state["buffer"])
        self.limiter = limiter

    def close(self) -> None:
        """The buffer goes with the process."""


def _packed(data: TensorDictBase, memory: Flat) -> tuple[object, ...]:
    return pack(leaves(data), memory), data.batch_size, groups(data), data.names


def _unpacked(parcel: tuple[Any, ...], memory: Flat) -> TensorDictBase:
    label, size, extra_dims, names = parcel
    data = build(unpack(label, memory), size, extra_dims)
    if any(names):
        data.names = names
    return data
