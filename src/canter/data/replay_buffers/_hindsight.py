"""Hindsight experience replay (Andrychowicz et al. 2017)."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from canter._errors import UsageError
from canter._keys import Key, Leaves, Path, as_path, show
from canter.data.replay_buffers._layout import Rows
from canter.data.replay_buffers._runs import DONE, TERMINATED, TRUNCATED

REWARD = ("next", "reward")


class Hindsight:
    """For a buffer's `hindsight=`: samples pursue a goal that their episode later achieved.

    `env` has Gymnasium-Robotics' `compute_reward(achieved_goal, desired_goal, info)`, on arrays,
    and `compute_terminated` if reaching a goal ends an episode. Both get an empty `info`. A write
    whose rewards they do not reproduce is refused.

    Args:
        strategy: "future" draws the goal from this step or a later one of the episode, and "final"
            takes that of its last stored step.
        share: the chance that a sampled row gets such a goal, with its reward and its end.
        reward_scale: what the stored rewards have been multiplied by.

    >>> import torch
    >>> from types import SimpleNamespace
    >>> from tensordict import TensorDict
    >>> from canter.data import Hindsight, LazyTensorStorage, TensorDictReplayBuffer
    >>> line = SimpleNamespace(compute_reward=lambda at, goal, info: -abs(at - goal)[..., 0])
    >>> buffer = TensorDictReplayBuffer(
    ...     storage=LazyTensorStorage(10), hindsight=Hindsight(line, "final", share=1))
    >>> at, goal = torch.arange(4.0)[:, None], torch.full((3, 1), 9.0)
    >>> after = {"achieved_goal": at[1:], "desired_goal": goal, "reward": at[1:] - 9}
    >>> steps = {"achieved_goal": at[:-1], "desired_goal": goal, "next": after}
    >>> _ = buffer.extend(TensorDict(steps, [3]).set(("next", "done"), at[1:] == 3))
    >>> buffer.sample(2)["desired_goal"]
    tensor([[3.],
            [3.]])
    """

    def __init__(
        self,
        env: Any,
        strategy: Literal["future", "final"] = "future",
        *,
        share: float = 0.8,
        achieved_key: Key = "achieved_goal",
        desired_key: Key = "desired_goal",
        reward_scale: float = 1.0,
    ) -> None:
        if strategy not in ("future", "final"):
            raise UsageError(f'the strategy is "future" or "final", not {strategy!r}')
        if not 0 <= share <= 1:
            raise UsageError(f"share must be between 0 and 1, not {share}")
        env = getattr(env, "unwrapped", env)
        if not hasattr(env, "compute_reward"):
            raise UsageError(
                "hindsight needs an env with compute_reward(achieved_goal, desired_goal, info)"
            )
        self._reward, self._ends = env.compute_reward, getattr(env, "compute_terminated", None)
        self.strategy, self.share, self.reward_scale = strategy, share, reward_scale
        self._achieved, self._desired = ("next", *as_path(achieved_key)), as_path(desired_key)

    def _rewards(self, achieved: Tensor, desired: Tensor) -> Tensor:
        return _each(self._reward, achieved, desired)

    def _steps_ahead(self, remaining: np.ndarray, uniform: np.ndarray) -> np.ndarray:
        if self.strategy == "final":
            return remaining
        return np.minimum((uniform * (remaining + 1)).astype(np.int64), remaining)

    def _check(self, given: Mapping[Path, Rows]) -> None:
        """Refuse rows whose rewards and ends cannot be worked out for another goal."""
        needed = self._achieved, self._desired, REWARD
        rows = {x: torch.as_tensor(given[x]) for x in (*needed, TERMINATED) if x in given}
        if missing := [x for x in needed if x not in rows]:
            raise UsageError(f"hindsight needs {show(missing[0])}, which the data lacks")
        achieved, desired, stored = rows[self._achieved], rows[self._desired], rows[REWARD]
        if achieved.shape != desired.shape or stored.numel() != len(stored):
            raise UsageError("hindsight needs goals of one shape, and one reward for each step")
        found = self._rewards(achieved, desired).double() * self.reward_scale
        wrong = ~torch.isclose(found, stored.flatten().double(), rtol=1e-4, atol=1e-5)
        if wrong.any():
            raise UsageError(
                f"a step's reward is {stored.flatten()[wrong][0]:g}, but compute_reward makes it "
                f"{found[wrong][0]:g}, so hindsight cannot know that of another goal"
            )
        if self._ends is not None and TERMINATED not in rows:
            raise UsageError(f"hindsight needs {show(TERMINATED)}, which the data lacks")
        if self._ends is None and TERMINATED in rows and rows[TERMINATED].any():
            raise UsageError(
                "an episode terminated, so hindsight needs the env's "
                "compute_terminated(achieved_goal, desired_goal, info)"
            )

    def _relabel(self, entries: Leaves, rows: Tensor, goals: Tensor) -> None:
        """Give those `rows` of a sample new `goals`."""
        achieved, reward = entries[self._achieved][rows], entries[REWARD]
        found = self._rewards(achieved, goals) * self.reward_scale
        reward[rows] = found.reshape(-1, *reward.shape[1:]).to(reward.dtype)
        if self._ends is not None:
            flags = {x: entries[x].view(-1) for x in (DONE, TERMINATED, TRUNCATED) if x in entries}
            was = flags[TERMINATED][rows].bool()
            by_goal = _each(self._ends, achieved, entries[self._desired][rows]).bool()
            now = (was & ~by_goal) | _each(self._ends, achieved, goals).bool()
            flags[TERMINATED][rows] = now.to(flags[TERMINATED].dtype)
            # An episode that ended at its own goal was cut short on the way to this one.
            for path, more in ((DONE, now), (TRUNCATED, was & ~now)):
                if path in flags:
                    flags[path][rows] = (flags[path][rows].bool() | more).to(flags[path].dtype)
        for path in (self._desired, ("next", *self._desired)):
            if path in entries:
                entries[path][rows] = goals.to(entries[path].dtype)


def _each(function: Callable[..., Any], achieved: Tensor, desired: Tensor) -> Tensor:
    """[rows]. Some envs give one number for a whole batch, so they are asked about each row."""
    arrays = achieved.numpy(force=True), desired.numpy(force=True)
    try:
        found = np.asarray(function(*arrays, {}))
    except KeyError as error:
        raise UsageError(f"hindsight stores no info, but the env asks it for {error}") from None
    except (TypeError, ValueError):
        found = np.empty(0)
    if found.shape != (len(achieved),):
        found = np.array([function(*pair, {}) for pair in zip(*arrays, strict=True)])
    return torch.from_numpy(found.reshape(len(achieved))).to(achieved.device)
