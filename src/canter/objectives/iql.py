"""Implicit Q-learning (Kostrikov et al. 2022)."""

import math
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from canter.data.specs.base import Device, TensorSpec
from canter.modules import _sampling
from canter.modules.qvalue import action_space_of
from canter.objectives._base import joint_log_prob, shaped, stochastic
from canter.objectives._equations import (
    expectile_loss,
    weighted_cloning,
)
from canter.objectives._networks import Critics, Network, checked, distribution, read
from canter.objectives._off_policy import Errors, OffPolicyLoss, Term, chosen, column


class IQLLoss(OffPolicyLoss):
    """`loss_value` fits V to an upper expectile of Q, and `loss_qvalue` fits Q to r + gamma V(s').

    `loss_actor` imitates the data's better actions. No critic sees an action outside the data,
    and the actions may be discrete. A higher `temperature` favours the best ones more. The largest
    squared error is added to the batch as `"td_error"`.

    >>> from tensordict.nn import TensorDictModule
    >>> from torch import nn
    >>> from canter.envs import GymEnv
    >>> from canter.modules import MLP, IndependentNormal, NormalParamExtractor
    >>> from canter.modules import ProbabilisticActor, ValueOperator
    >>> from canter.objectives import IQLLoss
    >>> net = nn.Sequential(MLP(3, 2), NormalParamExtractor())
    >>> net = TensorDictModule(net, ["observation"], ["loc", "scale"])
    >>> actor = ProbabilisticActor(net, ["loc", "scale"], distribution_class=IndependentNormal)
    >>> critic = ValueOperator(MLP(4, 1), ["observation", "action"])
    >>> loss = IQLLoss(actor, critic, ValueOperator(MLP(3, 1)), expectile=0.7)
    >>> list(loss(GymEnv("Pendulum-v1").rollout(5)).keys())
    ['loss_actor', 'loss_qvalue', 'loss_value', 'entropy']
    """

    temperature: Tensor
    expectile: Tensor

    def __init__(
        self,
        actor_network: Network,
        qvalue_network: Critics,
        value_network: Network,
        *,
        num_qvalue_nets: int = 2,
        loss_function: str = "smooth_l1",
        temperature: float = 1.0,
        expectile: float = 0.5,
        separate_losses: bool = False,
        reduction: str | None = None,
        use_prioritized_weights: bool | str = "auto",
        device: Device = None,
    ) -> None:
        super().__init__(loss_function, reduction, use_prioritized_weights)
        actor = stochastic(actor_network, "IQLLoss")
        self._set_networks(actor, qvalue_network, num_qvalue_nets, separate_losses)
        self.value_network = checked(value_network, "value_network")
        self._setting("temperature", temperature, 0, math.inf)
        self._setting("expectile", expectile, 0, 1)
        self._make_targets(qvalue_network=True)
        self._finish(device)
        self.set_keys(action=actor.dist_sample_keys[0])

    def forward(self, tensordict: TensorDictBase) -> TensorDict:
        batch = self._filled(tensordict)
        advantage, log_prob = self._advantage(batch), self._log_prob(batch)
        out = {
            "loss_actor": self._actor(log_prob, advantage, batch),
            "loss_qvalue": self._critics(batch, tensordict),
            "loss_value": self._term(expectile_loss(advantage, self.expectile), batch),
            "entropy": -self._average(log_prob, batch),
        }
        return self._output(out, tensordict)

    def loss_actor(self, tensordict: TensorDictBase) -> Tensor:
        batch = self._filled(tensordict)
        with torch.no_grad():
            advantage = self._advantage(batch)
        return self._actor(self._log_prob(batch), advantage, batch)

    def loss_qvalue(self, tensordict: TensorDictBase) -> Tensor:
        return self._critics(self._filled(tensordict), tensordict)

    def loss_value(self, tensordict: TensorDictBase) -> Tensor:
        batch = self._filled(tensordict)
        return self._term(expectile_loss(self._advantage(batch), self.expectile), batch)

    def actor_loss(self, tensordict: TensorDictBase) -> Term:
        """`loss_actor`, and an empty dict."""
        return self.loss_actor(tensordict), {}

    def value_loss(self, tensordict: TensorDictBase) -> Term:
        """`loss_value`, and an empty dict."""
        return self.loss_value(tensordict), {}

    def qvalue_loss(self, tensordict: TensorDictBase) -> Term:
        """`loss_qvalue`, and each critic's `"td_error"` in a dict."""
        return self._critics(self._filled(tensordict), errors := Errors()), {
            "td_error": errors.each
        }

    def _value(self, batch: TensorDictBase) -> Tensor:
        value = read(
            self.value_network, batch, self.tensor_keys.value, stop_gradient=self._actors_only
        )
        return column(value, batch.ndim)

    def _advantage(self, batch: TensorDictBase) -> Tensor:
        """The lowest target critic's Q(s, a), less V(s), to which alone gradients pass."""
        with torch.no_grad():
            q = self._stored_q(self._target("qvalue_network"), batch).amin(0)
        return q - shaped(self._value(batch), q.shape, self.tensor_keys.value)

    def _log_prob(self, batch: TensorDictBase) -> Tensor:
        keys = [self.tensor_keys.action, *self.actor_network.dist_sample_keys[1:]]
        heads = _sampling.heads(distribution(self.actor_network, batch)[0], keys)
        return joint_log_prob(heads, batch)

    def _actor(self, log_prob: Tensor, advantage: Tensor, batch: TensorDictBase) -> Tensor:
        log_prob = shaped(log_prob, advantage.shape, "the action's log-probability")
        return self._term(weighted_cloning(log_prob, advantage, self.temperature), batch)

    def _critics(self, batch: TensorDictBase, out: TensorDictBase | Errors) -> Tensor:
        with torch.no_grad(), self._as_targets("value_network"):
            target = self._returns(batch, self._value(self._following(batch)))
        q = self._stored_q(self.qvalue_network, batch)
        return self._bellman(q, target, batch, out)


class DiscreteIQLLoss(IQLLoss):
    """`IQLLoss` with critics that write a `"state_action_value"` for each of a few actions.

    `action_space` is "categorical" or "one_hot", or follows from the actor's spec. `options` are
    `IQLLoss`'s.

    >>> from tensordict.nn import TensorDictModule
    >>> from torch import nn
    >>> from canter.envs import GymEnv
    >>> from canter.modules import OneHotCategorical, ProbabilisticActor, ValueOperator
    >>> from canter.objectives import DiscreteIQLLoss
    >>> net = TensorDictModule(nn.Linear(4, 2), ["observation"], ["logits"])
    >>> actor = ProbabilisticActor(net, ["logits"], distribution_class=OneHotCategorical)
    >>> critic = TensorDictModule(nn.Linear(4, 2), ["observation"], ["state_action_value"])
    >>> loss = DiscreteIQLLoss(actor, critic, ValueOperator(nn.Linear(4, 1)))
    >>> loss(GymEnv("CartPole-v1").rollout(5))["loss_qvalue"].backward()
    """

    def __init__(
        self,
        actor_network: Network,
        qvalue_network: Critics,
        value_network: Network,
        *,
        action_space: str | TensorSpec | None = None,
        **options: Any,
    ) -> None:
        super().__init__(actor_network, qvalue_network, value_network, **options)
        space = getattr(actor_network, "spec", None) if action_space is None else action_space
        space = "one_hot" if space is None else space
        self.action_space = action_space_of(space, self.tensor_keys.action)

    def _stored_q(self, critic: Network, batch: TensorDictBase) -> Tensor:
        keys = self.tensor_keys
        values = critic.read(batch, keys.state_action_value, stop_gradient=self._actors_only)
        action = _sampling.required(batch, keys.action)
        return chosen(values, action, self.action_space, keys.action, members=1)
