"""Soft actor-critic, with a learned temperature (Haarnoja et al. 2019)."""

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from canter.data.specs import TensorSpec
from canter.data.specs.base import Device
from canter.objectives._equations import soft_value
from canter.objectives._networks import Critics, Network
from canter.objectives._off_policy import Errors, Term
from canter.objectives._soft import SoftLoss, draw, skip_draw
from canter.objectives.discrete_sac import DiscreteSACLoss  # noqa: F401 (TorchRL has it here)


class SACLoss(SoftLoss):
    """`loss_actor`, `loss_qvalue` and `loss_alpha`, for continuous actions.

    `target_entropy="auto"` is minus the size of an action, from `action_spec` or the actor's spec.
    The largest absolute error of the critics is added to the batch as `"td_error"`.

    >>> from tensordict.nn import TensorDictModule
    >>> from torch import nn
    >>> from canter.envs import GymEnv
    >>> from canter.modules import MLP, NormalParamExtractor, ProbabilisticActor
    >>> from canter.modules import TanhNormal, ValueOperator
    >>> from canter.objectives import SACLoss
    >>> net = nn.Sequential(MLP(3, 2), NormalParamExtractor())
    >>> net = TensorDictModule(net, ["observation"], ["loc", "scale"])
    >>> actor = ProbabilisticActor(net, ["loc", "scale"], distribution_class=TanhNormal)
    >>> critic = ValueOperator(MLP(4, 1), ["observation", "action"])
    >>> list(SACLoss(actor, critic, target_entropy=-1)(GymEnv("Pendulum-v1").rollout(5)).keys())
    ['loss_actor', 'loss_qvalue', 'loss_alpha', 'alpha', 'entropy']
    """

    _td_error_power = 1

    def __init__(
        self,
        actor_network: Network,
        qvalue_network: Critics,
        value_network: None = None,
        *,
        num_qvalue_nets: int = 2,
        loss_function: str = "smooth_l1",
        alpha_init: float = 1.0,
        min_alpha: float | None = None,
        max_alpha: float | None = None,
        action_spec: TensorSpec | None = None,
        fixed_alpha: bool = False,
        target_entropy: float | str = "auto",
        delay_actor: bool = False,
        delay_qvalue: bool = True,
        separate_losses: bool = False,
        reduction: str | None = None,
        use_prioritized_weights: bool | str = "auto",
        device: Device = None,
    ) -> None:
        super().__init__(loss_function, reduction, use_prioritized_weights)
        if value_network is not None:
            raise TypeError("SACLoss is the later form of SAC, which has no value_network")
        self._set_networks(actor_network, qvalue_network, num_qvalue_nets, separate_losses)
        self._set_alpha(alpha_init, min_alpha, max_alpha, fixed_alpha)
        self._set_target_entropy(target_entropy, action_spec)
        self.delay_actor, self.delay_qvalue = delay_actor, delay_qvalue
        self._make_targets(actor_network=delay_actor, qvalue_network=delay_qvalue)
        self._finish(device)

    def forward(self, tensordict: TensorDictBase) -> TensorDict:
        batch = self._filled(tensordict)
        action, log_prob = self._policy(self._dist(self.actor_network, batch), batch)
        out = {
            "loss_actor": self._actor(action, log_prob, batch),
            "loss_qvalue": self._critics(batch, tensordict, alone=False),
            "loss_alpha": self._temperature(log_prob, batch),
            "alpha": self.alpha,
            "entropy": -self._average(log_prob, batch),
        }
        return self._output(out, tensordict)

    def loss_qvalue(self, tensordict: TensorDictBase) -> Tensor:
        return self._critics(self._filled(tensordict), tensordict, alone=True)

    def qvalue_v2_loss(self, tensordict: TensorDictBase) -> Term:
        """`loss_qvalue`, and `"td_error"` in a dict."""
        term = self._critics(self._filled(tensordict), errors := Errors(), alone=True)
        return term, errors.largest()

    def _critics(self, batch: TensorDictBase, out: TensorDictBase | Errors, alone: bool) -> Tensor:
        """The soft Bellman error (eq. 5)."""
        with torch.no_grad(), self._as_targets("actor_network", "qvalue_network"):
            next_batch = self._following(batch)
            dist = self._dist(self._target("actor_network"), next_batch)
            if alone:
                skip_draw(dist)
            action, log_prob = draw(dist)
            next_q = self._q(self._target("qvalue_network"), next_batch, action).amin(0)
            target = self._returns(batch, soft_value(next_q, log_prob, self.alpha))
        q = self._stored_q(self.qvalue_network, batch)
        return self._bellman(q, target, batch, out)
