"""The off-policy loop: store a batch, then make the updates that are due on samples."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from pydantic import Field
from tensordict import TensorDictBase
from tensordict.nn import TensorDictSequential
from torch import Tensor

from canter import _ranks
from canter._errors import UsageError
from canter._keys import MASK, TRAJ_IDS, Leaves, as_path, build, leaves
from canter.data import (
    LazyMemmapStorage,
    LazyTensorStorage,
    MultiStep,
    PrioritizedSampler,
    RandomSampler,
    TensorDictReplayBuffer,
)
from canter.data.replay_buffers.samplers._around import PrioritizedSlicesAround, SlicesAround
from canter.envs import EnvBase
from canter.modules import set_recurrent_mode
from canter.modules.recurrent import state_specs
from canter.objectives import LossModule, SoftUpdate
from canter.trainers._config.base import Count, Group, Number, merged
from canter.trainers._loops.agent import (
    Agent,
    AgentConfig,
    Schedule,
    check_minibatch,
    defaults,
    observation_bytes,
    rounded_up,
    sequence_steps,
    with_sizes,
)
from canter.trainers._loops.on_ray import OnRay
from canter.trainers._loops.own_loss import check_phases
from canter.trainers._loops.shares import share
from canter.trainers._networks.border import ACTION, Border, Policy, lone_team
from canter.trainers._networks.pieces import resting, training
from canter.trainers._networks.teams import refuse_names
from canter.trainers._phase import Phase
from canter.trainers.learner import Learner

FLAGS = ("done", "terminated", "truncated")
_TAKEN = (  # what samples and critics write beside the observations
    *("index", "priority_weight", "write_stamp", "gamma", "steps_to_next_obs", "nonterminal"),
    *("original_reward", "action_value", "chosen_action_value", "state_action_value"),
)
_SAMPLE_BYTES = 2**22  # of observations, in the minibatches that are drawn together
_MINIBATCHES = 32  # the most that are drawn together, and so from the same priorities
_FEW = 4  # an env with at most so many observed numbers counts as small
SMALL = {"total_frames": 20_000, "warmup_frames": 1000, "hidden": (64, 64)}


class Replay(Group):
    """The replay buffer."""

    capacity: Count = Field(1_000_000, ge=1, le=10**10)
    """The most frames that it holds."""
    n_steps: Count = Field(1, ge=1, le=1000)
    """Rewards that are added up before a value stands in for the rest."""
    prioritized: bool = False
    """Draw frames by their TD error."""
    alpha: Number = Field(0.6, ge=0, le=10)
    """With priorities, the power of the error that a frame's chance goes with."""
    beta: Number = Field(0.4, ge=0, le=1)
    """With priorities, how much of their bias is corrected at first. It rises to 1."""
    compact: bool = False
    """Keep each observation once, which halves the memory."""
    on_disk: bool = False
    """Keep the frames in temporary files, for more than fits in RAM."""


@defaults(
    num_envs=1,
    hidden=(256, 256),
    activation="relu",
    schedule=Schedule(lr="constant"),
    max_grad_norm=None,
    normalize_observations=False,
)
class SampledConfig(AgentConfig):
    """The settings of the recipes that learn from stored frames."""

    frames_per_batch: Count = Field(16, ge=1, le=2**26)
    """Frames between rounds of updates, by all envs together."""
    minibatch_size: Count = Field(256, ge=1, le=2**20)
    """Frames in each gradient step."""
    updates_per_frame: Number = Field(1.0, gt=0, le=1000)
    """Gradient steps for each frame after the warm-up."""
    tau: Number = Field(0.005, gt=0, le=1)
    """The share of the way that target networks move after each update."""
    reward_scale: Number = Field(1.0, gt=0)
    """Rewards are multiplied by this for learning. Reported returns stay raw."""


class OffPolicyConfig(OnRay, SampledConfig):
    warmup_frames: Count = Field(5000, ge=0)
    """Frames of random actions before the first update."""
    replay: Replay = Replay()
    """The replay buffer."""


class OffPolicy(Agent):
    """A subclass gives `_actor` and `_loss_of`, and may give `_phases` and `_explorer`."""

    _update_seconds = 4e-3
    _defaults: ClassVar[Mapping[str, Mapping[str, Any]]] = {"small": SMALL}

    _error_power = 2  # what the loss writes as "td_error" is the error to this power
    _actor: ClassVar[Any]  # a static function of the config and the border

    replay: TensorDictReplayBuffer

    def _loss_of(self, actor: Any, border: Border) -> LossModule:
        raise NotImplementedError

    def _phases(self, loss: Any) -> list[Phase]:
        follow = SoftUpdate(loss, tau=self.config.tau).step
        return [Phase(self._adam(loss.parameters()), None, self.config.max_grad_norm, after=follow)]

    def _explorer(self, border: Border) -> Any:
        """What changes the actor's action while collecting, if anything does."""
        return None

    def _explore(self, frames: int) -> dict[str, float]:
        """Set the exploration for the batch that comes after `frames`, and return it as metrics."""
        return {}

    @classmethod
    def _settle(cls, config: Any, env: EnvBase) -> Any:
        team = lone_team(env, cls._algorithm)
        refuse_names(team, _TAKEN)
        kinds = {
            "small": sum(spec.shape.numel() for spec in team.observations.values()) <= _FEW,
            "discrete": Border(team, False).discrete,
            "images": team.sees_images,
        }
        found: dict[str, Any] = {}
        if team.sees_images:
            found = {"hidden": (), "lr": 2.5e-4, "minibatch_size": 64}
            if hasattr(config, "replay"):
                found["replay"] = {"capacity": 100_000, "compact": True}
        for kind, own in cls._defaults.items():
            found = merged(found, own) if kinds[kind] else found
        chosen, unit = config.model_fields_set, sequence_steps(config) or 1
        config = with_sizes(config, found, env, 1, 1)
        if "minibatch_size" not in chosen:
            size = rounded_up(config.minibatch_size, unit * _ranks.count())
            config = config._updated({"minibatch_size": size})
        check_minibatch(config.minibatch_size, unit)
        if hasattr(config, "replay"):
            config = _with_room(config, chosen)
        return cls._decided(config, _due(config, config.total_frames))

    @classmethod
    def _make_policy(cls, config: Any, env: EnvBase) -> Policy:
        border = Border(lone_team(env, cls._algorithm), config.normalize_observations)
        return Policy(border, cls._actor(config, border))

    def _assemble(self, env: EnvBase) -> tuple[Any, Callable[[Any], Any], Mapping[str, Any]]:
        config = self.config
        self.policy = policy = self._make_policy(config, env).to(config.device)
        self._border = border = policy.border
        loss = self._loss_of(policy.actor, border).to(config.device)
        if not loss._estimator:  # unless the user's loss has chosen one
            loss.make_value_estimator(gamma=config.gamma)
        self._resting = resting(loss)
        self._stateful: dict[str, Any] = {"border": border}
        self.learner = Learner(loss, self._phases(loss), compile=config.compile)
        self._unchecked = config.loss is not None and len(self.learner.phases) > 1
        size = 2 * config.minibatch_size * observation_bytes(env)
        self._at_once = min(max(_SAMPLE_BYTES // size, 1), _MINIBATCHES)
        collector, parts = self._experience(env, policy)
        return collector, self._learn, {"learner": self.learner, **self._stateful, **parts}

    def _experience(self, env: EnvBase, policy: Policy) -> tuple[Any, dict[str, Any]]:
        """Set `replay`, and return the collector with the stateful parts that belong to it."""
        config, border, team = self.config, self._border, self._border.team
        self._states = {as_path(key): shape for key, shape in state_specs(policy).items()}
        self._seen = [*team.observations, *team.masks.values(), *self._states]
        self.replay = _new_replay(config, self._error_power)
        if (explorer := self._explorer(border)) is not None:
            policy = Policy(border, TensorDictSequential(policy.actor, explorer.to(config.device)))
        self._exploring: Any = explorer
        self._explore(0)
        collector = self._new_collector(env, policy, init_random_frames=config.warmup_frames)
        parts = {"episodes": self._episodes, "replay": self.replay}
        return collector, parts | ({} if explorer is None else {"explorer": explorer})

    def _before_loop(self) -> None:
        super()._before_loop()
        # A checkpoint has the exploration of the schedule under which it was saved.
        if self._rescheduled and self._explore(self.frames):
            self.collector.update_policy_weights_()
        self._rescheduled = False

    def _store(self, batch: TensorDictBase) -> dict[str, float]:
        entries, team = leaves(batch), self._border.team
        for path, shape in self._states.items():  # a first step has none yet
            if path not in entries:
                entries[path] = entries["next", *path].new_zeros(*batch.shape, *shape)
        rows = {key: entries[key] for path in self._seen for key in (path, ("next", *path))}
        rows |= {key: entries[key] for key in (TRAJ_IDS, MASK) if key in entries}
        rows |= {("next", name): entries["next", *team.flags, name] for name in FLAGS}
        rows |= self._border.masks(rows, batch.shape) | self._border.masks(
            rows, batch.shape, "next"
        )
        rows[ACTION] = self._border.from_env(entries, batch.shape)
        reward = entries["next", *team.reward].reshape(*batch.shape, 1)
        scale = self.config.reward_scale
        rows["next", "reward"] = reward.float() if scale == 1 else reward.float() * scale
        self.replay.extend(build(rows, batch.shape))
        self._border.observe(entries)
        self._pool_statistics()
        if isinstance(self.replay.sampler, PrioritizedSampler):
            beta = self.config.replay.beta
            self.replay.sampler.beta = beta + (1 - beta) * self._done(self.frames)
        return self._episodes.metrics()

    def _learn(self, batch: TensorDictBase) -> dict[str, Any]:
        metrics: dict[str, Any] = self._store(batch)
        metrics["lr"], due = self._set_lr(), _due(self.config, self.frames)
        mode = True if sequence_steps(self.config) else None
        with set_recurrent_mode(mode), training(self._resting):
            while (count := min(due - self.learner.updates, self._at_once)) > 0:
                sample = self._sample(count)
                if self._unchecked:
                    check_phases(self.learner.loss, self.learner.phases, sample, self._algorithm)
                    self._unchecked = False
                is_prioritized = isinstance(self.replay.sampler, PrioritizedSampler)
                metrics |= self.learner._update_each(sample, count, is_prioritized)
                if is_prioritized:
                    self._update_priorities(sample)
        metrics |= self._explore(self.frames)
        self.collector.update_policy_weights_()
        return metrics

    def _update_priorities(self, sample: TensorDictBase) -> None:
        if "td_error" not in sample:
            raise UsageError(
                'priorities need the loss to write "td_error" into the very batch that it is '
                "given, and not into a copy"
            )
        self.replay.update_tensordict_priority(sample)

    def _sample(self, minibatches: int) -> TensorDictBase:
        config, border = self.config, self._border
        sample = self.replay.sample(minibatches * share(config.minibatch_size))
        sample = sample if config.device == "cpu" else sample.to(config.device)
        changed: Leaves = {}
        if border.scaled:
            entries = leaves(sample)
            changed = border.standardized(entries) | border.standardized(entries, "next")
        if (weight := sample.get("priority_weight", None)) is not None:
            # They shrink as the errors spread out, and Adam would take long to make up for it.
            changed["priority_weight",] = weight / weight.mean()
        if sequence_steps(config):
            # Where fewer than n steps are left, one row's "next" is also that of the row before.
            steps: Tensor = sample.get("steps_to_next_obs", torch.ones_like(sample["index"]))
            changed["next", "is_init"] = (steps < config.replay.n_steps).reshape(*sample.shape, 1)
        for path, value in changed.items():
            sample.set(path, value)
        return sample


def _due(config: Any, frames: int) -> int:
    """The number of updates that are to be made by then."""
    return int(max(frames - getattr(config, "warmup_frames", 0), 0) * config.updates_per_frame)


def _with_room(config: Any, chosen: set[str]) -> Any:
    """A default warm-up gives way in a short run. Settings under which nothing is learned fail."""
    if "warmup_frames" not in chosen:
        warmup = min(config.warmup_frames, config.total_frames // 2)
        config = config._updated({"warmup_frames": warmup})
    if config.warmup_frames >= config.total_frames:
        raise UsageError(
            f"warmup_frames={config.warmup_frames} leaves nothing of "
            f"total_frames={config.total_frames} to learn in"
        )
    if config.replay.capacity < config.frames_per_batch:
        raise UsageError(
            f"replay.capacity={config.replay.capacity} cannot hold one batch of "
            f"frames_per_batch={config.frames_per_batch}"
        )
    return config


def _new_replay(config: Any, error_power: int) -> TensorDictReplayBuffer:
    own, steps = config.replay, sequence_steps(config)
    size = share(rounded_up(own.capacity, config.num_envs))
    sampler: Any = SlicesAround(steps) if steps else RandomSampler()
    if own.prioritized:
        shared = size, own.alpha / error_power, own.beta, 1e-3**error_power
        sampler = PrioritizedSlicesAround(*shared, steps) if steps else PrioritizedSampler(*shared)
    return TensorDictReplayBuffer(
        storage=(LazyMemmapStorage if own.on_disk else LazyTensorStorage)(size, ndim=2),
        sampler=sampler,
        multi_step=MultiStep(config.gamma, own.n_steps) if own.n_steps > 1 else None,
        compact=own.compact,
    )
