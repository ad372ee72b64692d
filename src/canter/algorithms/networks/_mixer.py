"""The network that makes a team's value of its agents'."""

import math

from tensordict.nn import TensorDictModule
from torch import Tensor, nn

from canter.algorithms._configs import AlgorithmConfig
from canter.algorithms._specs import EnvSpecs
from canter.algorithms.networks._layers import state_features
from canter.modules import QMixer, VDNMixer


def mixer(specs: EnvSpecs, config: AlgorithmConfig, size: int | None) -> TensorDictModule:
    """Reads each agent's `"chosen_action_value"`, and writes the team's at the top of the batch.

    It is QMIX's mixer with a hidden layer of that `size`, which also reads the state. With None
    it is the sum of the values.
    """
    own, agents = specs.key("chosen_action_value"), specs.num_agents or 1
    if size is None:
        return TensorDictModule(VDNMixer(agents), [own], ["chosen_action_value"])
    net = _NearSum(specs, config, size, agents)
    return TensorDictModule(net, [own, *specs.state_keys], ["chosen_action_value"])


class _NearSum(nn.Module):
    """A `QMixer` that starts as the sum of the values, and leaves it no faster than they learn.

    With torch's first weights, each value is multiplied by about 6, and by another factor in each
    state. The targets' maximum picks up that noise, and the values grow far beyond any return.
    """

    def __init__(self, specs: EnvSpecs, config: AlgorithmConfig, size: int, agents: int) -> None:
        super().__init__()
        self.features, self.size = state_features(specs, config), size
        self.net = net = QMixer([self.features.size], size, agents)
        for layer in (net.hyper_w_1, net.hyper_w_final):
            nn.init.ones_(layer.bias)
        for weight in (*net.hyper_b_1.parameters(), *net.V[-1].parameters()):
            nn.init.zeros_(weight)

    def forward(self, values: Tensor, *state: Tensor) -> Tensor:
        features = self.features(*state) / math.sqrt(self.features.size)
        # Each unit has a share of the sum, which keeps it off the flat part of its ELU.
        return self.net(values / math.sqrt(self.size), features) / math.sqrt(self.size)
