"""Q-learning for a team, through a mixer of its agents' values (Rashid et al. 2018)."""

import dataclasses
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from canter._keys import Key, align
from canter.objectives._networks import Network, checked, read
from canter.objectives._off_policy import column
from canter.objectives.dqn import DQNLoss


class QMixerLoss(DQNLoss):
    """`DQNLoss` on the team's value, which `mixer_network` makes of each agent's chosen value.

    The reward and the flags are the team's, one for each row. An agent that a boolean `"mask"`
    beside its action leaves out has the value 0. `options` are `DQNLoss`'s.

    >>> from tensordict.nn import TensorDictModule as Module
    >>> from torch import nn
    >>> from canter.envs import VmasEnv
    >>> from canter.modules import QValueActor, VDNMixer
    >>> from canter.objectives import QMixerLoss
    >>> keys = [("agents", name) for name in ("action", "action_value", "chosen_action_value")]
    >>> net = QValueActor(
    ...     nn.LazyLinear(9), in_keys=[("agents", "observation")], action_space="categorical",
    ...     action_key=keys[0], action_value_key=keys[1], chosen_action_value_key=keys[2])
    >>> steps = VmasEnv("balance", num_envs=2, continuous_actions=False).rollout(5, net)
    >>> steps["next", "reward"] = steps["next", "agents", "reward"].mean(-2)
    >>> mixer = Module(VDNMixer(3), [keys[2]], ["chosen_action_value"])
    >>> QMixerLoss(net, mixer)(steps)["loss"].backward()
    """

    @dataclasses.dataclass
    class _AcceptedKeys(DQNLoss._AcceptedKeys):
        action: Key = ("agents", "action")
        action_value: Key = ("agents", "action_value")
        local_value: Key = ("agents", "chosen_action_value")
        global_value: Key = "chosen_action_value"

    def __init__(
        self, local_value_network: Network, mixer_network: Network, **options: Any
    ) -> None:
        super().__init__(local_value_network, **options)
        self.mixer_network = checked(mixer_network, "mixer_network").to(options.get("device"))
        self._make_targets(mixer_network=self.delay_value)

    @property
    def local_value_network(self) -> Network:
        return self.value_network

    @property
    def local_value_network_params(self) -> TensorDictBase:
        return self.value_network_params

    def _mixed(self, mixer: Network, batch: TensorDictBase, values: Tensor) -> Tensor:
        if (present := self._present(batch, values)) is not None:
            values = values.where(align(present, values), 0)
        keys = self.tensor_keys
        return column(read(mixer, batch, keys.global_value, {keys.local_value: values}), batch.ndim)

    def loss(self, tensordict: TensorDictBase) -> Tensor:
        batch = self._filled(tensordict)
        with torch.no_grad(), self._as_targets("mixer_network"):
            next_batch = self._following(batch)
            next_q = self._mixed(self._target("mixer_network"), next_batch, self._best(next_batch))
            target = self._returns(batch, next_q)
        q = self._chosen(self._values(self.value_network, batch), batch)
        return self._bellman(self._mixed(self.mixer_network, batch, q), target, batch, tensordict)
