"""An actor and a critic for any of the env's own actions."""

import math

from tensordict.nn import TensorDictModule, TensorDictModuleBase, TensorDictSequential
from torch import Tensor, nn

from canter._errors import UsageError
from canter.algorithms._configs import OnPolicyConfig
from canter.algorithms._specs import EnvSpecs
from canter.algorithms.networks._heads import Heads
from canter.algorithms.networks._layers import (
    Joined,
    OneEach,
    features,
    mlp,
    orthogonal,
    recurrent_layer,
    refuse_too_large,
    state_features,
)
from canter.modules import ProbabilisticActor, ValueOperator


def actor_critic(
    specs: EnvSpecs, config: OnPolicyConfig
) -> tuple[ProbabilisticActor, TensorDictSequential]:
    """For `Rollouts`: two MLPs, on shared features and a shared recurrent layer if there is one.

    The actor writes the actions and their log-probabilities, and the critic `"state_value"`.
    With `central_critic`, the critic reads `specs.state_keys` too.
    """
    encoder = features(specs, config)
    if config.encoder is None:
        orthogonal(encoder, math.sqrt(2))
    reads, size = [specs.key("_features")], encoder.size
    trunk: TensorDictModuleBase = TensorDictModule(encoder, specs.observation_keys, list(reads))
    if memory := recurrent_layer(specs, config, size, reads[0], specs.key("_memory")):
        trunk = TensorDictSequential(trunk, memory)
        reads, size = [*reads, specs.key("_memory")], size + config.recurrent_size
    separate = 0 if config.share_params else specs.num_agents or 0
    refuse_too_large(size, 1, config, networks=2 * max(separate, 1))

    def network(inputs: int, outputs: int, gain: float) -> nn.Module:
        def one() -> nn.Module:
            net = mlp(inputs, outputs, config)
            return net if config.network else orthogonal(net, gain)

        return Joined(OneEach(one() for _ in range(separate)) if separate else one())

    heads, output = Heads(specs.actions, specs.agent_dims, specs.action_masks), specs.key("_output")
    policy = network(size, sum(heads.sizes), 0.01)
    policy.heads = heads  # so that their parameters are the policy's
    actor = ProbabilisticActor(
        TensorDictSequential(trunk, TensorDictModule(policy, reads, [output])),
        {"output": output, **heads.mask_keys},
        heads.keys,
        distribution_class=heads.forward,
        return_log_prob=True,
    )
    parts = [trunk]
    if config.central_critic:
        if specs.num_agents is None:
            raise UsageError("central_critic is for an env with groups of agents")
        state = state_features(specs, config)
        shared = _ForEachAgent(orthogonal(state, math.sqrt(2)), specs.num_agents)
        parts.append(TensorDictModule(shared, specs.state_keys, [specs.key("_state")]))
        reads, size = [*reads, specs.key("_state")], size + state.size
    value = ValueOperator(network(size, 1, 1.0), reads, [specs.key("state_value")])
    return actor, TensorDictSequential(*parts, value)


class _ForEachAgent(nn.Module):
    def __init__(self, features: nn.Module, agents: int) -> None:
        super().__init__()
        self.features, self.agents = features, agents

    def forward(self, *observations: Tensor) -> Tensor:
        x = self.features(*observations).unsqueeze(-2)
        return x.expand(*x.shape[:-2], self.agents, -1)
