"""The on-policy loop: collect a batch, estimate its advantages, learn from it, and drop it."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar

import torch
from pydantic import Field
from tensordict import TensorDictBase
from torch import Tensor, nn

from canter import _ranks
from canter._errors import UsageError
from canter._keys import MASK, Leaves, align, leaves
from canter.envs import EnvBase
from canter.modules import set_recurrent_mode
from canter.objectives import LossModule, PPOLoss
from canter.objectives.value import GAE
from canter.trainers._config.base import Count
from canter.trainers._episodes import ReturnScaler
from canter.trainers._loops.agent import (
    Agent,
    AgentConfig,
    Memory,
    check_minibatch,
    rounded_up,
    sequence_steps,
    with_sizes,
)
from canter.trainers._loops.lag import LaggedGAE, truncated_ratio
from canter.trainers._loops.on_ray import OnRay
from canter.trainers._loops.shares import share
from canter.trainers._loops.values import Values
from canter.trainers._networks.actor_critic import ActorCritic, Terse, policy_of
from canter.trainers._networks.pieces import resting
from canter.trainers._networks.teams import refuse_names, teams_of
from canter.trainers.learner import Learner


class OnPolicyConfig(OnRay, Memory, AgentConfig):
    frames_per_batch: Count = Field(1024, ge=1, le=2**26)
    """Frames that are collected between updates, by all envs together."""
    normalize_rewards: bool = True
    """Divide rewards by the deviation of the discounted return. Reported returns stay raw."""
    share_params: bool = True
    """Whether the agents of a group use one network, or one each."""


class OnPolicy(Agent):
    """A subclass gives `_loss_of`. Without `epochs` in its config, a batch makes one update."""

    _update_seconds = 2.5e-3
    _least_steps: ClassVar[int]  # from each env in a batch, unless the user chooses its size
    _defaults: ClassVar[Mapping[str, Mapping[str, Any]]]  # by kind of env; later ones win

    def _loss_of(self, actor: nn.Module, critic: nn.Module) -> LossModule:
        raise NotImplementedError

    @classmethod
    def _settle(cls, config: Any, env: EnvBase) -> Any:
        teams = teams_of(env)
        for team in teams:
            refuse_names(team, ("advantage", "value_target"))
        actions = [spec for team in teams for spec in team.actions.values()]
        kinds = {
            "continuous": any(spec.dtype.is_floating_point for spec in actions),
            "agents": any(team.agents for team in teams),
            "images": any(team.sees_images for team in teams),
        }
        defaults = {
            k: v for kind, own in cls._defaults.items() if kinds[kind] for k, v in own.items()
        }
        if kinds["images"]:
            defaults |= {"hidden": ()}
        chosen, unit = config.model_fields_set, sequence_steps(config) or 1
        if "minibatch_size" in chosen and "frames_per_batch" not in chosen:
            usual = config._with_defaults(defaults).frames_per_batch
            defaults["frames_per_batch"] = max(usual, config.minibatch_size)
        config = with_sizes(config, defaults, env, cls._least_steps, unit)
        frames = config.frames_per_batch
        epochs, minibatch = _passes(config)
        if hasattr(config, "minibatch_size") and "minibatch_size" not in chosen:
            count = min(max(round(frames / minibatch), 1), 32)
            minibatch = rounded_up(-(-frames // count), unit * _ranks.count())
            config = config._updated({"minibatch_size": minibatch})
        if minibatch > frames:
            raise UsageError(f"minibatch_size={minibatch} cannot exceed frames_per_batch={frames}")
        check_minibatch(minibatch, unit)
        return cls._decided(config, config.total_frames * epochs / minibatch)

    @classmethod
    def _make_policy(cls, config: Any, env: EnvBase) -> nn.Module:
        return policy_of([ActorCritic(team, config) for team in teams_of(env)])

    def _assemble(self, env: EnvBase) -> tuple[Any, Callable[[Any], Any], Mapping[str, Any]]:
        config = self.config
        networks = [ActorCritic(team, config) for team in teams_of(env)]
        self.policy = policy_of(networks)
        self._teams = [
            _TeamLoss(own, self._loss_of(own.actor, own.value_head), config) for own in networks
        ]
        loss = _Together(self._teams).to(config.device)
        kinds = {type(module).__name__ for module in resting(loss)}
        if idle := sorted(kind for kind in kinds if "Dropout" in kind or "BatchNorm" in kind):
            warnings.warn(
                f"your {idle[0]} stays in eval mode, since an on-policy update must score actions "
                "as the policy that chose them did",
                stacklevel=3,
            )
        small = config.compile and not config.recurrent and config.encoder is None
        self._values = [
            Values(own.critic, own.team.key("state_value"), small and not own.team.sees_images)
            for own in networks
        ]
        self._needed = [key for team in self._teams for key in team.in_keys]
        self.learner = Learner(
            loss,
            self._adam(loss.parameters(), eps=1e-5),
            max_grad_norm=config.max_grad_norm,
            compile=config.compile,
        )
        collector = self._new_collector(env, Terse(self.policy, networks))
        return collector, self._learn, {"learner": self.learner, "episodes": self._episodes}

    def _learn(self, batch: TensorDictBase) -> dict[str, Any]:
        config, entries = self.config, leaves(batch)
        ended, real = self._step_layout.finished(entries, 2, ("next",)), entries.get(MASK)
        lr, prepared, steps = self._set_lr(), batch.copy(), sequence_steps(config)
        for team, values in zip(self._teams, self._values, strict=True):
            team.prepare(values, prepared, entries, ended, real)
        if steps and "is_init" not in prepared:
            prepared.set("is_init", ended.roll(1, 1).unsqueeze(-1))
        if config.loss is None:  # the user's may read any tensor
            prepared = prepared.select(*self._needed, strict=False)
        else:
            prepared = prepared.filter_non_tensor_data()
        metrics = self._fit(prepared)
        with self._observing():
            for team in self._teams:
                team.observe(entries, real)
        self._pool_statistics()
        self.collector.update_policy_weights_()
        return {**self._episodes.metrics(), **metrics, "lr": lr}

    def _fit(self, batch: TensorDictBase) -> Any:
        (epochs, minibatch), steps = _passes(self.config), sequence_steps(self.config)
        return self.learner.fit(
            batch, epochs=epochs, minibatch_size=share(minibatch), sequence_length=steps
        )


def _passes(config: Any) -> tuple[int, int]:
    """The passes over a batch, and the frames in each update."""
    return getattr(config, "epochs", 1), getattr(config, "minibatch_size", config.frames_per_batch)


class _TeamLoss(nn.Module):
    """The loss of one team, with what turns its rewards into advantages."""

    def __init__(self, networks: ActorCritic, loss: LossModule, config: Any) -> None:
        super().__init__()
        self.team = team = networks.team
        self.features, self.critic = networks.features, networks.critic
        keys = {name: team.key(name) for name in ("advantage", "value_target")}
        keys["value"] = team.key("state_value")
        own = vars(loss.tensor_keys)
        self.loss = loss.set_keys(**{name: key for name, key in keys.items() if name in own})
        flags = {name: (*team.flags, name) for name in ("done", "terminated")}
        lmbda = getattr(config, "lmbda", 1.0)
        self.gae = GAE(gamma=config.gamma, lmbda=lmbda, value_network=None)
        if config.ray.max_lag:
            self.gae = LaggedGAE(config.gamma, lmbda, isinstance(loss, PPOLoss))
        self.gae._trusts_order = True
        self.gae.set_keys(reward=team.key("_reward"), **keys, **flags)
        self.shape = (share(config.num_envs), *([team.agents] if team.agents else []), 1)
        self.scaler = ReturnScaler(self.shape, config.gamma) if config.normalize_rewards else None
        actor = networks.actor
        self._rho_of = partial(truncated_ratio, actor)
        actions = [
            (*path[:-1], path[-1] + end) for path in team.actions for end in ("", "_pre_tanh")
        ]
        self.in_keys = [*actor.in_keys, *actions, *actor.log_prob_keys, *keys.values()]
        self.in_keys += [team.key("mask"), MASK]

    @torch.no_grad()
    @set_recurrent_mode(False)  # each step from the state that it was collected with
    def prepare(
        self,
        values: Values,
        batch: TensorDictBase,
        entries: Leaves,
        ended: Tensor,
        real: Tensor | None,
    ) -> None:
        """Write this team's advantages into `batch`."""
        reward = entries["next", *self.team.reward].float()
        reward = reward.reshape(*batch.shape, -1, *self.shape[2:]).expand(
            *batch.shape, *self.shape[1:]
        )
        if self.scaler is not None:
            reward = self.scaler(reward, ended, self._acting(entries, real))
        value, next_value = values(batch, entries, ended)
        batch.set(values.key, value).set(("next", values.key), next_value)
        if isinstance(self.gae, LaggedGAE):
            self.gae.rho = self._rho_of(batch, reward.shape)
        self.gae(batch.set(("next", self.team.key("_reward")), reward))

    def observe(self, entries: Leaves, real: Tensor | None) -> None:
        self.features.observe(entries, self._acting(entries, real))

    def _acting(self, entries: Leaves, real: Tensor | None) -> Tensor | None:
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
