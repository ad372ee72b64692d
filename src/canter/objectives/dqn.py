"""Deep Q-learning (Mnih et al. 2015), and its double form (van Hasselt et al. 2016)."""

import dataclasses

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from canter._errors import UsageError
from canter._keys import Key, unchecked
from canter.data.specs import TensorSpec
from canter.data.specs.base import Device
from canter.modules._sampling import required
from canter.modules.qvalue import (
    DistributionalQValueModule,
    QValueActor,
    QValueModule,
    action_space_of,
)
from canter.objectives._equations import (
    greedy_value,
)
from canter.objectives._networks import Network, eval_mode, output, run, steps
from canter.objectives._off_policy import OffPolicyLoss, chosen


class DQNLoss(OffPolicyLoss):
    """The distance of Q(s, a) from r + gamma max Q'(s', .), where Q' is the target network.

    With `double_dqn` the trained network picks the next action, and the target values it. Only
    actions that the network's `action_mask_key` allows under `"next"` are considered. The one term
    is `"loss"`. The squared error is added to the batch as `"td_error"`.

    >>> from torch import nn
    >>> from canter.envs import GymEnv
    >>> from canter.modules import QValueActor
    >>> from canter.objectives import DQNLoss
    >>> env = GymEnv("CartPole-v1")
    >>> loss = DQNLoss(QValueActor(nn.Linear(4, 2), spec=env.action_spec), double_dqn=True)
    >>> loss(env.rollout(5))["loss"].backward()
    """

    _is_distributional = False

    @dataclasses.dataclass
    class _AcceptedKeys(OffPolicyLoss._AcceptedKeys):
        value: Key = "chosen_action_value"
        action_value: Key = "action_value"
        action_mask: Key | None = None  # by default, that of the network's QValueModule

    def __init__(
        self,
        value_network: Network,
        *,
        loss_function: str = "l2",
        delay_value: bool = True,
        double_dqn: bool = False,
        action_space: str | TensorSpec | None = None,
        reduction: str | None = None,
        use_prioritized_weights: bool | str = "auto",
        device: Device = None,
    ) -> None:
        super().__init__(loss_function, reduction, use_prioritized_weights)
        if double_dqn and not delay_value:
            raise UsageError("double_dqn needs a target network: leave delay_value=True")
        if not hasattr(value_network, "in_keys"):
            value_network = QValueActor(value_network, action_space=action_space)
        head = next((m for m in value_network.modules() if isinstance(m, QValueModule)), None)
        if isinstance(head, DistributionalQValueModule) and not self._is_distributional:
            raise UsageError("a network with distributions of returns needs DistributionalDQNLoss")
        if action_space is None and head is None:
            raise UsageError("give an action_space, or a network that ends in a QValueModule")
        self.action_space = action_space_of(
            head.action_space if head and action_space is None else action_space
        )
        self.value_network, self.delay_value = value_network, delay_value
        self.double_dqn, self._mask = double_dqn, head and head.action_mask_key
        self._make_targets(value_network=delay_value)
        self._finish(device)
        if head is not None:
            self.set_keys(action=head.action_key, action_value=head.action_value_key)

    def forward(self, tensordict: TensorDictBase) -> TensorDict:
        return unchecked({"loss": self.loss(tensordict)}, torch.Size())

    def loss(self, tensordict: TensorDictBase) -> Tensor:
        batch = self._filled(tensordict)
        with torch.no_grad():
            target = self._returns(batch, self._best(self._following(batch)))
        q = self._chosen(self._values(self.value_network, batch), batch)
        return self._bellman(q, target, batch, tensordict)

    def _best(self, next_batch: TensorDictBase) -> Tensor:
        """The target network's value of the best legal action."""
        online = self.value_network if self.double_dqn or not self.delay_value else None
        with eval_mode(online):
            next_q = self._values(self._target("value_network"), next_batch)
            chooser = self._values(self.value_network, next_batch) if self.double_dqn else next_q
        mask = self.tensor_keys.action_mask or self._mask
        return greedy_value(next_q, chooser, None if mask is None else required(next_batch, mask))

    def _chosen(self, values: Tensor, batch: TensorDictBase, members: int = 0) -> Tensor:
        key = self.tensor_keys.action
        return chosen(values, required(batch, key), self.action_space, key, members)

    def _values(self, network: Network, batch: TensorDictBase, key: Key | None = None) -> Tensor:
        sequence = []
        for step in steps(network):
            if isinstance(step, QValueModule):
                break
            sequence.append(step)
        return output(network, run(sequence, batch), key or self.tensor_keys.action_value)
