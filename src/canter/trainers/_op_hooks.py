"""Ready-made ops for a trainer that was given a `loss_module`. Each has `register(trainer)`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.optim import Optimizer

from canter._errors import UsageError
from canter._keys import MASK, Key, as_key, as_keys, as_path
from canter._trees import Saved, State
from canter.collectors.base import BaseCollector
from canter.data import ReplayBuffer
from canter.data.specs.base import Device
from canter.envs import EnvBase, ExplorationType, set_exploration_type
from canter.modules._modes import in_eval_mode
from canter.record import VideoRecorder
from canter.trainers._op_loop import OpLoop
from canter.trainers._ops import descend

_REWARD = ("next", "reward")
_LONGEST_EPISODE = 1_000_000


class TrainerHookBase:
    """An op with a state. A subclass defines `register`, and extends the state if it has more.

    >>> from canter.trainers import TrainerHookBase
    >>> class Greeting(TrainerHookBase):
    ...     def register(self, trainer, name="greeting"):
    ...         trainer.register_op("post_steps", lambda: print("a batch is done"))
    """

    calls = 0

    def register(self, trainer: OpLoop, name: str) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define register")

    def state_dict(self) -> State:
        return {"calls": self.calls}

    def load_state_dict(self, state_dict: Saved) -> None:
        self.calls = state_dict["calls"]


class ReplayBufferTrainer(TrainerHookBase):
    """Writes each batch to a buffer, trains on its samples, and gives it their new priorities.

    `flatten_tensordicts` writes a batch as single steps, without its padding. With `iterate`, the
    steps of a batch end early if the sampler's epoch does.

    >>> from canter.data import TensorDictReplayBuffer
    >>> from canter.envs import GymEnv
    >>> from canter.trainers import ReplayBufferTrainer
    >>> hook = ReplayBufferTrainer(TensorDictReplayBuffer(), batch_size=4)
    >>> hook.sample(hook.extend(GymEnv("Pendulum-v1").rollout(10))).shape
    torch.Size([4])
    """

    def __init__(
        self,
        replay_buffer: ReplayBuffer,
        batch_size: int | None = None,
        *,
        device: Device = None,
        flatten_tensordicts: bool = False,
        iterate: bool = False,
    ) -> None:
        if iterate and batch_size not in (None, replay_buffer.batch_size):
            raise UsageError("with iterate, give the batch_size to the buffer")
        self.replay_buffer, self.batch_size, self.device = replay_buffer, batch_size, device
        self.flatten_tensordicts, self.iterate = flatten_tensordicts, iterate
        self._epoch: Iterator[TensorDictBase] = iter(replay_buffer)

    def extend(self, batch: TensorDictBase) -> TensorDictBase:
        rows = batch
        if self.flatten_tensordicts:
            real = batch.get(MASK, None)
            rows = batch.reshape(-1) if real is None else batch[real.reshape(batch.shape)]
        self.replay_buffer.extend(rows)
        return batch

    def _begin_epoch(self, batch: TensorDictBase) -> None:
        self._epoch = iter(self.replay_buffer)

    def sample(self, batch: TensorDictBase) -> TensorDictBase:
        drawn = next(self._epoch) if self.iterate else self.replay_buffer.sample(self.batch_size)
        return drawn if self.device is None else drawn.to(self.device)

    def update_priority(self, batch: TensorDictBase) -> None:
        if hasattr(self.replay_buffer, "update_tensordict_priority"):
            self.replay_buffer.update_tensordict_priority(batch)

    def register(self, trainer: OpLoop, name: str = "replay_buffer") -> None:
        trainer.register_module(name, self)
        trainer.register_op("batch_process", self.extend)
        trainer.register_op("pre_epoch", self._begin_epoch)
        trainer.register_op("process_optim_batch", self.sample)
        trainer.register_op("post_loss", self.update_priority)

    def state_dict(self) -> State:
        return {"replay_buffer": self.replay_buffer.state_dict()}

    def load_state_dict(self, state_dict: Saved) -> None:
        self.replay_buffer.load_state_dict(state_dict["replay_buffer"])


class UpdateWeights(TrainerHookBase):
    """Calls the collector's `update_policy_weights_` after every so many batches.

    >>> from canter.collectors import Collector
    >>> from canter.envs import GymEnv
    >>> from canter.trainers import UpdateWeights
    >>> hook = UpdateWeights(Collector(GymEnv("CartPole-v1"), frames_per_batch=10), 2)
    >>> _ = hook(), hook(), hook()
    >>> hook.collector.policy_version
    1
    """

    def __init__(self, collector: BaseCollector, update_weights_interval: int = 1) -> None:
        if update_weights_interval < 1:
            raise UsageError("update_weights_interval must be at least 1")
        self.collector, self.update_weights_interval = collector, update_weights_interval

    def __call__(self) -> None:
        self.calls += 1
        if self.calls % self.update_weights_interval == 0:
            self.collector.update_policy_weights_()

    def register(self, trainer: OpLoop, name: str = "update_weights") -> None:
        trainer.register_module(name, self)
        trainer.register_op("post_steps", self)


class OptimizerHook(TrainerHookBase):
    """Steps one of several optimisers, on the terms in `loss_components`, or else on all.

    >>> import torch
    >>> from canter.trainers import OptimizerHook
    >>> weight = torch.ones((), requires_grad=True)
    >>> OptimizerHook(torch.optim.SGD([weight], 0.25))({"loss": weight**2}, True, None, 0)
    >>> weight.item()
    0.5
    """

    def __init__(self, optimizer: Optimizer, loss_components: Sequence[str] | None = None) -> None:
        self.optimizer, self.loss_components = optimizer, loss_components

    def __call__(
        self, terms: Mapping[str, Tensor], by_norm: bool, limit: float | None, index: int
    ) -> None:
        if self.loss_components is not None:
            terms = {f"loss {name}": terms[name] for name in self.loss_components}
        descend(self.optimizer, terms, by_norm, limit)

    def register(self, trainer: OpLoop, name: str = "optimizer") -> None:
        trainer.register_op("optimizer", self)

    def state_dict(self) -> State:
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: Saved) -> None:
        self.optimizer.load_state_dict(dict(state_dict))


class LogScalar(TrainerHookBase):
    """Logs an entry of each batch, without its padding: its "mean", "sum", "min" or "max".

    The name is `logname`, or "r_training" for the reward, or else the key's parts joined by "/".

    >>> from canter.envs import GymEnv
    >>> from canter.trainers import LogScalar
    >>> LogScalar(include_std=False)(GymEnv("CartPole-v1").rollout(3))
    {'r_training': 1.0, 'log_pbar': False}
    """

    def __init__(
        self,
        key: Key = _REWARD,
        logname: str | None = None,
        log_pbar: bool = False,
        include_std: bool = True,
        reduction: str = "mean",
    ) -> None:
        if reduction not in ("mean", "sum", "min", "max"):
            raise UsageError(f'reduction is "mean", "sum", "min" or "max", not {reduction!r}')
        self.key, self.log_pbar, self.reduction = as_key(key), log_pbar, reduction
        self.logname = logname or ("r_training" if self.key == _REWARD else "/".join(as_path(key)))
        self.include_std = include_std

    def __call__(self, batch: TensorDictBase) -> dict[str, float]:
        values, real = batch[self.key].float(), batch.get(MASK, None)
        values = values if real is None else values[real.reshape(batch.shape)]
        out = {self.logname: getattr(values, self.reduction)().item()}
        if self.include_std and values.numel() > 1:
            out[f"{self.logname}_std"] = values.std().item()
        return out | {"log_pbar": self.log_pbar}

    def register(self, trainer: OpLoop, name: str | None = None) -> None:
        trainer.register_op("pre_steps_log", self)


class LogValidationReward(TrainerHookBase):
    """Runs the policy in `environment` at the first call, and then at every `record_interval`th.

    It takes `record_frames` steps, with resets, or `record_episodes` whole episodes. Each of
    `log_keys` is logged as its mean for a frame, under its name in `out_keys`; the reward's is
    "r_evaluation". "total_r_evaluation" is the mean return of the episodes that ended, or if none
    did, the reward so far. A `VideoRecorder` in the env is dumped.

    >>> from canter.envs import GymEnv, StepCounter
    >>> from canter.trainers import LogValidationReward
    >>> env = GymEnv("CartPole-v1").append_transform(StepCounter(4))
    >>> LogValidationReward(
    ...     record_interval=1, record_frames=10, policy_exploration=None, environment=env)(None)
    {'r_evaluation': tensor(1.), 'total_r_evaluation': tensor(4.), 'log_pbar': False}
    """

    def __init__(
        self,
        *,
        record_interval: int,
        record_frames: int | None = None,
        record_episodes: int | None = None,
        frame_skip: int = 1,
        policy_exploration: Callable[..., object] | None,
        environment: EnvBase,
        exploration_type: ExplorationType = ExplorationType.RANDOM,
        log_keys: Sequence[Key] | None = None,
        out_keys: Mapping[Key, str] | None = None,
        suffix: str | None = None,
        log_pbar: bool = False,
    ) -> None:
        if (record_frames is None) == (record_episodes is None) or record_interval < 1:
            raise UsageError("give a record_interval, and either record_frames or record_episodes")
        self.record_interval, self.frame_skip = record_interval, frame_skip
        self.record_frames, self.record_episodes = record_frames, record_episodes
        self.policy_exploration, self.environment = policy_exploration, environment
        self.exploration_type, self.suffix, self.log_pbar = exploration_type, suffix, log_pbar
        self.log_keys = as_keys(log_keys or [_REWARD])
        self.out_keys = {_REWARD: "r_evaluation", **(out_keys or {})}

    def _rollouts(self) -> list[TensorDictBase]:
        env, policy = self.environment, self.policy_exploration
        options: dict[str, Any] = {"auto_cast_to_device": True, "break_when_any_done": False}
        if self.record_frames is not None:
            return [env.rollout(self.record_frames, policy, **options)]
        rounds = -(-(self.record_episodes or 1) // env.batch_size.numel())
        options["break_when_all_done"] = True
        return [env.rollout(_LONGEST_EPISODE, policy, **options) for _ in range(rounds)]

    def __call__(self, batch: TensorDictBase | None) -> dict[str, object] | None:
        self.calls += 1
        if (self.calls - 1) % self.record_interval:
            return None
        with (
            torch.no_grad(),
            set_exploration_type(self.exploration_type),
            in_eval_mode(self.policy_exploration),
        ):
            rollouts = self._rollouts()
        for part in self.environment.modules():
            if isinstance(part, VideoRecorder):
                part.dump(self.suffix)
        steps: TensorDictBase = torch.cat([own.rename(None).reshape(-1) for own in rollouts])
        steps = steps[real] if (real := steps.get(MASK, None)) is not None else steps
        out: dict[str, object] = {}
        for key in self.log_keys:
            name = self.out_keys.get(key, "/".join(as_path(key)))
            out[name] = steps[key].float().mean() / (self.frame_skip if key == _REWARD else 1)
            if key == _REWARD:
                out[f"total_{name}"] = _mean_return(rollouts)
        return out | {"log_pbar": self.log_pbar}

    def register(self, trainer: OpLoop, name: str = "recorder") -> None:
        trainer.register_module(name, self)
        trainer.register_op("post_steps_log", self)

    def state_dict(self) -> State:
        return super().state_dict() | {"environment": self.environment.state_dict()}

    def load_state_dict(self, state_dict: Saved) -> None:
        super().load_state_dict(state_dict)
        self.environment.load_state_dict(state_dict["environment"])


def _mean_return(rollouts: list[TensorDictBase]) -> Tensor:
    finished, episodes, unfinished = torch.zeros(()), 0, torch.zeros(())
    for rollout in rollouts:
        reward = rollout[_REWARD].reshape(*rollout.shape, -1).mean(-1).cpu()
        done = rollout["next", "done"].reshape(*rollout.shape, -1).any(-1).cpu()
        done &= rollout.get(MASK, done).cpu()
        will_end = done.flip(-1).cumsum(-1).flip(-1) > 0
        finished, episodes = finished + reward[will_end].sum(), episodes + int(done.sum())
        unfinished = unfinished + reward.sum(-1).mean() / len(rollouts)
    return finished / episodes if episodes else unfinished
