"""How the stepping loop moves data. `ArrayPath` and `TensorDictPath` are the two ways."""

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from canter._capture import Capture, Program, Tape
from canter._keys import Leaves, Path, align
from canter.envs._acting import Acting
from canter.envs._core import EnvCore
from canter.envs._frame import Rows

STEP = ("_step",)


class BasePath:
    """Holds the root of the coming step, and the steps taken since `begin`."""

    def __init__(self, env: EnvCore, capture: Capture | None) -> None:
        self.env, self.layout, self.capture = env, env._step_layout, capture
        self.batch_size = env.batch_size
        self.groups = dict(self.layout.step_groups)
        self.acting: Acting | None = None
        self.memory: list[Path] = []  # see `memory_of`
        self.rows: list[Leaves] = []  # what each step recorded as tensors
        self.program: Program | None = None
        self.tape: Tape | None = None  # the steps after `rows`, which a graph records by itself
        self.acted = False  # whether a policy has shown what it carries, since the last restart
        self.lends = False  # whether `take` may give views that the next `begin` spoils
        self.may_reset = False  # whether `step` may reset finished envs, and not report them
        self.may_run_ahead = False  # whether it may take all the steps that are left
        self.is_done = False  # whether it has

    def begin(self, steps: int, acting: Acting | None) -> None:
        """Prepare for at most `steps` steps, with random actions if `acting` is None."""
        self.acting, self.rows, self.program, self.tape = acting, [], None, None
        self.is_done = False

    def restart(self, given: TensorDictBase | None = None) -> None:
        """Reset every env."""
        raise NotImplementedError

    def reset(self, rows: np.ndarray) -> None:
        raise NotImplementedError

    def step(self, rows: Rows) -> Rows:
        """Act, step and record. Returns the rows that have finished, or None if none has."""
        raise NotImplementedError

    def take(self) -> Leaves:
        """The recorded steps, with time after the batch dimensions."""
        raise NotImplementedError

    def root(self) -> Leaves:
        raise NotImplementedError

    def load(self, root: Leaves) -> None:
        raise NotImplementedError

    def _forget(self, entries: Leaves, rows: Tensor) -> None:
        for path in self.memory:
            if (value := entries.get(path)) is not None and path not in self.env._primed:
                entries[path] = value.masked_fill(align(rows.to(value.device), value), 0)

    def _all_rows(self) -> list[Leaves]:
        """`rows`, and then those of `tape`."""
        if self.tape is None or not self.tape.taken:
            return self.rows
        taped = self.tape.outputs()
        return self.rows + [{p: x[t] for p, x in taped.items()} for t in range(self.tape.taken)]

    def _stacked(self) -> Leaves:
        """`rows` and `tape` joined in time. Steps from before an entry appeared get zeros."""
        time = len(self.batch_size)
        if self.tape is not None and self.tape.taken and not self.rows:
            return {p: x.movedim(0, time).contiguous() for p, x in self.tape.outputs().items()}
        rows = self._all_rows()
        out: Leaves = {}
        for path, like in {p: v for row in rows for p, v in row.items()}.items():
            values = [row.get(path) for row in rows]
            if any(value is None for value in values):
                blank = torch.zeros_like(like) if isinstance(like, Tensor) else like
                values = [blank if value is None else value for value in values]
            out[path] = torch.stack(values, time)  # type: ignore[arg-type]
        return out


def copies(entries: Leaves) -> Leaves:
    """Users' code may change its inputs in place, and we keep those inputs."""
    return {
        p: value.clone() if isinstance(value, Tensor) else value for p, value in entries.items()
    }
