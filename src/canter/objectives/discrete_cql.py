"""Conservative Q-learning for a choice among a few actions (Kumar et al. 2020, eq. 4)."""

import math
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from canter.modules._sampling import required
from canter.modules.distributions import masked
from canter.objectives._networks import Network
from canter.objectives._off_policy import Term
from canter.objectives.dqn import DQNLoss


class DiscreteCQLLoss(DQNLoss):
    """`loss_qvalue` is half of `DQNLoss`'s, and `loss_cql` is log sum_b exp Q(s, b) - Q(s, a).

    The sum is over the legal actions, and `min_q_weight` scales that term. `options` are
    `DQNLoss`'s.

    >>> from torch import nn
    >>> from canter.envs import GymEnv
    >>> from canter.modules import QValueActor
    >>> from canter.objectives import DiscreteCQLLoss
    >>> env = GymEnv("CartPole-v1")
    >>> loss = DiscreteCQLLoss(QValueActor(nn.Linear(4, 2), spec=env.action_spec))
    >>> list(loss(env.rollout(5)).keys())
    ['loss_qvalue', 'loss_cql', 'td_error', 'pred_value', 'target_value']
    """

    min_q_weight: Tensor

    def __init__(
        self, value_network: Network, *, min_q_weight: float = 1.0, **options: Any
    ) -> None:
        super().__init__(value_network, **options)
        self._setting("min_q_weight", min_q_weight, 0, math.inf)
        self.to(next(self.parameters()).device)

    def forward(self, tensordict: TensorDictBase) -> TensorDict:
        batch = self._filled(tensordict)
        values = self._values(self.value_network, batch)
        term, metrics = self._critic(values, batch, tensordict)
        out = {"loss_qvalue": term, "loss_cql": self._penalty(values, batch)}
        return self._output(out | metrics, tensordict)

    def loss_qvalue(self, tensordict: TensorDictBase) -> Tensor:
        return self.value_loss(tensordict)[0]

    def loss_cql(self, tensordict: TensorDictBase) -> Tensor:
        batch = self._filled(tensordict)
        return self._penalty(self._values(self.value_network, batch), batch)

    def value_loss(self, tensordict: TensorDictBase) -> Term:
        """`loss_qvalue`, and a dict of its diagnostics."""
        batch = self._filled(tensordict)
        return self._critic(self._values(self.value_network, batch), batch, tensordict)

    def cql_loss(self, tensordict: TensorDictBase) -> Term:
        """`loss_cql`, and an empty dict."""
        return self.loss_cql(tensordict), {}

    def _critic(self, values: Tensor, batch: TensorDictBase, out: TensorDictBase) -> Term:
        with torch.no_grad():
            target = self._returns(batch, self._best(self._following(batch)))
        q = self._chosen(values, batch)
        term = 0.5 * self._bellman(q, target, batch, out)
        errors = out.get(self.tensor_keys.priority)
        metrics = {"td_error": errors, "pred_value": q, "target_value": target}
        return term, self._averages(metrics, batch)

    def _penalty(self, values: Tensor, batch: TensorDictBase) -> Tensor:
        mask = self.tensor_keys.action_mask or self._mask
        legal = values if mask is None else masked(values, required(batch, mask))
        gap = legal.logsumexp(-1, keepdim=True) - self._chosen(values, batch)
        return self._term(self.min_q_weight * gap, batch)
