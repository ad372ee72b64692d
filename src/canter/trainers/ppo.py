"""The PPO recipe."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from pydantic import Field
from tensordict import TensorDictBase
from tensordict.nn import TensorDictSequential
from torch import Tensor, nn

from canter._errors import UsageError
from canter._keys import MASK, align, leaves
from canter._workers.pool import usable_cores
from canter.collectors import Collector, MultiSyncCollector
from canter.envs import EnvBase
from canter.objectives import ClipPPOLoss
from canter.objectives.value import GAE
from canter.trainers._episodes import EpisodeLog, ReturnScaler, mean_reward
from canter.trainers._networks import ActorCritic, Terse, teams_of
from canter.trainers.config import Config, Count, Number
from canter.trainers.learner import Learner
from canter.trainers.recipe import Recipe

_MAX_BATCH_BYTES = 2**35


class PPOConfig(Config):
    """PPO's settings. Those that are not given get defaults that fit the kind of env.

    >>> from canter.trainers import PPOConfig
    >>> PPOConfig(total_frames="1e6", hidden="256,256").hidden
    (256, 256)
    """

    frames_per_batch: Count = Field(1024, ge=1, le=2**26)
    """Frames that are collected between updates, by all envs together."""
    minibatch_size: Count = Field(256, ge=1)
    """Frames in each gradient step."""
    epochs: Count = Field(4, ge=1, le=10_000)
    """Passes over each batch."""
    lmbda: Number = Field(0.95, ge=0, le=1)
    """GAE's lambda."""
    clip_epsilon: Number = Field(0.2, gt=0, le=1)
    """How far the ratio of new to old probabilities may move."""
    entropy_coeff: Number = Field(0.0, ge=0)
    """The weight of the entropy bonus."""
    critic_coeff: Number = Field(0.5, ge=0)
    """The weight of the critic's squared error."""
    max_grad_norm: Number = Field(0.5, gt=0)
    """Gradients are scaled down to this norm."""
    anneal_lr: bool = True
    """Lower the learning rate in a straight line, to 0 at the end."""
    normalize_observations: bool = True
    """Standardise numeric observations inside the policy, by running statistics."""
    normalize_rewards: bool = True
    """Divide rewards by the deviation of the discounted return. Reported returns stay raw."""
    share_params: bool = True
    """Whether the agents of a group use one network, or one each."""


_CONTINUOUS = {"total_frames": 200_000, "frames_per_batch": 2048, "epochs": 10}
# Such tasks tend to be cut off early, and a far horizon then rests on the critic's guesses.
_AGENTS = {"gamma": 0.9, "epochs": 8, "entropy_coeff": 0.01}
_PIXELS = {
    "total_frames": 1_000_000,
    "hidden": (),
    "lr": 2.5e-4,
    "epochs": 4,
    "clip_epsilon": 0.1,
    "entropy_coeff": 0.01,
}


class PPOTrainer(Recipe):
    """Trains a policy with PPO. The networks are sized from the env's specs.

    Args:
        env: a Gymnasium id, "file.py:Class", or a class or function that makes one env.
        config: a `PPOConfig`. Keywords change single settings.
        out: a new folder for the config, the metrics and the policy.
        progress: show return, speed and time left on standard error.

    >>> from canter.trainers import PPOTrainer
    >>> trainer = PPOTrainer("CartPole-v1", total_frames=2048, progress=False)
    >>> trainer.train()["frames"]
    2048
    >>> len(trainer.evaluate(episodes=3).returns)
    3
    """

    _algorithm = "ppo"
    _config_class = PPOConfig
    _columns = (
        *("loss_objective", "loss_critic", "loss_entropy", "entropy", "clip_fraction"),
        *("kl_approx", "explained_variance", "grad_norm", "lr"),
    )

    @classmethod
    def _settle(cls, config: Any, env: EnvBase) -> PPOConfig:
        teams = teams_of(env)
        pixels = any(team.sees_images for team in teams)
        defaults: dict[str, Any] = {}
        if any(spec.dtype.is_floating_point for team in teams for spec in team.actions.values()):
            defaults |= _CONTINUOUS
        if any(team.agents for team in teams):
            defaults |= _AGENTS
        if pixels:
            defaults |= _PIXELS | {"num_threads": usable_cores()}
        if env.batch_size.numel() > 1:  # it batches itself
            defaults["num_envs"] = env.batch_size.numel() * (config.num_workers or 1)
        config = _fitted(config, defaults, env)
        if config.compile == "auto":
            config = config._updated({"compile": not pixels and _compiling_pays(config)})
        return config

    @classmethod
    def _make_policy(cls, config: Any, env: EnvBase) -> nn.Module:
        return _policy_of(_networks(config, env))

    def _assemble(self, env: EnvBase) -> tuple[Any, Callable[[Any], Any], Mapping[str, Any]]:
        config, networks = self.config, _networks(self.config, env)
        self.policy = _policy_of(networks)
        self._teams = [_TeamLoss(own, config) for own in networks]
        loss = _Together(self._teams).to(config.device)
        self._needed = [key for team in self._teams for key in team.in_keys]
        self._optimizer = torch.optim.Adam(loss.parameters(), config.lr, eps=1e-5, fused=True)
        self.learner = Learner(
            loss, self._optimizer, max_grad_norm=config.max_grad_norm, compile=config.compile
        )
        self._episodes, self._step_layout = EpisodeLog(config.num_envs), env._step_layout
        options = {
            "frames_per_batch": config.frames_per_batch,
            "total_frames": config.total_frames,
            "compile_policy": config.compile,
            "storing_device": config.device,
        }
        acting = Terse(self.policy, networks)
        collector: Any
        if workers := config.num_workers:
            make = partial(self._source.batch, config.num_envs // workers, config.device)
            collector = MultiSyncCollector(
                make, acting, num_workers=workers, cat_results=0, **options
            )
        else:
            collector = Collector(
                self._source.batch(config.num_envs, config.device), acting, **options
            )
        collector.set_seed(config.seed)
        return collector, self._learn, {"learner": self.learner, "episodes": self._episodes}

    def _learn(self, batch: TensorDictBase) -> dict[str, Any]:
        config, entries = self.config, leaves(batch)
        ended, real = self._step_layout.finished(entries, 2, ("next",)), entries.get(MASK)
        rewards = [entries["next", *path] for path in self._step_layout.rewards]
        self._episodes.add(mean_reward(rewards, batch.shape), ended, real)

        group = self._optimizer.param_groups[0]
        if config.anneal_lr:
            group["lr"] = config.lr * (1 - (self.frames - batch.numel()) / config.total_frames)
        prepared = batch.copy()
        for team in self._teams:
            team.prepare(prepared, entries, ended, real)
        metrics = self.learner.fit(
            prepared.select(*self._needed, strict=False),
            epochs=config.epochs,
            minibatch_size=config.minibatch_size,
        )
        if self.frames < config.total_frames:  # the final policy keeps the scale that it learned on
            for team in self._teams:
                team.observe(entries, real)
        self.collector.update_policy_weights_()
        return {**self._episodes.metrics(), **metrics, "lr": group["lr"]}


def _fitted(config: PPOConfig, defaults: dict[str, Any], env: EnvBase) -> PPOConfig:
    """Apply `defaults`, bend those that do not divide, and refuse chosen sizes that do not."""
    chosen, first = config.model_fields_set, config._with_defaults(defaults)
    envs, frames, workers = first.num_envs, first.frames_per_batch, first.num_workers or 1
    if "num_envs" not in chosen:
        envs = -(-envs // workers) * workers
        while "frames_per_batch" in chosen and frames % envs and envs > workers:
            envs -= workers
    if "frames_per_batch" not in chosen:
        frames = max(frames, 32 * envs, first.minibatch_size)
        frames = -(-frames // envs) * envs
    minibatch = first.minibatch_size
    if "minibatch_size" not in chosen:
        minibatch = -(-frames // min(max(round(frames / minibatch), 1), 32))
    for name, size, of, count in (
        ("num_envs", envs, "num_workers", workers),
        ("frames_per_batch", frames, "num_envs", envs),
    ):
        if size % count:
            raise UsageError(f"{name}={size} must be a multiple of {of}={count}")
    if minibatch > frames:
        raise UsageError(f"minibatch_size={minibatch} cannot exceed frames_per_batch={frames}")
    specs = [spec for spec in env._step_layout.observations.values() if spec.dtype is not None]
    size = (
        2
        * frames
        * sum(s.shape.numel() * s.dtype.itemsize for s in specs)
        // env.batch_size.numel()
    )
    if size > _MAX_BATCH_BYTES:
        raise UsageError(
            f"frames_per_batch={frames} needs {size / 2**30:.0f} GiB a batch; the limit is 32"
        )
    return first._updated(
        {"num_envs": envs, "frames_per_batch": frames, "minibatch_size": minibatch}
    )


def _compiling_pays(config: PPOConfig) -> bool:
    """Whether capture saves more than a first compilation takes, by typical CPU timings."""
    updates = config.total_frames * config.epochs / config.minibatch_size
    policy_calls = config.total_frames / config.num_envs
    return updates * 1.4e-3 + policy_calls * 1.3e-4 > 45


def _networks(config: PPOConfig, env: EnvBase) -> list[ActorCritic]:
    options = (config.hidden, config.normalize_observations, config.share_params)
    return [ActorCritic(team, *options) for team in teams_of(env)]


def _policy_of(networks: list[ActorCritic]) -> nn.Module:
    actors = [own.actor for own in networks]
    return actors[0] if len(actors) == 1 else TensorDictSequential(*actors)


class _TeamLoss(nn.Module):
    """The loss of one team, with what turns its rewards into advantages."""

    def __init__(self, networks: ActorCritic, config: PPOConfig) -> None:
        super().__init__()
        self.team = team = networks.team
        self.features, self.critic = networks.features, networks.critic
        keys = {name: team.key(name) for name in ("advantage", "value_target")}
        keys["value"] = team.key("state_value")
        self.loss = ClipPPOLoss(
            networks.actor,
            networks.value_head,
            clip_epsilon=config.clip_epsilon,
            entropy_coeff=config.entropy_coeff,
            critic_coeff=config.critic_coeff,
            loss_critic_type="l2",
            normalize_advantage=True,
        ).set_keys(**keys)
        flags = {name: (*team.flags, name) for name in ("done", "terminated")}
        self.gae = GAE(gamma=config.gamma, lmbda=config.lmbda, value_network=None)
        self.gae.set_keys(reward=team.key("_reward"), **keys, **flags)
        self.shape = (config.num_envs, *([team.agents] if team.agents else []), 1)
        self.scaler = ReturnScaler(self.shape, config.gamma) if config.normalize_rewards else None
        actor = networks.actor
        self.in_keys = [
            *actor.in_keys,
            *actor.log_prob_keys,
            *keys.values(),
            team.key("mask"),
            MASK,
        ]
        self.in_keys += [
            (*path[:-1], path[-1] + end) for path in team.actions for end in ("", "_pre_tanh")
        ]

    @torch.no_grad()
    def prepare(
        self, batch: TensorDictBase, entries: Any, ended: Tensor, real: Tensor | None
    ) -> None:
        """Write this team's advantages into `batch`."""
        reward = entries["next", *self.team.reward].float()
        reward = reward.reshape(*batch.shape, -1, *self.shape[2:]).expand(
            *batch.shape, *self.shape[1:]
        )
        if self.scaler is not None:
            reward = self.scaler(reward, ended, self._acting(entries, real))
        # A step's next value is the following step's own, except at the end of an episode or batch.
        ends, key = ended.clone(), self.team.key("state_value")
        ends[:, -1] = True
        value = self.critic(batch.select(*self.critic.in_keys)).get(key)
        next_value = value.roll(-1, 1)
        next_value[ends] = self.critic(batch.get("next").select(*self.critic.in_keys)[ends]).get(
            key
        )
        batch.set(key, value).set(("next", key), next_value)
        self.gae(batch.set(("next", self.team.key("_reward")), reward))

    def observe(self, entries: Any, real: Tensor | None) -> None:
        self.features.observe(entries, self._acting(entries, real))

    def _acting(self, entries: Any, real: Tensor | None) -> Tensor | None:
        present = entries.get((*self.team.group, "mask")) if self.team.agents else None
        if present is None or real is None:
            return real if present is None else present
        return present & align(real, present)


class _Together(nn.Module):
    """The mean of the teams' losses."""

    def __init__(self, teams: list[_TeamLoss]) -> None:
        super().__init__()
        self.teams: Any = nn.ModuleList(teams)

    def forward(self, batch: TensorDictBase) -> Any:
        first, *rest = (team.loss(batch) for team in self.teams)
        if not rest:
            return first
        return {
            name: sum((out[name] for out in rest), x) / len(self.teams) for name, x in first.items()
        }
