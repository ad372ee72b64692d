"""The fast path: stepping in place."""

from collections.abc import Callable, Iterator
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from canter._capture import Capture, Tape
from canter._clock import CLOCK, counted_as
from canter._keys import Leaves, Path
from canter.envs._acting import Acting, action_chunks, carry_over, memory_of
from canter.envs._core import EnvCore, draw_actions
from canter.envs._frame import Frame, Rows, read, to_entry, write
from canter.envs._layout import any_row
from canter.envs._masks import mask_paths
from canter.envs._path import STEP, BasePath, copies


class ArrayPath(BasePath):
    """The env writes into one frame, of which a copy is kept after each step."""

    def __init__(self, env: EnvCore, capture: Capture | None) -> None:
        super().__init__(env, capture)
        self.frame = frame = Frame(self.layout)
        self.stepper = env._bind(frame.now, frame.next)
        self.observed = {path: frame.now[path] for path in self.layout.carried}
        self.actions = [(path, frame.now[path]) for path in self.layout.actions]
        self.ends = [frame.next[path] for path in self.layout.ends]
        self.none_ended = bytes(sum(done.size for done in self.ends))
        self.carry: Leaves = {}  # see `carry_over`
        self.blocks = np.empty((0, frame.size), np.uint8)
        # Memoryviews, because a copy between them takes a third of numpy's time.
        self.block, self.record = frame.block.data, self.blocks.reshape(-1).data
        self.object_rows: list[dict[Path, np.ndarray]] = []
        self.time, self.taped_seconds = 0, 0.0
        self._act: Callable[[], Any]
        if capture is not None:
            self.tensors = {
                p: torch.from_numpy(a) for p, a in frame.now.items() if a.dtype != object
            }

    def begin(self, steps: int, acting: Acting | None) -> None:
        super().begin(steps, acting)
        self.time, self.steps, self.object_rows = 0, steps, []
        if acting is not None:
            self._act = self._act_eagerly if self.capture is None else self._act_first
        elif self.env._action_masks or self.frame.objects.keys() & self.layout.actions:
            self._act = self._act_legally
        else:
            self._act = self._random(steps).__next__

    def restart(self, given: TensorDictBase | None = None) -> None:
        self.stepper.reset(None)
        self.carry, self.acted = {}, False

    def reset(self, rows: np.ndarray) -> None:
        self.stepper.reset(rows if rows.ndim else None)
        if self.memory:
            self._forget(self.carry, torch.from_numpy(rows))

    def step(self, rows: Rows) -> Rows:
        self._act()
        frame = self.frame
        if STEP in self.carry:
            wanted = any_row([self.carry[STEP]], len(self.batch_size)).numpy()
            rows = wanted if rows is None else np.asarray(wanted & rows)
        if rows is None:
            self.stepper.step(None)
        else:
            if rows.any():
                self.stepper.step(rows if rows.ndim else None)
            frame.hold(rows)
        if self.time == len(self.blocks):
            # Grown as needed, because `max_steps` is often just a very large number.
            room = min(self.steps, max(2 * self.time, 2**26 // frame.size, 1))
            old, self.blocks = self.blocks, np.empty((room, frame.size), np.uint8)
            self.blocks[: self.time] = old
            self.record = self.blocks.reshape(-1).data
        start = self.time * frame.size
        self.record[start : start + frame.size] = self.block
        self.time += 1
        if frame.objects:
            self.object_rows.append({path: a.copy() for path, a in frame.objects.items()})
        frame.advance()
        ends = self.ends
        if (ends[0].tobytes() if len(ends) == 1 else b"".join(map(bytes, ends))) == self.none_ended:
            return None
        if len(ends) == 1 and ends[0].shape[len(self.batch_size) :] == (1,):
            return ends[0][..., 0].copy()
        return any_row([torch.from_numpy(done) for done in ends], len(self.batch_size)).numpy()

    def take(self) -> Leaves:
        arrays = self.frame.views(self.blocks[: self.time])
        for path in self.frame.objects:
            arrays[path] = np.stack([row[path] for row in self.object_rows])
        del self.rows[self.time :]  # the policy may have acted for a step that then failed
        self._leave_tape()
        CLOCK.move(self.taped_seconds, "policy")
        self.taped_seconds = 0.0
        from_policy = self._stacked()
        order: Any = "K" if self.lends else "C"
        ndim = len(self.batch_size)
        out = {
            path: to_entry(np.array(_time_last(array, ndim), order=order, copy=not self.lends))
            for path, array in arrays.items()
            if path[0] == "next" or path not in from_policy
        }
        return from_policy | out

    def _leave_tape(self) -> None:
        if self.tape is not None:
            self.tape.taken = self.time - len(self.rows)
            if self.tape.taken:
                self.carry = dict(zip(self.carried, self.tape.following(), strict=True))

    def root(self) -> Leaves:
        return read(self.observed) | self.carry

    def load(self, root: Leaves) -> None:
        for path, array in self.observed.items():
            write(array, root[path], path)
        self.carry = {path: value for path, value in root.items() if path not in self.observed}

    def _random(self, steps: int) -> Iterator[None]:
        for chunk in action_chunks(self.env, torch.Size(), steps):
            pairs = [(array, chunk[path].numpy()) for path, array in self.actions]
            for t in range(len(pairs[0][1]) if pairs else steps):
                for array, drawn in pairs:
                    array[...] = drawn[t]
                yield

    def _act_legally(self) -> None:
        masks = {path: to_entry(self.observed[path]) for path in mask_paths(self.env._action_masks)}
        drawn = draw_actions(self.env, torch.Size(), masks)
        for path, array in self.actions:
            write(array, drawn[path], path)

    @counted_as("policy")
    def _act_eagerly(self) -> None:
        assert self.acting is not None
        written = self.acting(read(self.observed) | copies(self.carry), self.batch_size)
        for path, array in self.actions:
            write(array, written[path], path)
        self.memory, self.acted = memory_of(written), True
        self._keep(written)

    def _keep(self, written: Leaves) -> None:
        self.rows.append(self.carry | written)
        self.carry = carry_over(self.carry, written, self.frame.now)

    def _act_first(self) -> None:
        """The first step of an episode shows what is carried. Capture once that is known."""
        assert self.capture is not None
        if not self.carry and not self.acted:
            return self._act_eagerly()
        self.carried = paths = sorted(self.carry)
        arguments = [self.carry[path] for path in paths]
        self.program = program = self.capture.program(self._traced, arguments, tuple(paths))
        self._act = self._act_eagerly if program is None else self._act_captured
        if program is not None:
            written = dict.fromkeys(program.keys, Tensor())
            self.memory = memory_of(written)
            # Nothing here needs to see a step's outputs if they only go back into the policy.
            kept = carry_over({}, written, self.frame.now)
            if not self.memory and STEP not in kept and sorted(kept) == paths:
                self.tape = Tape.of(program, arguments, paths, self.steps - self.time)
            if self.tape is not None:
                self._act = self._act_on_tape
        act = self._act
        if program is not None and program.guards.has_users_state:
            self._act = partial(self._act_if_untouched, act, program.guards.users_state_untouched)
        act()

    def _act_on_tape(self) -> None:
        began = perf_counter()  # `counted_as` would take as long as a small policy
        self.tape.step()  # type: ignore[union-attr]
        self.taped_seconds += perf_counter() - began

    def _act_if_untouched(self, act: Callable[[], Any], untouched: Callable[[], bool]) -> None:
        """The simulator's step may have changed Python state that the policy reads."""
        if untouched():
            return act()
        self._leave_tape()
        self.rows, self.tape = self._all_rows(), None
        self._act_first()

    def _traced(self, *carry: Tensor) -> Leaves:
        assert self.acting is not None
        root = {path: self.tensors[path].clone() for path in self.observed if path in self.tensors}
        root.update((path, value.clone()) for path, value in zip(self.carried, carry, strict=True))
        written = self.acting(root, self.batch_size)
        for path, _ in self.actions:
            self.tensors[path].copy_(written[path].reshape(self.tensors[path].shape))
        return written

    @counted_as("policy")
    def _act_captured(self) -> None:
        assert self.program is not None
        arguments = [self.carry[path] for path in self.carried]
        if len(arguments) != len(self.carry) or not self.program.takes(arguments):
            return self._act_first()
        self._keep(self.program(arguments))


def _time_last(array: np.ndarray, ndim: int) -> np.ndarray:
    """[time, *batch, ...] as [*batch, time, ...]."""
    return array.swapaxes(0, ndim) if ndim < 2 else np.moveaxis(array, 0, ndim)
