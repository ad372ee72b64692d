"""Twin delayed DDPG (Fujimoto et al. 2018)."""

import math
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from canter.data.specs import TensorSpec
from canter.data.specs.base import Device
from canter.modules.actors import action_spec_of, finite_bounds
from canter.objectives._equations import (
    smoothed_action,
)
from canter.objectives._networks import Critics, Network
from canter.objectives._off_policy import OffPolicyLoss, Term


class TD3Loss(OffPolicyLoss):
    """DDPG with a smoothed target action, valued by the lowest of several target critics.

    `loss_actor` follows the first critic. Give `action_spec` or `bounds=(low, high)`. The noise is
    in the action's own units. To delay the actor, put its term in a `Phase` with `every=2`. The
    largest squared error is added to the batch as `"td_error"`.

    >>> from canter.envs import GymEnv
    >>> from canter.modules import MLP, Actor, ValueOperator
    >>> from canter.objectives import TD3Loss
    >>> critic = ValueOperator(MLP(4, 1), ["observation", "action"])
    >>> loss = TD3Loss(Actor(MLP(3, 1)), critic, bounds=(-2, 2))
    >>> loss.loss_qvalue(GymEnv("Pendulum-v1").rollout(5)).backward()
    """

    policy_noise: Tensor
    noise_clip: Tensor
    min_action: Tensor
    max_action: Tensor

    def __init__(
        self,
        actor_network: Network,
        qvalue_network: Critics,
        *,
        action_spec: TensorSpec | None = None,
        bounds: tuple[Any, object] | None = None,
        num_qvalue_nets: int = 2,
        policy_noise: float = 0.2,
        noise_clip: float = 0.5,
        loss_function: str = "smooth_l1",
        delay_actor: bool = True,
        delay_qvalue: bool = True,
        separate_losses: bool = False,
        reduction: str | None = None,
        use_prioritized_weights: bool | str = "auto",
        device: Device = None,
    ) -> None:
        super().__init__(loss_function, reduction, use_prioritized_weights)
        if (action_spec is None) == (bounds is None):
            raise TypeError("give either action_spec or bounds")
        low, high = finite_bounds(action_spec_of(action_spec) if bounds is None else bounds)
        self.register_buffer("min_action", low.clone())
        self.register_buffer("max_action", high.clone())
        self._setting("policy_noise", policy_noise, 0, math.inf)
        self._setting("noise_clip", noise_clip, 0, math.inf)
        self._set_networks(actor_network, qvalue_network, num_qvalue_nets, separate_losses)
        self.delay_actor, self.delay_qvalue = delay_actor, delay_qvalue
        self._make_targets(actor_network=delay_actor, qvalue_network=delay_qvalue)
        self._finish(device)
        self._follow_action_key(self.qvalue_network)

    def forward(self, tensordict: TensorDictBase) -> TensorDict:
        batch = self._filled(tensordict)
        (actor, metrics), (critics, more) = self._actor(batch), self._critics(batch, tensordict)
        out = {"loss_actor": actor, "loss_qvalue": critics} | self._averages(metrics | more, batch)
        return self._output(out, tensordict)

    def loss_actor(self, tensordict: TensorDictBase) -> Tensor:
        return self._actor(self._filled(tensordict))[0]

    def loss_qvalue(self, tensordict: TensorDictBase) -> Tensor:
        return self._critics(self._filled(tensordict), tensordict)[0]

    def actor_loss(self, tensordict: TensorDictBase) -> Term:
        """`loss_actor`, and a dict of its diagnostics."""
        term, metrics = self._actor(batch := self._filled(tensordict))
        return term, self._averages(metrics, batch)

    def value_loss(self, tensordict: TensorDictBase) -> Term:
        """`loss_qvalue`, and a dict of its diagnostics."""
        term, metrics = self._critics(batch := self._filled(tensordict), tensordict)
        return term, self._averages(metrics, batch)

    def _actor(self, batch: TensorDictBase) -> Term:
        q = self._q(
            self.qvalue_network[0], batch, self._act(self.actor_network, batch), stop_gradient=True
        )
        return self._term(-q, batch), {"state_action_value_actor": q}

    def _critics(self, batch: TensorDictBase, out: TensorDictBase) -> Term:
        with torch.no_grad(), self._as_targets("actor_network", "qvalue_network"):
            next_batch = self._following(batch)
            action = self._act(self._target("actor_network"), next_batch)
            bounds = self.min_action.to(action), self.max_action.to(action)
            action = smoothed_action(action, self.policy_noise, self.noise_clip, *bounds)
            next_q = self._q(self._target("qvalue_network"), next_batch, action).amin(0)
            target = self._returns(batch, next_q)
        q = self._stored_q(self.qvalue_network, batch)
        metrics = {
            "pred_value": q.detach().mean(0),
            "next_state_value": next_q,
            "target_value": target,
        }
        return self._bellman(q, target, batch, out), metrics
