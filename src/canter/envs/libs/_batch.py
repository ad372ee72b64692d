"""What the drivers of simulators that hold many envs share."""

import secrets
import warnings
from collections.abc import Callable

import numpy as np

from canter._errors import UsageError
from canter._trees import Saved, State
from canter.envs._core import derive_seed
from canter.envs._frame import Arrays, writer
from canter.envs._layout import FLAGS, Layout
from canter.envs.libs._adapter import Driver


class BatchDriver(Driver):
    """Such a simulator cannot be put back in its episodes. A loaded one starts unseen episodes."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.over = np.ones(count, bool)  # the envs that must be reset before they step
        self.last_seed, self.steps = secrets.randbits(32), 0

    def reseed(self, seeds: list[int]) -> None:
        """Give each env its seed."""
        raise NotImplementedError

    def seed(self, seed: int) -> None:
        self.last_seed, self.steps = seed, 0
        self.reseed([derive_seed(seed, index) for index in range(self.count)])

    def start_step(self, rows: np.ndarray | None) -> None:
        """Refuse a step that the simulator would answer with a reset."""
        stale = self.over if rows is None else self.over & rows
        if stale.any():
            raise UsageError(self.why_stale(int(stale.argmax())))
        self.steps += 1

    def why_stale(self, row: int) -> str:
        return f"env {row} has no running episode: reset it before it steps"

    def save(self, layout: Layout) -> State:
        return {"seed": self.last_seed, "steps": self.steps}

    def load(self, layout: Layout, state: Saved) -> None:
        self.seed(derive_seed(state["seed"], 2**33 + state["steps"]))
        self.over[:] = True
        warnings.warn(
            f"{type(self.env).__name__} cannot return to saved episodes, so it must be reset",
            stacklevel=3,
        )


def outcome_writer(arrays: Arrays) -> Callable[[object, object, object], np.ndarray]:
    """A function that copies a batch of rewards and flags, and returns which envs are done."""
    done, terminated, truncated = (arrays[name,][:, 0] for name in FLAGS)
    write_reward = writer(arrays["reward",][:, 0], ("reward",))
    write_ended, write_cut = writer(terminated, ("terminated",)), writer(truncated, ("truncated",))

    def write(reward: object, ended: object, cut: object) -> np.ndarray:
        write_reward(reward)
        write_ended(ended)
        write_cut(cut)
        return np.logical_or(terminated, truncated, out=done)

    return write
