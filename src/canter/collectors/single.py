"""Collection in this process."""

import copy
import warnings
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import nn

from canter._capture import Capture
from canter._errors import UsageError
from canter._keys import TRAJ_IDS, Leaves
from canter._torchrl.keywords import ignores_tuning
from canter._trees import GivenOptions, Saved, State
from canter.collectors._warmup import describe_random_actions
from canter.collectors.base import (
    VERSION,
    BaseCollector,
    Weights,
    load_weights,
    steps_for,
    weights_of,
)
from canter.data import ReplayBuffer
from canter.data.specs.base import Device, as_device
from canter.envs import EnvBase, EnvCreator, ExplorationType, set_exploration_type
from canter.envs._acting import Acting, device_of
from canter.envs._stream import Stream
from canter.envs.transforms.episodes import limited

_CPU = torch.device("cpu")
_CALLS_TO_REPAY = 2000  # of a policy: capture saves about 0.15 ms in each, and takes about 0.2 s


class Collector(BaseCollector):
    """Steps an env with a policy, and gives batches shaped [*env.batch_size, time].

    Episodes run on from one batch into the next. A batch stays valid for ever.

    Args:
        create_env_fn: an env, or a function that makes one from `create_env_kwargs`.
        policy: None takes random actions. It shares its weights with the caller's policy, unless
            it has to be copied to `policy_device`. `policy_factory` builds one instead.
        device: the default for `env_device`, `policy_device` and `storing_device`.
        max_frames_per_traj: truncate episodes at this length.
        init_random_frames: batches take random actions until this many frames are collected.
        reset_at_each_iter: start new episodes for each batch.
        set_truncated: mark the last step of each batch as truncated.
        split_trajs: give one padded row for each trajectory.
        replay_buffer: write batches into it, and give None in their place.
        compile_policy: capture the policy as one compiled graph, if that can be done. By default
            a module on the CPU is, unless `total_frames` is too few to repay that. A dict of
            `torch.compile`'s options means True.
        num_collectors: make a `MultiAsyncCollector` of so many workers instead, or with `sync` a
            `MultiSyncCollector`. `backend` is "direct" without workers, and "process" with them.
        track_policy_version: add `("collector", "policy_version")`.

    >>> from canter.collectors import Collector
    >>> from canter.envs import GymEnv
    >>> with Collector(GymEnv("CartPole-v1"), frames_per_batch=50, total_frames=100) as collector:
    ...     [batch.shape for batch in collector]
    [torch.Size([50]), torch.Size([50])]
    """

    _in_workers: ClassVar[dict[bool, Callable[..., BaseCollector]]]  # by `sync`; `multi` sets it

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        if cls is not Collector or keywords.get("num_collectors") is None:
            return super().__new__(cls)
        if keywords.pop("backend", None) not in (None, "process", "multiprocessing"):
            raise UsageError(
                "num_collectors starts processes here; for Ray, see canter.distributed"
            )
        kind = cls._in_workers[bool(keywords.pop("sync", None))]
        return kind(*arguments, num_workers=keywords.pop("num_collectors"), **keywords)

    @ignores_tuning("Collectors")
    def __init__(
        self,
        create_env_fn: EnvBase | Callable[..., EnvBase],
        policy: Callable[..., object] | None = None,
        *,
        policy_factory: Callable[[], Any] | None = None,
        frames_per_batch: int,
        total_frames: int = -1,
        device: Device = None,
        storing_device: Device = None,
        policy_device: Device = None,
        env_device: Device = None,
        create_env_kwargs: GivenOptions | None = None,
        max_frames_per_traj: int | None = None,
        init_random_frames: int | None = None,
        reset_at_each_iter: bool = False,
        postproc: Callable[[TensorDictBase], TensorDictBase] | None = None,
        split_trajs: bool | None = None,
        exploration_type: ExplorationType = ExplorationType.RANDOM,
        set_truncated: bool = False,
        replay_buffer: ReplayBuffer | None = None,
        compile_policy: bool | GivenOptions | None = None,
        track_policy_version: bool = False,
        num_collectors: int | None = None,
        sync: bool | None = None,
        backend: str | None = None,
    ) -> None:
        if num_collectors or sync is not None or backend not in (None, "direct"):
            raise UsageError("sync and backend say how num_collectors workers run: give that too")
        storing_device, policy_device, env_device = (
            as_device(device if own is None else own)
            for own in (storing_device, policy_device, env_device)
        )
        super().__init__(
            total_frames, init_random_frames, storing_device, postproc, split_trajs, replay_buffer
        )
        if policy is not None and policy_factory is not None:
            raise TypeError("give either policy or policy_factory")
        if not isinstance(compile_policy, bool | Mapping | None):
            raise TypeError(f"compile_policy is True or False, not {compile_policy!r}")
        compile_policy = True if isinstance(compile_policy, Mapping) else compile_policy
        if not isinstance(create_env_fn, EnvBase):
            create_env_fn = EnvCreator(create_env_fn, create_env_kwargs)()
        elif create_env_kwargs:
            raise TypeError("create_env_kwargs needs a function that makes the env, not an env")
        env = create_env_fn
        if env_device is not None and env_device != (env.device or torch.device("cpu")):
            env = env.to(env_device)
        self._given_env, self._limit = env, max(max_frames_per_traj or 0, 0)
        self._steps = steps_for(frames_per_batch, env.batch_size.numel())
        self.frames_per_batch = self._steps * env.batch_size.numel()
        self.reset_at_each_iter, self.set_truncated = reset_at_each_iter, set_truncated
        self.exploration_type = ExplorationType(exploration_type)
        self.track_policy_version = track_policy_version

        self.policy = self._source = policy if policy_factory is None else policy_factory()
        at = device_of(self.policy)
        if (
            isinstance(self.policy, nn.Module)
            and at is not None
            and not _same(policy_device or at, at)
        ):
            self.policy = copy.deepcopy(self.policy).to(policy_device)
        at = policy_device or at
        moves = at is not None and not _same(at, env.device or torch.device("cpu"))
        if compile_policy is None:
            on_cpu = all(x is None or x.type == "cpu" for x in (at, env.device))
            is_long = repays_capture(total_frames, env.batch_size.numel())
            compile_policy = on_cpu and is_long and _is_traceable(self.policy)
        self._policy_device, self._compile = at if moves else None, compile_policy
        self._on_compiling: Callable[[bool], object] = bool  # told when compiling starts and ends
        self._connect()
        self._ids = np.zeros(env.batch_size.numel(), np.int64)  # of each env's trajectory
        self._starting = np.ones(env.batch_size.numel(), bool)  # whether it needs a new one
        self._next_id, self._id_stride = 0, 1
        self._between: Callable[[], object] | None = None  # called between steps

    def _connect(self) -> None:
        """Prepare to step the env with the specs and transforms that it has now."""
        given, policy = self._given_env, self.policy
        self.env = env = limited(given, self._limit) if self._limit else given
        self._given_layout = given._step_layout
        self._acting = None if policy is None else Acting(env, policy, self._policy_device)
        capture = None
        if self._compile and policy is not None:
            capture = Capture("the policy", policy, env if env._traceable else None)
            capture.on_compiling = lambda busy: self._on_compiling(busy)
        self._stream = Stream(env, capture=capture)
        self._running = False

    def _follow_env(self) -> None:
        if self._given_env._step_layout is not self._given_layout:
            self._connect()

    @property
    def _running(self) -> bool:
        """Whether there are episodes to go on with. Not once others have used the env."""
        return self._left_at == self.env._innermost._times_used

    @_running.setter
    def _running(self, running: bool) -> None:
        self._left_at = self.env._innermost._times_used if running else None

    def _batch(self) -> TensorDictBase:
        batch = self._collect(self._steps, self.frames < self.init_random_frames)
        if self.replay_buffer is not None:
            self._store(batch)
        return batch

    def _store(self, batch: TensorDictBase) -> None:
        self.replay_buffer.extend(for_buffer(self._finished(batch), self.replay_buffer))

    def _collect(self, steps: int, random: bool) -> TensorDictBase:
        self._follow_env()
        stream, versions = self._stream, [self.policy_version]

        def between() -> None:
            assert self._between is not None
            self._between()
            versions.append(self.policy_version)

        with torch.no_grad(), set_exploration_type(self.exploration_type):
            if self.reset_at_each_iter or not self._running:
                stream.restart()
                self._starting[:] = True
            # After an error or Ctrl-C, steps have been lost: the next batch starts afresh.
            self._running = False
            data = stream.run(
                steps, None if random else self._acting, None, self._between and between
            )
            if random and self._acting is not None:
                describe_random_actions(data, self._acting, self.env)
            self._running = True
        size = stream.ended.shape
        ended = stream.ended.numpy(force=True).reshape(-1, steps).copy()
        if self.set_truncated:
            stream.truncate(data)
            ended[:, -1] = True
        added: Leaves = {TRAJ_IDS: torch.from_numpy(self._trajectories(ended)).reshape(size)}
        if self.track_policy_version:
            added[VERSION] = torch.tensor(versions).expand(size).clone()
        data.update((path, value.to(stream.ended.device)) for path, value in added.items())
        is_stored = self.storing_device == _CPU and all(
            getattr(x, "is_cpu", 0) for x in data.values()
        )
        return stream.tensordict(data, _CPU if is_stored else None)  # which spares `to` a pass

    def _trajectories(self, ended: np.ndarray) -> np.ndarray:
        """An id for each step, [envs, time]. New ones are given out in the order of time."""
        starts = np.concatenate([self._starting[:, None], ended[:, :-1]], 1)
        count = starts.T.cumsum().reshape(starts.T.shape).T
        ids = np.where(starts, self._next_id + (count - 1) * self._id_stride, self._ids[:, None])
        ids = np.maximum.accumulate(ids, 1)
        self._next_id += int(count[-1, -1]) * self._id_stride
        self._ids, self._starting = ids[:, -1].copy(), ended[:, -1].copy()
        return np.ascontiguousarray(ids)

    def update_policy_weights_(self, policy_or_weights: Weights = None) -> None:
        """Copy parameters and buffers from a module, a TensorDict or a state dict.

        By default they come from the policy that was given.
        """
        if policy_or_weights is not None or self.policy is not self._source:
            source = self._source if policy_or_weights is None else policy_or_weights
            load_weights(self.policy, weights_of(source))
        self.policy_version += 1

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        """Seed the env. The next batch starts new episodes."""
        self.reset()
        return self.env.set_seed(seed, static_seed)

    def reset(self) -> None:
        """Let the next batch start new episodes."""
        self._running = False

    def shutdown(self, *, close_env: bool = True) -> None:
        if close_env:
            self.env.close()
        super().shutdown()

    def state_dict(self) -> State:
        """The env, the open episodes and the counters. The policy's weights are not in it."""
        return {
            "frames": self.frames,
            "policy_version": self.policy_version,
            "next_id": self._next_id,
            "ids": torch.tensor(self._ids),
            "starting": torch.tensor(self._starting),
            "env": copy.deepcopy(self.env.state_dict()),
            "stream": self._stream.state_dict() if self._running else None,
        }

    def load_state_dict(self, state: Saved) -> None:
        if len(state["ids"]) != len(self._ids):
            raise UsageError(f"the state is of {len(state['ids'])} envs, not of {len(self._ids)}")
        self._follow_env()
        self.env.load_state_dict(state["env"])
        self.frames, self.policy_version = state["frames"], state["policy_version"]
        self._next_id = state["next_id"]
        self._ids, self._starting = state["ids"].numpy().copy(), state["starting"].numpy().copy()
        self._running = state["stream"] is not None and self.env._restored
        self._lost_episodes = not self._running and state["stream"] is not None
        if self._running:
            self._stream.load_state_dict(state["stream"])
        elif self._lost_episodes:
            warnings.warn(
                "the env cannot go back to its saved episodes, so collection starts new ones",
                stacklevel=2,
            )


def repays_capture(total_frames: int, envs: int) -> bool:
    return total_frames < 0 or total_frames >= _CALLS_TO_REPAY * envs


def _is_traceable(policy: object) -> bool:
    if not isinstance(policy, nn.Module):
        return False
    return all(getattr(x, "_traceable", True) for x in policy.modules())


def for_buffer(batch: TensorDictBase, buffer: Any) -> TensorDictBase:
    """The batch as flat rows, or as [env, time] for a storage with two dimensions."""
    if getattr(getattr(buffer, "storage", None), "ndim", 1) == 2:
        return batch.reshape(-1, batch.shape[-1])
    return batch.reshape(-1)


def _same(a: torch.device, b: torch.device) -> bool:
    return a.type == b.type and (a.index or 0) == (b.index or 0)
