"""Transforms that follow an episode. Their state is in the data, and comes back with each step."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from canter._errors import SpecError, UsageError
from canter._keys import Key, Path, align, as_key, as_keys, as_path, show, sibling
from canter.data import Bounded, Categorical, Composite, Unbounded
from canter.data.specs import TensorSpec
from canter.envs._frame import Arrays, Rows, Stepper
from canter.envs._layout import any_row
from canter.envs.base import EnvBase
from canter.envs.transforms.base import Keys, Transform
from canter.envs.transforms.env import TransformedEnv


class _Tracker(Transform):
    """Adds the entries in `_added`, which every episode starts at `_first`."""

    _steps_in_place = True
    _first: Any = 0
    _added: dict[Path, TensorSpec]

    def _beside_done(self, key: Key) -> dict[Path, torch.Size]:
        """`key` in each group that has an outermost `"done"`, with that flag's shape."""
        layout = self.parent._step_layout
        return {(*end[:-1], *as_path(key)): layout.flags[end].shape for end in layout.ends}

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        return observation_spec.update(self._added)

    def transform_reward_spec(self, reward_spec: Composite) -> Composite:
        return reward_spec

    def transform_state_spec(self, state_spec: Composite) -> Composite:
        return state_spec.update(self._added)

    def _reset(
        self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase
    ) -> TensorDictBase:
        extra = tensordict_reset.shape[: tensordict_reset.ndim - len(self.parent.batch_size)]
        for path, spec in self._added.items():
            tensordict_reset.set(path, spec.zero(extra).fill_(self._first))
        return tensordict_reset

    def _previous(self, tensordict: TensorDictBase, path: Path) -> torch.Tensor:
        if (value := tensordict.get(path, None)) is None:
            raise SpecError(f"the step has no {show(path)}: start from what reset returns")
        return value

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        raise UsageError(f"{type(self).__name__} works only inside a TransformedEnv")

    def _bind(self, now: Arrays, next: Arrays) -> Stepper:
        layout = self.parent._step_layout
        inner_step, inner_reset = self.parent._bind(
            {path: now[path] for path in layout.carried | layout.actions},
            {path: next[path] for path in layout.carried | layout.rewards},
        )
        after_step = self._array_step(now, next)
        added, first = [now[path] for path in self._added], self._first

        def step(rows: Rows) -> None:
            inner_step(rows)
            after_step()

        def reset(rows: Rows) -> None:
            inner_reset(rows)
            for array in added:
                array[... if rows is None else rows] = first

        return Stepper(step, reset)

    def _array_step(self, now: Arrays, next: Arrays) -> Any:
        raise NotImplementedError


class StepCounter(_Tracker):
    """Counts the steps of each episode, and truncates it after `max_steps`.

    >>> from canter.envs import GymEnv, StepCounter
    >>> GymEnv("Pendulum-v1").append_transform(StepCounter(3)).rollout(9)["next", "truncated"].T
    tensor([[False, False,  True]])
    """

    def __init__(self, max_steps: int | None = None, *, step_count_key: Key = "step_count") -> None:
        super().__init__()
        if max_steps is not None and max_steps < 1:
            raise ValueError(f"max_steps must be at least 1, got {max_steps}")
        self.max_steps, self.step_count_key = max_steps, as_key(step_count_key)

    def _attach(self) -> None:
        high, device = self.max_steps or 2**62, self.parent.device
        self._added = {
            path: Bounded(0, high, shape, device, torch.int64)
            for path, shape in self._beside_done(self.step_count_key).items()
        }
        groups = self.parent._step_layout.flag_groups
        self._cut = [(*group, name) for group in groups for name in ("done", "truncated")]

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        for path in self._added:
            next_tensordict.set(path, count := self._previous(tensordict, path) + 1)
        if self.max_steps is not None:
            over = any_row([count >= self.max_steps], next_tensordict.ndim)
            for path in self._cut:
                flag = next_tensordict.get(path)
                next_tensordict.set(path, flag | align(over, flag))
        return next_tensordict

    def _array_step(self, now: Arrays, next: Arrays) -> Any:
        pairs = [(now[path], next[path]) for path in self._added]
        ndim = len(self.parent.batch_size)
        count = pairs[0][1].reshape(*self.parent.batch_size, -1)[..., 0]  # one for each env
        flags, one = [next[path] for path in self._cut], np.ones((), np.int64)

        def step() -> None:
            for before, after in pairs:
                np.add(before, one, after)
            limit = self.max_steps
            if limit is not None and (count.max() if ndim else count.item()) >= limit:
                for flag in flags:
                    flag[count >= limit] = True

        return step


def limited(env: EnvBase, max_steps: int) -> EnvBase:
    """A view of `env` whose episodes are truncated, leaving any counter of its own alone."""
    key = "step_count"
    while any(path[-1] == key for path in env._step_layout.observations):
        key = f"outer_{key}"
    return TransformedEnv(env, StepCounter(max_steps, step_count_key=key))


class RewardSum(_Tracker):
    """Sums each reward over the episode, as `"episode_reward"` beside it.

    >>> from canter.envs import GymEnv, RewardSum
    >>> GymEnv("CartPole-v1").append_transform(RewardSum()).rollout(3)["next", "episode_reward"].T
    tensor([[1., 2., 3.]])
    """

    def __init__(self, in_keys: Keys = None, out_keys: Keys = None) -> None:
        super().__init__()
        self._given = as_keys(in_keys), as_keys(out_keys)

    def _attach(self) -> None:
        self.in_keys = self._given[0] or self.parent.reward_keys
        named = [sibling(key, f"episode_{as_path(key)[-1]}") for key in self.in_keys]
        self.out_keys = self._given[1] or named
        layout = self.parent._step_layout
        known = layout.rewards | layout.observations
        if len(self.in_keys) != len(self.out_keys) or set(map(as_path, self.in_keys)) - set(known):
            raise UsageError(
                f"RewardSum cannot sum {self.in_keys} into {self.out_keys}: "
                f"the env's rewards are {self.parent.reward_keys}"
            )
        self._sources = dict(
            zip(map(as_path, self.out_keys), map(as_path, self.in_keys), strict=True)
        )
        if taken := self._sources.keys() & known.keys():
            raise UsageError(
                f"the env already has {show(min(taken))}: give RewardSum other out_keys"
            )
        self._added = {
            total: Unbounded(known[part].shape, self.parent.device, known[part].dtype)
            for total, part in self._sources.items()
        }

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        for total, part in self._sources.items():
            next_tensordict.set(
                total, self._previous(tensordict, total) + next_tensordict.get(part)
            )
        return next_tensordict

    def _array_step(self, now: Arrays, next: Arrays) -> Any:
        sums = [(now[total], next[part], next[total]) for total, part in self._sources.items()]

        def step() -> None:
            for before, reward, after in sums:
                np.add(before, reward, after)

        return step


class InitTracker(_Tracker):
    """Adds `"is_init"`, which is true at the first step of each episode.

    >>> from canter.envs import GymEnv, InitTracker
    >>> GymEnv("CartPole-v1").append_transform(InitTracker()).rollout(3)["is_init"].T
    tensor([[ True, False, False]])
    """

    _first = True

    def __init__(self, init_key: Key = "is_init") -> None:
        super().__init__()
        self.init_key = as_key(init_key)

    def _attach(self) -> None:
        self._added = {
            path: Categorical(2, shape, self.parent.device, torch.bool)
            for path, shape in self._beside_done(self.init_key).items()
        }

    def transform_state_spec(self, state_spec: Composite) -> Composite:
        return state_spec

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        for path, end in zip(self._added, self.parent._step_layout.ends, strict=True):
            next_tensordict.set(path, torch.zeros_like(next_tensordict.get(end)))
        return next_tensordict

    def _array_step(self, now: Arrays, next: Arrays) -> Any:
        flags = [next[path] for path in self._added]

        def step() -> None:
            for flag in flags:
                flag.fill(False)

        return step
