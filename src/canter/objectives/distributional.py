"""Categorical deep Q-learning, C51 (Bellemare et al. 2017)."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from canter._errors import UsageError
from canter.modules._sampling import required
from canter.modules.distributions import masked
from canter.modules.qvalue import DistributionalQValueModule
from canter.objectives._equations import projected_distribution
from canter.objectives._networks import Network, eval_mode
from canter.objectives.dqn import DQNLoss


class DistributionalDQNLoss(DQNLoss):
    """The cross-entropy of the taken action's distribution of returns and the projected target.

    The network ends in a `DistributionalQValueModule`. With a target network, the trained one picks
    the next action, unless `double_dqn=False`. Each row's cross-entropy is added to the batch as
    `"td_error"`. `options` are `DQNLoss`'s.

    >>> import torch
    >>> from canter.envs import GymEnv
    >>> from canter.modules import MLP, DistributionalQValueActor
    >>> from canter.objectives import DistributionalDQNLoss
    >>> env, support = GymEnv("CartPole-v1"), torch.linspace(0, 100, 51)
    >>> actor = DistributionalQValueActor(MLP(4, (51, 2)), support, spec=env.action_spec)
    >>> DistributionalDQNLoss(actor, gamma=0.99)(env.rollout(5))["loss"].backward()
    """

    _td_error_power = 1
    _is_distributional = True

    def __init__(
        self, value_network: Network, *, gamma: float | None = None, **options: Any
    ) -> None:
        heads = [x for x in value_network.modules() if isinstance(x, DistributionalQValueModule)]
        if not heads:
            raise UsageError("DistributionalDQNLoss needs a DistributionalQValueActor")
        super().__init__(
            value_network, **{"double_dqn": options.get("delay_value", True)} | options
        )
        self._head = heads[:1]  # in a list, so that it is no second submodule
        if gamma is not None:
            self.make_value_estimator(gamma=gamma)

    def loss(self, tensordict: TensorDictBase) -> Tensor:
        batch, (head,) = self._filled(tensordict), self._head
        with torch.no_grad(), eval_mode(self.value_network):
            next_batch, mask = self._following(batch), self.tensor_keys.action_mask or self._mask
            logits = self._values(self._target("value_network"), next_batch)
            chooser = self._values(self.value_network, next_batch) if self.double_dqn else logits
            means = head.means(head.log_probs(chooser))
            best = (means if mask is None else masked(means, required(next_batch, mask))).argmax(-1)
            index = best[..., None, None].expand(*logits.shape[:-1], 1)
            probs = head.log_probs(logits.gather(-1, index))[..., 0].exp()
            atoms = self._atoms_returned(batch, head.support.expand_as(probs))
            # Behind a termination all atoms are the reward, and the next step may be NaN.
            probs = probs.where(atoms[..., :1] != atoms[..., -1:], 1 / len(head.support))
            target = projected_distribution(probs, atoms, head.support)
        logits = self._values(self.value_network, batch).movedim(-2, 0)  # the atoms in front
        taken = self._chosen(logits, batch, members=1).movedim(0, -2)
        entropy = -(target * head.log_probs(taken)[..., 0]).sum(-1, keepdim=True)
        self._write_errors(entropy.detach()[None], batch, tensordict)
        return self._term(entropy, batch)
