"""The training loop."""

import contextlib
import copy
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import torch

from canter._errors import nearest

Hook = Callable[[Any], Any]
_EVENTS = ("start", "batch", "update", "end")


class Trainer:
    """Takes batches from `collector`, and calls `update` on each, until the collector ends.

    `update` may return a mapping of numbers, which become `metrics`. `parts` names the other
    things whose state belongs to the run. The trainer takes over torch's random state when it is
    made, and keeps it apart from the caller's.

    >>> from canter.collectors import Collector
    >>> from canter.envs import GymEnv
    >>> from canter.trainers import Trainer
    >>> collector = Collector(GymEnv("CartPole-v1"), frames_per_batch=10, total_frames=40)
    >>> trainer = Trainer(collector, lambda batch: {"reward": batch["next", "reward"].sum()})
    >>> trainer.add_hook("update", lambda t: print(t.frames, t.metrics["reward"]), every=20)
    >>> _ = trainer.train()
    20 10.0
    40 10.0
    """

    def __init__(
        self,
        collector: Any,
        update: Callable[[Any], Mapping[str, Any] | None],
        *,
        parts: Mapping[str, Any] | None = None,
    ) -> None:
        self.collector, self._update = collector, update
        self._parts = {"collector": collector, **(parts or {})}
        self.batch: Any = None  # the newest; a "batch" hook may replace it
        self.metrics: dict[str, float] = {}  # of the newest batch
        self.frames, self.seconds = collector.frames, 0.0
        self._hooks: dict[str, list[tuple[Hook, int]]] = {event: [] for event in _EVENTS}
        self._random = _random_state()
        self._training = self._stopping = False

    def add_hook(self, event: str, hook: Hook, *, every: int = 0) -> None:
        """Call `hook(trainer)` at the "start", on a "batch", after an "update" or at the "end".

        With `every`, a hook on batches or updates runs once in so many frames.
        """
        if event not in _EVENTS:
            raise ValueError(f'there is no event "{event}"{nearest(event, _EVENTS)}')
        if every < 0 or (every and event in ("start", "end")):
            raise ValueError('every is a number of frames, for "batch" and "update" hooks')
        self._hooks[event].append((hook, every))

    def stop(self) -> None:
        """Let `train` return after the present update. Calling `train` again goes on from there."""
        self._stopping = True

    def train(self) -> dict[str, float]:
        """Run the loop, and return the last metrics."""
        self._stopping = False
        with self._own_random_state():
            self._fire("start", self.frames)
            began = time.perf_counter() - self.seconds
            for self.batch in self.collector:  # noqa: B020
                before, self.frames = self.frames, self.collector.frames
                self._fire("batch", before)
                found = self._update(self.batch)
                self.seconds = time.perf_counter() - began
                self.metrics = {"frames": self.frames, "seconds": self.seconds}
                if found is not None:
                    self.metrics |= {name: _number(value) for name, value in found.items()}
                self._fire("update", before)
                if self._stopping:
                    break
            self._fire("end", self.frames)
        return self.metrics

    def _fire(self, event: str, before: int) -> None:
        for hook, every in self._hooks[event]:
            if not every or self.frames // every > before // every:
                hook(self)

    @contextlib.contextmanager
    def _own_random_state(self) -> Iterator[None]:
        outside = _random_state()
        _set_random_state(self._random)
        self._training = True
        try:
            yield
        finally:
            self._random, self._training = _random_state(), False
            _set_random_state(outside)

    def state_dict(self) -> dict[str, Any]:
        """A copy of the whole run, as one tree of tensors and plain values."""
        return {
            "parts": {name: copy.deepcopy(part.state_dict()) for name, part in self._parts.items()},
            "random": _random_state() if self._training else list(self._random),
            "frames": self.frames,
            "seconds": self.seconds,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["parts"].keys() != self._parts.keys():
            raise KeyError(
                f"the state has the parts {list(state['parts'])}, not {list(self._parts)}"
            )
        for name, part in self._parts.items():
            part.load_state_dict(state["parts"][name])
        self._random, self.frames, self.seconds = (
            list(state["random"]),
            state["frames"],
            state["seconds"],
        )
        if self._training:
            _set_random_state(self._random)

    def close(self) -> None:
        """Shut the collector down, with its envs and processes."""
        self.collector.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _number(value: Any) -> float:
    return (
        value
        if isinstance(value, int)
        else float(value.detach() if hasattr(value, "detach") else value)
    )


def _random_state() -> list[torch.Tensor]:
    """The CPU generator's state, and then each GPU's."""
    return [
        torch.get_rng_state(),
        *(torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else ()),
    ]


def _set_random_state(state: list[torch.Tensor]) -> None:
    torch.set_rng_state(state[0])
    if torch.cuda.is_initialized():
        torch.cuda.set_rng_state_all(state[1 : 1 + torch.cuda.device_count()])
