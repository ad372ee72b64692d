"""The networks of the on-policy recipes."""

import math
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import Tensor, nn

from canter.modules import ProbabilisticActor, ValueOperator
from canter.trainers._networks.heads import Heads
from canter.trainers._networks.pieces import (
    Joined,
    new_features,
    new_memory,
    new_network,
    orthogonal,
)
from canter.trainers._networks.teams import Team


class ActorCritic:
    """Separate networks for the policy and the value, on shared features and a shared memory."""

    def __init__(self, team: Team, config: Any) -> None:
        self.team = team
        self.features = new_features(config, team, config.normalize_observations)
        if config.encoder is None:
            orthogonal(self.features, math.sqrt(2))
        reads, size = [team.key("_features")], self.features.size
        trunk: Any = TensorDictModule(self.features, team.observation_keys, list(reads))
        if memory := new_memory(config, team, size, reads[0], team.key("_memory")):
            trunk = TensorDictSequential(trunk, memory)
            reads, size = [*reads, team.key("_memory")], size + config.recurrent_size

        def network(outputs: int, gain: float) -> nn.Module:
            if team.agents is None or config.share_params:
                return new_network(config, size, outputs, gain)
            return _OneEach(new_network(config, size, outputs, gain) for _ in range(team.agents))

        heads, output = Heads(team.actions, team.lead, team.action_masks), team.key("_output")
        self.scratch = [*reads, output]
        policy = Joined(network(sum(heads.sizes), 0.01))
        policy.heads = heads  # so that their parameters are the policy's
        self.actor = ProbabilisticActor(
            TensorDictSequential(trunk, TensorDictModule(policy, reads, [output])),
            {"output": output, **heads.mask_keys},
            heads.keys,
            distribution_class=heads.forward,
            return_log_prob=True,
        )
        self.value_head = ValueOperator(Joined(network(1, 1.0)), reads, [team.key("state_value")])
        self.critic = TensorDictSequential(trunk, self.value_head)


class _OneEach(nn.ModuleList):
    """A network for each agent."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.stack([net(own) for net, own in zip(self, x.unbind(-2), strict=True)], -2)


def policy_of(networks: list[ActorCritic]) -> nn.Module:
    actors = [own.actor for own in networks]
    return actors[0] if len(actors) == 1 else TensorDictSequential(*actors)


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
