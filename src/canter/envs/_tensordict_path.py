"""The general path: stepping through TensorDicts."""

from collections.abc import Iterator

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from canter._capture import Capture, Tape
from canter._clock import CLOCK, counted_as
from canter._keys import Leaves, Path, build, groups, leaves
from canter.envs._acting import Acting, action_chunks, carry_over, memory_of
from canter.envs._core import EnvCore, draw_actions
from canter.envs._frame import Rows
from canter.envs._layout import any_row
from canter.envs._path import STEP, BasePath, copies

_CLEARED = "_cleared"  # among a graph's outputs: the policy's memory, zero where an episode ended


class TensorDictPath(BasePath):
    """Each step is a call of `env.step`. It serves every env, and is the reference."""

    def __init__(self, env: EnvCore, capture: Capture | None) -> None:
        super().__init__(env, capture)
        self.now: Leaves = {}
        self.traced_with: set[Path] = set()  # the root's entries when the policy was captured

    def begin(self, steps: int, acting: Acting | None) -> None:
        super().begin(steps, acting)
        extra = self.batch_size[: len(self.batch_size) - len(self.env.batch_size)]
        self.extra, self.drawn = extra, self._random(action_chunks(self.env, extra, steps))
        self.steps, self.tried_capture = steps, self.capture is None or acting is None

    def restart(self, given: TensorDictBase | None = None) -> None:
        self.adopt(self.env.reset(given))

    def adopt(self, root: TensorDictBase) -> None:
        self.batch_size = root.batch_size
        self.groups |= groups(root)
        self.load({path: value for path, value in leaves(root).items() if path[0] != "next"})

    def reset(self, rows: np.ndarray) -> None:
        mask = torch.as_tensor(rows, device=self.env.device)
        self.now = leaves(self.env._reset_rows(self.tensordict(self.now), mask))
        self._forget(self.now, mask)

    def step(self, rows: Rows) -> Rows:
        if not self.tried_capture and (self.rows or self._may_begin_in_graph):
            self._prepare()
        if (tape := self.tape) is not None:
            before = CLOCK.switch("env+policy")
            self.is_done = self.may_run_ahead
            (tape.finish if self.is_done else tape.step)()
            CLOCK.switch(before)
            if tape.taken < tape.steps:
                return None  # the next call of the graph resets them
            self.now = dict(zip(self.carried, tape.following(), strict=True))
        else:
            step, self.now = self._transition(self.now, rows)
            self.rows.append(step)
        finished = self.layout.finished(self.now, len(self.batch_size)).numpy(force=True)
        return finished if finished.any() else None

    def _transition(self, root: Leaves, rows: Rows) -> tuple[Leaves, Leaves]:
        root = {path: value for path, value in root.items() if path not in self.layout.actions}
        written = self._written(root)
        self.memory = memory_of(written)
        step = root | written
        given = step | {
            path: step[path].reshape(self.extra + spec.shape)
            for path, spec in self.layout.actions.items()
            if spec.dtype is not None
        }
        if rows is not None:
            active = torch.as_tensor(rows, device=self.env.device)
            given[STEP] = active & any_row([step[STEP]], active.ndim) if STEP in step else active
        stepped = self.env.step(self.tensordict(copies(given)))
        self.groups |= groups(stepped)
        following = leaves(stepped.get("next"))
        step.update((("next", *path), value) for path, value in following.items())
        return step, self._following(step)

    def _following(self, step: Leaves) -> Leaves:
        return carry_over({}, step, self.layout.actions.keys() | self.layout.rewards.keys())

    def _written(self, root: Leaves) -> Leaves:
        if self.acting is None:
            if self.env._action_masks:
                return draw_actions(self.env, self.extra, root)
            return next(self.drawn)
        return self._from_policy(root)

    @counted_as("policy")
    def _from_policy(self, root: Leaves) -> Leaves:
        assert self.acting is not None
        if self.program is not None:
            arguments = [root[path] for path in self.carried]
            fits = root.keys() <= self.traced_with and self.program.takes(arguments)
            if fits and self.program.guards.users_state_untouched():
                return self.program(arguments)
            self.program, self.tried_capture = None, False
        return self.acting(copies(root), self.batch_size)

    @property
    def _may_begin_in_graph(self) -> bool:
        """Whether the root already holds what the policy carries. `_prepare` makes sure."""
        known = self.layout.carried.keys() | self.layout.states.keys()
        return self.may_reset and self.env._traceable and bool(self.now.keys() - known)

    def _prepare(self) -> None:
        """Capture the policy, and with it the reset and the step if the env allows."""
        assert self.capture is not None
        self.tried_capture = True
        self.carried = paths = sorted(p for p, v in self.now.items() if isinstance(v, Tensor))
        whole = self.may_reset and self.env._traceable
        function = self._traced_step if whole else self._traced_policy
        arguments = [self.now[path] for path in paths]
        program = self.capture.program(function, arguments, (whole, *paths))
        if program is None or not whole:
            self.program, self.traced_with = program, set(self.now)
            return
        keys = program.keys
        self.memory = [key[1:] for key in keys if key[0] == _CLEARED]
        # For each entry of the following root, the output that holds it.
        sources = self._following({key: key for key in keys if key[0] != _CLEARED})
        sources |= {path: (_CLEARED, *path) for path in self.memory}
        if sources.keys() == self.now.keys():
            left = self.steps - len(self.rows)
            self.tape = Tape.of(program, arguments, [sources[path] for path in paths], left)
        if self.tape is None:  # the root is not yet what this policy leaves
            self.tried_capture = bool(self.rows)

    def _traced_policy(self, *values: Tensor) -> Leaves:
        return self._written(dict(zip(self.carried, values, strict=True)))

    def _traced_step(self, *values: Tensor) -> Leaves:
        """Reset, act and step. The reset comes first, so a batch ends as an eager one does."""
        root, ndim = dict(zip(self.carried, values, strict=True)), len(self.batch_size)
        root = leaves(self.env._reset_rows(self.tensordict(root), self.layout.finished(root, ndim)))
        step, root = self._transition(root, None)
        self._forget(root, self.layout.finished(root, ndim))
        return step | {(_CLEARED, *path): root[path] for path in self.memory}

    def _random(self, chunks: Iterator[Leaves]) -> Iterator[Leaves]:
        for chunk in chunks:
            for values in zip(*(value.unbind(0) for value in chunk.values()), strict=True):
                yield dict(zip(chunk, values, strict=True))
        while True:  # an env without actions
            yield {}

    def tensordict(self, entries: Leaves) -> TensorDictBase:
        extra_dims = self.groups | (self.acting.groups if self.acting else {})
        return build(entries, self.batch_size, extra_dims, self.env.device)

    def take(self) -> Leaves:
        return {path: value for path, value in self._stacked().items() if path[0] != _CLEARED}

    def root(self) -> Leaves:
        return dict(self.now)

    def load(self, root: Leaves) -> None:
        self.now = copies(root)
