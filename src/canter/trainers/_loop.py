"""The training loop."""

import contextlib
import copy
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self, SupportsFloat

from tensordict import TensorDictBase
from torch import Tensor

from canter._clock import CLOCK, counted_as
from canter._errors import nearest
from canter._storage.generators import forked, random_state, set_random_state
from canter._trees import Saved, State
from canter.algorithms.base import Metrics, Stateful
from canter.collectors.base import BaseCollector

Hook = Callable[[Any], object]
Update = Callable[[TensorDictBase], Metrics | None]
_EVENTS = ("start", "batch", "update", "end")


class Loop:
    """Takes batches from a collector, and calls an update and the hooks on each."""

    def __init__(
        self, collector: BaseCollector, update: Update, parts: Mapping[str, Stateful] | None
    ) -> None:
        self.collector, self._update = collector, update
        self._parts: dict[str, Stateful] = {"collector": collector, **(parts or {})}
        self.batch: TensorDictBase = None  # the newest; a "batch" hook may replace it
        self._found: Metrics | None = None
        self._metrics: dict[str, float] | None = {}
        self.timings: dict[str, float] = {}  # seconds in "env", "policy", "replay", "update", ...
        self._workers_clock: dict[str, float] = {}
        self._clock: dict[str, float] = {}
        self.frames, self.seconds = collector.frames, 0.0
        self._hooks: dict[str, list[tuple[Hook, int]]] = {event: [] for event in _EVENTS}
        self._random = random_state()
        self._training = self._stopping = False

    def add_hook(self, event: str, hook: Hook, *, every: int = 0) -> None:
        """Call `hook(trainer)` at the "start", on a "batch", after an "update" or at the "end".

        With `every`, a hook on batches or updates runs once in so many frames.
        """
        if event not in _EVENTS:
            hint = nearest(event, _EVENTS, f"there are {', '.join(_EVENTS)}")
            raise ValueError(f'there is no event "{event}"{hint}')
        if every < 0 or (every and event in ("start", "end")):
            raise ValueError('every is a number of frames, for "batch" and "update" hooks')
        self._hooks[event].append((hook, every))

    def stop(self) -> None:
        """Let `train` return after the present update. Calling `train` again goes on from there."""
        self._stopping = True

    @property
    def metrics(self) -> dict[str, float]:
        """Those of the newest batch. They are read out of their tensors when first asked for."""
        if self._metrics is None:
            self._metrics = self._as_metrics({} if self._found is None else self._found)
        return self._metrics

    @metrics.setter
    def metrics(self, metrics: dict[str, float]) -> None:
        self._metrics = metrics

    def _as_metrics(self, found: Metrics) -> dict[str, float]:
        numbers = {name: _number(value) for name, value in found.items()}
        return {"frames": self.frames, "seconds": self.seconds} | numbers

    def _loop(self) -> dict[str, float]:
        with self._own_random_state():
            self._clock = CLOCK.read()
            self._fire("start", self.frames)
            self._before_loop()
            began = time.perf_counter() - self.seconds
            update = counted_as("update")(self._update)
            for self.batch in self.collector:  # noqa: B020
                if self._hooks["batch"]:
                    self.metrics = self.metrics  # or they would be read with the new frames
                before, self.frames = self.frames, self.collector.frames
                self._on_batch()
                self._fire("batch", before)
                self._found, self._metrics = update(self.batch), None
                self.seconds = time.perf_counter() - began
                self._fire("update", before)
                self._after_batch(before)
                if self._should_stop():
                    break
            self._after_loop()
            self._count_time()
            self._fire("end", self.frames)
        return self.metrics

    def _before_loop(self) -> None:
        """For a subclass: the hooks for the start have run."""

    def _on_batch(self) -> None:
        """For a subclass: `batch` is as it was collected, and no hook has seen it."""

    def _after_batch(self, before: int) -> None:
        """For a subclass: every hook has seen the batch, which began at `before` frames."""

    def _should_stop(self) -> bool:
        return self._stopping

    def _after_loop(self) -> None:
        """For a subclass: the last batch is done."""

    def _count_time(self) -> None:
        before, self._clock = self._clock, CLOCK.read()
        spent = _since(before, self._clock)
        # The wait for workers is split as their own time is.
        if isinstance(self.collector, BaseCollector) and (now := self.collector._timings()):
            before, self._workers_clock = self._workers_clock, now
            theirs, waited = _since(before, self._workers_clock), spent.pop("env", 0.0)
            for name, seconds in theirs.items():
                spent[name] = spent.get(name, 0.0) + waited * seconds / sum(theirs.values())
        for name, seconds in spent.items():
            self.timings[name] = self.timings.get(name, 0.0) + seconds

    def _fire(self, event: str, before: int) -> None:
        for hook, every in self._hooks[event]:
            if not every or self.frames // every > before // every:
                self._call(event, hook, every)

    def _call(self, event: str, hook: Hook, every: int) -> None:
        hook(self)

    @contextlib.contextmanager
    def _own_random_state(self) -> Iterator[None]:
        outside = random_state()
        set_random_state(self._random)
        self._training = True
        try:
            yield
        finally:
            self._random, self._training = random_state(), False
            set_random_state(outside)

    def state_dict(self) -> State:
        """A copy of the whole run, as one tree of tensors and plain values."""
        return copy.deepcopy(self._state(self._parts))

    def _state(self, parts: Mapping[str, Stateful]) -> State:
        if self._training:
            self._count_time()
        return {
            "parts": {name: part.state_dict() for name, part in parts.items()},
            "random": random_state() if self._training else self._random,
            "frames": self.frames,
            "seconds": self.seconds,
            "metrics": self.metrics,
            "timings": self.timings,
        }

    def load_state_dict(self, state: Saved) -> None:
        self._load(state, self._parts)

    def _load(self, state: Saved, parts: Mapping[str, Stateful]) -> None:
        if state["parts"].keys() != parts.keys():
            raise KeyError(f"the state has the parts {list(state['parts'])}, not {list(parts)}")
        with forked():  # envs draw numbers as they play their episodes again
            for name, part in parts.items():
                part.load_state_dict(state["parts"][name])
        if isinstance(self.collector, BaseCollector) and self.collector._lost_episodes:
            self._forget_episodes()
        self.frames, self.seconds = state["frames"], state["seconds"]
        self.metrics, self.timings = dict(state["metrics"]), dict(state["timings"])
        self._random = copy.deepcopy(state["random"])
        if self._training:
            set_random_state(self._random)

    def _forget_episodes(self) -> None:
        """For a subclass: the open episodes will not go on, so sums over them must not."""

    def close(self) -> None:
        """Shut the collector down, with its envs and processes."""
        self.collector.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _since(before: Mapping[str, float], now: Mapping[str, float]) -> dict[str, float]:
    return {name: x - before.get(name, 0.0) for name, x in now.items() if x > before.get(name, 0.0)}


def _number(value: SupportsFloat) -> float:
    if isinstance(value, int):
        return value
    return float(value.detach() if isinstance(value, Tensor) else value)
