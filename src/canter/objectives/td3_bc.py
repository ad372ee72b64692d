"""TD3 with behaviour cloning, for learning from a dataset (Fujimoto and Gu 2021)."""

import math
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor

from canter.modules._sampling import required
from canter.objectives._base import shaped
from canter.objectives._networks import Critics, Network
from canter.objectives._off_policy import Term
from canter.objectives.td3 import TD3Loss


class TD3BCLoss(TD3Loss):
    """`loss_actor` is -lambda Q(s, pi(s)) + (pi(s) - a)^2, for lambda = `alpha` / mean |Q| (eq. 5).

    `options` are `TD3Loss`'s.

    >>> from canter.envs import GymEnv
    >>> from canter.modules import MLP, Actor, ValueOperator
    >>> from canter.objectives import TD3BCLoss
    >>> critic = ValueOperator(MLP(4, 1), ["observation", "action"])
    >>> loss = TD3BCLoss(Actor(MLP(3, 1)), critic, bounds=(-2, 2))
    >>> loss.loss_actor(GymEnv("Pendulum-v1").rollout(5)).backward()
    """

    alpha: Tensor

    def __init__(
        self, actor_network: Network, qvalue_network: Critics, *, alpha: float = 2.5, **options: Any
    ) -> None:
        super().__init__(actor_network, qvalue_network, **options)
        self._setting("alpha", alpha, 0, math.inf)
        self.to(self.policy_noise.device)

    def qvalue_loss(self, tensordict: TensorDictBase) -> Term:
        """`loss_qvalue`, and a dict of its diagnostics."""
        return self.value_loss(tensordict)

    def _actor(self, batch: TensorDictBase) -> Term:
        action, key = self._act(self.actor_network, batch), self.tensor_keys.action
        q = self._q(self.qvalue_network[0], batch, action, stop_gradient=True)
        weight = self.alpha / self._average(q.abs(), batch).clamp(min=1e-8)
        error = action - shaped(required(batch, key).detach(), action.shape, key)
        cloning = error.square().reshape(*q.shape[:-1], -1).mean(-1, keepdim=True)
        metrics = {"state_action_value_actor": q, "bc_loss": cloning, "lmbd": weight.expand_as(q)}
        return self._term(cloning - weight * q, batch), metrics
