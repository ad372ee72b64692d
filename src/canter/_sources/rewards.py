"""The env's own reward, carried past the wrappers and transforms that change it.

A meter beneath them adds up what the simulator pays in a step, and a layer above them all writes
that as `"raw_reward"`. So none of them ever sees the entry.
"""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.vector import VectorEnv, VectorRewardWrapper, VectorWrapper
from tensordict import TensorDictBase
from torch import Tensor

from canter._keys import Path, align, as_path
from canter._sources.views import View, chain_of, is_own
from canter.data import Composite, Unbounded
from canter.envs import (
    DoubleToFloat,
    EnvBase,
    GymWrapper,
    ParallelEnv,
    SerialEnv,
    Transform,
    TransformedEnv,
)
from canter.envs._frame import Arrays, Rows, Stepper, scratch
from canter.envs._in_place import Bridge
from canter.envs._layout import Layout, chosen
from canter.envs.batched import EnvCreator
from canter.envs.libs._gym_layers import REWARD_NORMALIZERS, Layer, layers_of, members_of

RAW_REWARD: Path = ("raw_reward",)  # under "next": one for each env, the mean of its agents'


def with_raw_reward(env: EnvBase, undo: contextlib.ExitStack | None = None) -> EnvBase:
    """`env` with the entry, or as it is if nothing in it can change a reward.

    The meters go into `env` itself, and `undo` takes them out again.
    """
    if RAW_REWARD in env._step_layout.rewards:
        return env
    stack = contextlib.ExitStack() if undo is None else undo
    if isinstance(env, GymWrapper):
        return _gym_with_raw_reward(env, stack)
    if isinstance(env, TransformedEnv):
        stack.callback(_rebase, env, env.base_env)
        return through(env, with_raw_reward(env.base_env, undo))
    if isinstance(env, SerialEnv):
        bare = [own.env if isinstance(own, Bridge) else own for own in env._envs]
        if (envs := [with_raw_reward(own, undo) for own in bare]) != bare:
            makers = [partial(_reporting, own) for own in envs]
            serial = SerialEnv(len(envs), makers, device=env.device)
            serial.training = env.training
            return serial
    if isinstance(env, ParallelEnv) and any(env._each(_needs_a_meter)):
        twin = ParallelEnv(
            len(env),
            [partial(_made_with_raw_reward, make) for make in env._make],
            device=env.device,
            num_processes=len(env._parts),
            restart_workers=int(env._pool.restarts_left),
        )
        if undo is None:
            env.close()
        else:
            undo.enter_context(twin).train(env.training).load_state_dict(env.state_dict())
        return twin
    return env


def through(env: TransformedEnv, base: EnvBase) -> EnvBase:
    """`env` with the entry, on `base`: its own base env, which has the entry if it needs one."""
    if RAW_REWARD not in base._step_layout.rewards and not _changes_rewards(env):
        return env
    _rebase(env, View(base, meter := _Meter()))
    return View(env, _Report([meter]))


def may_change_rewards(layer: Layer) -> bool:
    if isinstance(layer, (gymnasium.RewardWrapper, VectorRewardWrapper, *REWARD_NORMALIZERS)):
        return True
    is_wrapper = isinstance(layer, gymnasium.Wrapper | VectorWrapper)
    return is_wrapper and not type(layer).step.__module__.startswith(("gymnasium.", "canter."))


def _changes_rewards(env: TransformedEnv) -> bool:
    return any(
        not is_own(transform)
        or (
            not isinstance(transform, DoubleToFloat)
            and transform.parent._step_layout.rewards.keys() & map(as_path, transform.out_keys)
        )
        for transform in chain_of(env)
    )


def _rebase(env: TransformedEnv, base: EnvBase) -> None:
    if env.base_env is not base:
        env.base_env = base
        env._rebuild()


def _reporting(env: EnvBase) -> EnvBase:
    """`env` with the entry, even if it needs none: the envs of a batch must have the same specs."""
    if RAW_REWARD in env._step_layout.rewards:
        return env
    return View(View(env, meter := _Meter()), _Report([meter]))


def _needs_a_meter(env: EnvBase) -> bool:
    env = env.env if isinstance(env, Bridge) else env
    with contextlib.ExitStack() as undo:
        return with_raw_reward(env, undo) is not env


def _made_with_raw_reward(make: EnvCreator) -> EnvBase:
    return _reporting(with_raw_reward(make()))


def _gym_with_raw_reward(env: GymWrapper, undo: contextlib.ExitStack) -> EnvBase:
    stacks: list[Any] = members_of(env._env)
    if not any(may_change_rewards(layer) for own in stacks for layer in layers_of(own)):
        stacks = [env._env]
        if not any(map(may_change_rewards, layers_of(env._env))):
            return env
    meters: list[Any] = []
    for stack in stacks:
        if len(layers := layers_of(stack)) == 1:  # among members that have wrappers
            meters.append(_GymMeter(stack))
            envs = env._env.unwrapped.envs
            envs[index := envs.index(stack)] = meters[-1]
            undo.callback(envs.__setitem__, index, stack)
            continue
        *_, outer, inner = layers
        outer.env = (_VectorMeter if isinstance(inner, VectorEnv) else _GymMeter)(inner)
        undo.callback(setattr, outer, "env", inner)
        meters.append(outer.env)
    return View(env, _Report(meters))


class _GymMeter(gymnasium.Wrapper):
    total: Any = None

    def step(self, action: Any) -> Any:
        out = self.env.step(action)
        try:
            self.total += float(out[1])
        except (TypeError, ValueError, IndexError):  # no number until a wrapper makes it one
            self.total = None
        return out


class _VectorMeter(VectorWrapper):
    total: Any = None

    def step(self, actions: Any) -> Any:
        out = self.env.step(actions)
        is_plain = isinstance(out[1], np.ndarray) and out[1].shape == (self.num_envs,)
        self.total = self.total + out[1] if is_plain and self.total is not None else None
        return out


class _Meter(Transform):
    """Adds up the rewards beneath all transforms, one of which may take several steps."""

    _steps_in_place = True
    total: Any = None

    def transform_reward_spec(self, reward_spec: Composite) -> Composite:
        if RAW_REWARD in reward_spec:
            del reward_spec[RAW_REWARD]
        return reward_spec

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        if self.total is not None:
            rewards = [next_tensordict.get(path) for path in own_rewards(self.parent._step_layout)]
            reward, rows = _mean(rewards, next_tensordict.shape), chosen(tensordict, "_step")
            reward = reward if rows is None else reward.where(align(rows, reward), 0)
            self.total = self.total + reward
        return next_tensordict.exclude(RAW_REWARD)

    def _bind(self, now: Arrays, next: Arrays) -> Stepper:
        layout = self.parent._step_layout
        if RAW_REWARD in layout.rewards:
            next = next | {RAW_REWARD: scratch(layout.rewards[RAW_REWARD])}
        inner_step, inner_reset = self.parent._bind(now, next)
        shape = (*layout.batch_size, -1)
        first, *others = rewards = [next[path] for path in own_rewards(layout)]
        is_lone = not others and first.size == layout.batch_size.numel()

        def step(rows: Rows) -> None:
            inner_step(rows)  # no transform that steps in place takes several steps
            if is_lone:
                self.total = first
            else:
                self.total = np.concatenate([x.reshape(shape) for x in rewards], -1).mean(-1)

        return Stepper(step, inner_reset)


class _Report(Transform):
    """Writes the totals of one meter, or of one for each env. A meter counts while it has one."""

    _steps_in_place = True

    def __init__(self, meters: list[Any]) -> None:
        super().__init__()
        self.meters = meters  # a plain list, so that they are no submodules

    def transform_reward_spec(self, reward_spec: Composite) -> Composite:
        shape = (*self.parent.batch_size, 1)
        self.dtype = torch.float32
        for spec in reward_spec.leaves().values():
            self.dtype = torch.promote_types(self.dtype, spec.dtype)
        return reward_spec.set(RAW_REWARD, Unbounded(shape, self.parent.device, self.dtype))

    def _around_step(self, tensordict: TensorDictBase) -> TensorDictBase:
        for meter in self.meters:
            meter.total = 0
        out = self.parent._next_of(tensordict)
        totals = [meter.total for meter in self.meters]
        for meter in self.meters:
            meter.total = None
        if any(total is None for total in totals):
            return out.set(RAW_REWARD, out.get("reward").clone())
        total = totals[0] if len(totals) == 1 else totals
        if not isinstance(total, Tensor):
            total = torch.tensor(total, device=self.parent.device, dtype=self.dtype)
        total = total.to(self.dtype)
        return out.set(RAW_REWARD, total.reshape(*out.shape, 1))

    def _bind(self, now: Arrays, next: Arrays) -> Stepper:
        inner = {path: array for path, array in next.items() if path != RAW_REWARD}
        inner_step, inner_reset = self.parent._bind(now, inner)
        meters, meter, out = self.meters, self.meters[0], next[RAW_REWARD]
        cell: Any = out.data  # writing to a memoryview takes a third of numpy's time

        def step_one(rows: Rows) -> None:
            meter.total = 0.0
            inner_step(rows)
            cell[0] = next["reward",][0] if meter.total is None else meter.total

        def step(rows: Rows) -> None:
            for own in meters:
                own.total = 0.0
            inner_step(rows)
            totals = [own.total for own in meters]
            is_known = all(total is not None for total in totals)
            out[...] = np.asarray(totals).reshape(out.shape) if is_known else next["reward",]

        is_single = isinstance(meter, _GymMeter) and out.ndim == 1
        return Stepper(step_one if is_single else step, inner_reset)


def own_rewards(layout: Layout) -> list[Path]:
    return [RAW_REWARD] if RAW_REWARD in layout.rewards else list(layout.rewards)


def _mean(rewards: list[Tensor], size: torch.Size) -> Tensor:
    joined = torch.cat([reward.reshape(*size, -1) for reward in rewards], -1)
    return (joined if joined.is_floating_point() else joined.float()).mean(-1, keepdim=True)


@contextlib.contextmanager
def metered(env: EnvBase) -> Iterator[EnvBase]:
    """`with_raw_reward` for a block, after which `env` is as it was."""
    with contextlib.ExitStack() as undo:
        env._innermost.__dict__["_times_used"] += 1  # a batch may be stepped through its envs
        yield with_raw_reward(env, undo)
