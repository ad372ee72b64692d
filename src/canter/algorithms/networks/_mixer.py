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

    That is the sum of the values, plus QMIX's mixer with a hidden layer of that `size`, which also
    reads the state. With None it is the sum alone.
    """
    own, agents = specs.key("chosen_action_value"), specs.num_agents or 1
    if size is None:
        return TensorDictModule(VDNMixer(agents), [own], ["chosen_action_value"])
    net = _Residual(specs, config, size, agents)
    return TensorDictModule(net, [own, *specs.state_keys], ["chosen_action_value"])


class _Residual(nn.Module):
    """The sum of the values, plus a `QMixer` that starts small.

    A `QMixer` alone fails in two ways. At first it multiplies each value by about 6, and by another
    factor in each state: the targets' maximum picks up that noise, and the values grow far beyond
    any return. And its ELU is flat for negative returns, so the agents get no gradient from them.
    """

    def __init__(self, specs: EnvSpecs, config: AlgorithmConfig, size: int, agents: int) -> None:
        super().__init__()
        self.features, self.size = state_features(specs, config), size
        self.net = QMixer([self.features.size], size, agents)
        for weight in (*self.net.hyper_b_1.parameters(), *self.net.V[-1].parameters()):
            nn.init.zeros_(weight)

    def forward(self, values: Tensor, *state: Tensor) -> Tensor:
        features = self.features(*state) / math.sqrt(self.features.size)
        return values.sum(-2) + self.net(values / math.sqrt(self.size), features)
