"""Actors and critics that fit an env."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn

from canter._errors import UsageError
from canter._keys import Key, Path, as_key, show
from canter.data import NonTensor
from canter.envs import EnvBase
from canter.envs._layout import LOST
from canter.modules import MLP, MultiAgentMLP, ProbabilisticActor, ValueOperator
from canter.trainers._features import Features, is_image
from canter.trainers._heads import Heads


@dataclass
class Team:
    """The specs, without batch dimensions, of one agent or of one group of alike agents."""

    group: Path  # () for a lone agent
    agents: int | None
    observations: dict[Path, Any]
    actions: dict[Path, Any]
    masks: dict[Path, Path]
    reward: Path
    flags: Path  # the group that holds its done flags

    def key(self, name: str) -> Key:
        return as_key((*self.group, name))

    @property
    def lead(self) -> int:
        return int(self.agents is not None)

    @property
    def sees_images(self) -> bool:
        return any(is_image(spec, spec.shape[self.lead :]) for spec in self.observations.values())


def teams_of(env: EnvBase) -> list[Team]:
    layout, first = env._step_layout, (0,) * len(env.batch_size)
    if not layout.actions:
        raise UsageError("the env has no action_spec")

    def group_of(path: Path) -> Path:
        return next((path[:n] for n in range(len(path)) if path[:n] in layout.groups), ())

    teams = []
    for group in dict.fromkeys(map(group_of, layout.actions)):
        if len(layout.groups.get(group, ())) > 1:
            raise UsageError(f"the group {show(group)} must have one dimension of agents, not more")
        hidden = {*env._action_masks.values(), LOST, *([(*group, "mask")] if group else [])}
        observations, actions = (
            {
                path: spec[first].to("cpu")
                for path, spec in specs.items()
                if not group or group_of(path) == group
            }
            for specs in (layout.observations, layout.actions)
        )
        seen = {
            p: s
            for p, s in observations.items()
            if p not in hidden and not isinstance(s, NonTensor)
        }
        if not seen:
            raise UsageError("the env has no observation that a network can read")
        rewards = [path for path in layout.rewards if group_of(path) == group]
        rewards = rewards or [path for path in layout.rewards if not group_of(path)]
        agents = layout.groups[group][0] if group else None
        sizes = [layout.rewards[path][first].shape.numel() for path in rewards]
        if sizes not in ([1], [agents]):
            raise UsageError(
                f"a recipe needs one reward for each agent, but the env has {env.full_reward_spec}"
            )
        flags = group if group in layout.flag_groups else layout.ends[0][:-1]
        masks = {path: mask for path, mask in env._action_masks.items() if path in actions}
        teams.append(
            Team(
                group,
                agents,
                seen,
                actions if group else {p: s for p, s in actions.items() if not group_of(p)},
                masks,
                rewards[0],
                flags,
            )
        )
    return teams


class _Policy(nn.Module):
    """The policy's network. It holds the heads, so that their parameters are the policy's."""

    def __init__(self, net: nn.Module, heads: Heads) -> None:
        super().__init__()
        self.net, self.heads = net, heads

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return self.net(features)


class ActorCritic:
    """Separate MLPs for the policy and the value, on shared features."""

    def __init__(self, team: Team, hidden: tuple[int, ...], normalize: bool, share: bool) -> None:
        self.team = team
        self.features = Features(team.observations, team.lead, normalize)
        heads = Heads(team.actions, team.lead)

        def network(outputs: int, gain: float, centralized: bool) -> nn.Module:
            if team.agents is None:
                return _initialized(MLP(self.features.size, outputs, num_cells=hidden), gain)
            net = MultiAgentMLP(
                self.features.size,
                outputs,
                team.agents,
                centralized=centralized,
                share_params=share,
                num_cells=hidden,
            )
            for own in net.networks:
                _initialized(own, gain)
            return net

        _initialized(self.features, math.sqrt(2))
        features, output = team.key("_features"), team.key("_output")
        self.scratch = [features, output]
        encoder = TensorDictModule(
            self.features, [as_key(p) for p in team.observations], [features]
        )
        policy = _Policy(network(sum(heads.sizes), 0.01, False), heads)
        masks = {f"mask_{i}": team.masks[p] for i, p in enumerate(team.actions) if p in team.masks}
        self.actor = ProbabilisticActor(
            TensorDictSequential(encoder, TensorDictModule(policy, [features], [output])),
            {"output": output, **masks},
            heads.keys,
            distribution_class=heads.forward,
            return_log_prob=True,
        )
        self.value_head = ValueOperator(
            network(1, 1.0, False), [features], [team.key("state_value")]
        )
        self.critic = TensorDictSequential(encoder, self.value_head)


class Terse(nn.Module):
    """A policy that keeps its inner results out of the collected data."""

    def __init__(self, policy: nn.Module, networks: list[ActorCritic]) -> None:
        super().__init__()
        self.policy, self.scratch = policy, [key for own in networks for key in own.scratch]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        out = self.policy(tensordict)
        for key in self.scratch:
            out.del_(key)
        return out


def _initialized(net: nn.Module, last_gain: float) -> nn.Module:
    """Orthogonal weights. A small last layer starts the policy near uniform."""
    layers = [module for module in net.modules() if isinstance(module, nn.Linear | nn.Conv2d)]
    for layer in layers:
        nn.init.orthogonal_(layer.weight, last_gain if layer is layers[-1] else math.sqrt(2))
        nn.init.zeros_(layer.bias)  # type: ignore[arg-type]
    return net
