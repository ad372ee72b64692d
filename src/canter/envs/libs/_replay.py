"""Restoring one simulator without pickle.

Its plain data is put back. If it has more than that, it repeats its last reset and the actions
since.
"""

import json
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter._trees import Options, Saved, State
from canter.envs._frame import Arrays, Frame, Rows, Stepper, scratch
from canter.envs._layout import Layout
from canter.envs._plain_data import PlainData, warn_of
from canter.envs._plain_data.objects import plain_random
from canter.envs.libs._adapter import Driver

MAX_LOG = 2**24  # bytes of actions kept for one episode; a longer one cannot be restored

Step = Callable[[], Any]
Reset = Callable[[dict[str, Any]], Any]


class ReplayDriver(Driver):
    """Keeps what it takes to play the present episode of one simulator again."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.pending: dict[str, Any] = {}  # arguments for the next reset
        self.start: dict[str, Any] | None = None  # the last reset's arguments and random state
        self.actions = bytearray()
        self.observation: Any = None
        self.loaded: Tensor | None = None  # the fingerprint, while there is no `observation`
        self.data: PlainData | None = None
        self.remembering: list[Any] = []  # those of its roots that may remember earlier episodes
        self.needs_replay: bool | None = None  # known after the first reset

    def simulate(self, now: Arrays, next: Arrays) -> tuple[Step, Reset]:
        """A step and a reset. Both write their arrays, and return the simulator's observation."""
        raise NotImplementedError

    def observer(self, arrays: Arrays) -> Callable[[Any], None]:
        """A function that copies such an observation into `arrays`."""
        raise NotImplementedError

    def get_random(self) -> Any:
        """All that carries over from one episode to the next."""
        raise NotImplementedError

    def set_random(self, state: Any) -> None:
        raise NotImplementedError

    def bind(self, layout: Layout, now: Arrays, next: Arrays) -> Stepper:
        advance, begin = self.simulate(now, next)
        log, actions = self.actions, [now[path].data for path in layout.actions]

        def step(rows: Rows) -> None:
            self.observation = advance()
            if len(log) < MAX_LOG:
                for action in actions:
                    log.extend(action)

        return Stepper(step, self.recorded_reset(layout, now, begin))

    def recorded_reset(self, layout: Layout, now: Arrays, begin: Reset) -> Callable[[Rows], None]:
        log, flags = self.actions, [now[path] for path in layout.flags]

        def reset(rows: Rows) -> None:
            arguments, self.pending = self.pending, {}
            self.start = {"arguments": arguments, "random": self.get_random()}
            # At each reset this would slow a simple env down, and plain data needs no replay.
            if (data := self.data) is not None and self.needs_replay is not False:
                self.start["data"] = data.sketch(self.remembering, with_own=bool(self.needs_replay))
            log.clear()
            self.observation = begin(arguments)
            if data is not None and self.needs_replay is None:
                self.needs_replay = not data.sketch(data.roots, with_own=False)["whole"]
            for flag in flags:
                flag.fill(False)

        return reset

    def seed(self, seed: int) -> None:
        self.pending["seed"] = seed

    def save(self, layout: Layout) -> State:
        start = self.start and {
            "arguments": _if_json(self.start["arguments"]),
            "random": plain_random(self.start["random"]),
            "data": self.start.get("data") if self.needs_replay else None,
        }
        return {
            "seed": self.pending.get("seed"),
            "start": start,
            "actions": torch.from_numpy(np.frombuffer(self.actions, np.uint8).copy()),
            "observation": self._fingerprint(layout),
            "random": plain_random(self.get_random()),
            "data": None if self.data is None else self._saved_data(self.data),
        }

    def _saved_data(self, data: PlainData) -> State:
        """An env's own `state_dict` may read attributes that its first reset sets."""
        return data.sketch(data.roots, with_own=False) if self.needs_replay is None else data.save()

    def load(self, layout: Layout, state: Saved) -> None:
        self.start = None
        if self.data is None or state.get("data") is None:
            self.restored = state["start"] is None or self._replay(layout, state)
        else:
            warn_of(self._load_data(self.data, layout, state))
        self.set_random(state["random"])
        self.pending = {} if state["seed"] is None else {"seed": state["seed"]}
        if not self.restored:
            warnings.warn(
                f"{self.env.unwrapped} could not be replayed to its saved observation, "
                "so it must be reset",
                stacklevel=3,
            )

    def _load_data(self, data: PlainData, layout: Layout, state: Saved) -> list[str]:
        """Returns the names of what has been lost."""
        saved, start = state["data"], state["start"]
        self.restored = True
        if start is None:
            return data.load(saved)
        if not saved["whole"]:  # so that it has the parts that it makes at its first reset
            frame, self.pending = Frame(layout), {"seed": 0}
            self.bind(layout, frame.now, frame.next).reset(None)
        self.needs_replay = not saved["whole"]
        if not data.load(saved, trusting=False) and not saved["simulated"]:
            self.start, self.observation, self.loaded = dict(start), None, state["observation"]
            self.actions[:] = state["actions"].numpy(force=True).tobytes()
            return []
        if start["data"] is not None:
            data.load(start["data"])
        self.restored = self._replay(layout, state)
        if self.start is not None:  # the observation may lie in an array that is now written over
            self.loaded, self.observation = self._fingerprint(layout), None
        return data.load(saved)

    def _replay(self, layout: Layout, state: Saved) -> bool:
        log, start = state["actions"].numpy(force=True), state["start"]
        if len(log) >= MAX_LOG or start["arguments"] is None:
            return False
        frame = Frame(layout)
        stepper = self.bind(layout, frame.now, frame.next)
        self.set_random(start["random"])
        self.pending = dict(start["arguments"])
        stepper.reset(None)
        at = 0
        while at < len(log):
            if frame.next["done",][0]:
                return False
            for path in layout.actions:
                raw = frame.now[path].reshape(-1).view(np.uint8)
                raw[:], at = log[at : at + len(raw)], at + len(raw)
            stepper.step(None)
        return torch.equal(self._fingerprint(layout), state["observation"].cpu())

    def _fingerprint(self, layout: Layout) -> Tensor:
        """The bytes of the last observation."""
        if self.observation is None and self.loaded is not None:
            return self.loaded
        arrays = {path: scratch(spec) for path, spec in layout.observations.items()}
        if self.start is not None:
            self.observer(arrays)(self.observation)
        parts = [a.reshape(-1).view(np.uint8) for a in arrays.values() if a.dtype != object]
        return torch.from_numpy(np.concatenate(parts))


def _if_json(arguments: Options) -> dict[str, Any] | None:
    try:
        return json.loads(json.dumps(arguments))
    except (TypeError, ValueError):
        return None
