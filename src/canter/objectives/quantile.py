"""Quantile regression deep Q-learning, QR-DQN (Dabney et al. 2018)."""

import dataclasses

import torch
from tensordict import TensorDictBase
from torch import Tensor

from canter._keys import Key
from canter.modules._sampling import required
from canter.modules.distributions import masked
from canter.objectives._equations import quantile_huber_loss
from canter.objectives._networks import eval_mode
from canter.objectives.dqn import DQNLoss


class QuantileDQNLoss(DQNLoss):
    """`DQNLoss` for a network that also writes `"quantiles"`, [..., quantiles, actions].

    Their mean is its `"action_value"`. `"td_error"` is the distance of that from the target's mean.

    >>> from tensordict.nn import TensorDictModule, TensorDictSequential
    >>> from canter.envs import GymEnv
    >>> from canter.modules import MLP, QValueModule
    >>> from canter.objectives import QuantileDQNLoss
    >>> net = TensorDictSequential(
    ...     TensorDictModule(MLP(4, (32, 2)), ["observation"], ["quantiles"]),
    ...     TensorDictModule(lambda x: x.mean(-2), ["quantiles"], ["action_value"]),
    ...     QValueModule("one_hot"))
    >>> QuantileDQNLoss(net)(GymEnv("CartPole-v1").rollout(5))["loss"].backward()
    """

    _td_error_power = 1

    @dataclasses.dataclass
    class _AcceptedKeys(DQNLoss._AcceptedKeys):
        quantiles: Key = "quantiles"

    def loss(self, tensordict: TensorDictBase) -> Tensor:
        batch, key = self._filled(tensordict), self.tensor_keys.quantiles
        with torch.no_grad(), eval_mode(self.value_network):
            next_batch, mask = self._following(batch), self.tensor_keys.action_mask or self._mask
            atoms = self._values(self._target("value_network"), next_batch, key)
            means = (
                self._values(self.value_network, next_batch) if self.double_dqn else atoms.mean(-2)
            )
            best = (means if mask is None else masked(means, required(next_batch, mask))).argmax(-1)
            index = best[..., None, None].expand(*atoms.shape[:-1], 1)
            target = self._atoms_returned(batch, atoms.gather(-1, index)[..., 0])
        each = self._values(self.value_network, batch, key).movedim(-2, 0)
        quantiles = self._chosen(each, batch, members=1)[..., 0].movedim(0, -1)
        error = (quantiles.detach().mean(-1) - target.mean(-1)).abs()
        self._write_errors(error[None], batch, tensordict)
        return self._term(quantile_huber_loss(quantiles, target), batch)
