"""An actor and a critic for any of the env's own actions."""

import math

import torch
from tensordict.nn import TensorDictModule, TensorDictModuleBase, TensorDictSequential
from torch import Tensor, nn

from canter.algorithms._configs import OnPolicyConfig
from canter.algorithms._specs import EnvSpecs
from canter.algorithms.networks._heads import Heads
from canter.algorithms.networks._layers import (
    Joined,
    features,
    mlp,
    orthogonal,
    recurrent_layer,
    refuse_too_large,
)
from canter.modules import ProbabilisticActor, ValueOperator


def actor_critic(
    specs: EnvSpecs, config: OnPolicyConfig
) -> tuple[ProbabilisticActor, TensorDictSequential]:
    """For `Rollouts`: two MLPs, on shared features and a shared recurrent layer if there is one.

    The actor writes the actions and their log-probabilities, and the critic `"state_value"`.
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

    def network(outputs: int, gain: float) -> nn.Module:
        def one() -> nn.Module:
            net = mlp(size, outputs, config)
            return net if config.network else orthogonal(net, gain)

        return Joined(_OneEach(one() for _ in range(separate)) if separate else one())

    heads, output = Heads(specs.actions, specs.agent_dims, specs.action_masks), specs.key("_output")
    policy = network(sum(heads.sizes), 0.01)
    policy.heads = heads  # so that their parameters are the policy's
    actor = ProbabilisticActor(
        TensorDictSequential(trunk, TensorDictModule(policy, reads, [output])),
        {"output": output, **heads.mask_keys},
        heads.keys,
        distribution_class=heads.forward,
        return_log_prob=True,
    )
    value = ValueOperator(network(1, 1.0), reads, [specs.key("state_value")])
    return actor, TensorDictSequential(trunk, value)


class _OneEach(nn.ModuleList):
    """A network for each agent."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.stack([net(own) for net, own in zip(self, x.unbind(-2), strict=True)], -2)
