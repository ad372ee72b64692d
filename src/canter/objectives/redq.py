"""Randomised ensembled double Q-learning (Chen et al. 2021)."""

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from canter._errors import UsageError
from canter.data.specs import TensorSpec
from canter.data.specs.base import Device
from canter.objectives._equations import (
    soft_value,
    temperature_loss,
)
from canter.objectives._networks import Critics, Network
from canter.objectives._soft import SoftLoss, draw, skip_draw


class REDQLoss(SoftLoss):
    """SAC with many critics. The actor follows their mean, and `loss_qvalue` is their mean too.

    Each target is the lowest of `sub_sample_len` target critics, drawn anew at each call. For many
    critic updates to each of the actor's, put the actor's terms in a `Phase` with `every=20`. The
    largest squared error is added to the batch as `"td_error"`.

    >>> from tensordict.nn import TensorDictModule
    >>> from torch import nn
    >>> from canter.envs import GymEnv
    >>> from canter.modules import MLP, NormalParamExtractor, ProbabilisticActor
    >>> from canter.modules import TanhNormal, ValueOperator
    >>> from canter.objectives import REDQLoss
    >>> net = nn.Sequential(MLP(3, 2), NormalParamExtractor())
    >>> net = TensorDictModule(net, ["observation"], ["loc", "scale"])
    >>> actor = ProbabilisticActor(net, ["loc", "scale"], distribution_class=TanhNormal)
    >>> critic = ValueOperator(MLP(4, 1), ["observation", "action"])
    >>> loss = REDQLoss(actor, critic, target_entropy=-1)
    >>> loss.loss_qvalue(GymEnv("Pendulum-v1").rollout(5)).backward()
    """

    def __init__(
        self,
        actor_network: Network,
        qvalue_network: Critics,
        *,
        num_qvalue_nets: int = 10,
        sub_sample_len: int = 2,
        loss_function: str = "smooth_l1",
        alpha_init: float = 1.0,
        min_alpha: float | None = 0.1,
        max_alpha: float | None = 10.0,
        action_spec: TensorSpec | None = None,
        fixed_alpha: bool = False,
        target_entropy: float | str = "auto",
        delay_qvalue: bool = True,
        separate_losses: bool = False,
        reduction: str | None = None,
        use_prioritized_weights: bool | str = "auto",
        device: Device = None,
    ) -> None:
        super().__init__(loss_function, reduction, use_prioritized_weights)
        self._set_networks(actor_network, qvalue_network, num_qvalue_nets, separate_losses)
        if not 1 <= sub_sample_len <= num_qvalue_nets:
            raise UsageError(f"sub_sample_len must be from 1 to {num_qvalue_nets}")
        self._set_alpha(alpha_init, min_alpha, max_alpha, fixed_alpha)
        self._set_target_entropy(target_entropy, action_spec)
        self.sub_sample_len, self.delay_qvalue = sub_sample_len, delay_qvalue
        self._make_targets(qvalue_network=delay_qvalue)
        self._finish(device)

    def forward(self, tensordict: TensorDictBase) -> TensorDict:
        batch = self._filled(tensordict)
        action, log_prob = self._policy(self._dist(self.actor_network, batch), batch)
        out, metrics = {}, {"action_log_prob_actor": log_prob}
        out["loss_actor"], metrics["state_action_value_actor"] = self._mean(action, log_prob, batch)
        critics = self._critics(batch, tensordict, alone=False)
        out["loss_qvalue"], metrics["next.state_value"], metrics["target_value"] = critics
        out["loss_alpha"] = self._temperature(log_prob, batch)
        out |= self._averages(metrics, batch)
        out |= {"alpha": self.alpha, "entropy": -out["action_log_prob_actor"]}
        return self._output(out, tensordict)

    def loss_qvalue(self, tensordict: TensorDictBase) -> Tensor:
        return self._critics(self._filled(tensordict), tensordict, alone=True)[0]

    def _actor(self, action: Tensor, log_prob: Tensor, batch: TensorDictBase) -> Tensor:
        return self._mean(action, log_prob, batch)[0]

    def _mean(
        self, action: Tensor, log_prob: Tensor, batch: TensorDictBase
    ) -> tuple[Tensor, Tensor]:
        """The actor's term, and the critics' mean."""
        q = self._q(self.qvalue_network, batch, action, stop_gradient=True).mean(0)
        return self._term(-soft_value(q, log_prob, self.alpha), batch), q

    def _temperature(
        self, log_prob: Tensor, batch: TensorDictBase, target: Tensor | None = None
    ) -> Tensor:
        alpha = self._bounded_log_alpha().exp() * (not self.fixed_alpha)
        return self._term(temperature_loss(alpha, log_prob, self.target_entropy), batch)

    def _critics(
        self, batch: TensorDictBase, out: TensorDictBase, alone: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The term, the next step's soft value, and the target."""
        with torch.no_grad(), self._as_targets("actor_network", "qvalue_network"):
            next_batch = self._following(batch)
            dist = self._dist(self.actor_network, next_batch)
            if alone:
                skip_draw(dist)
            action, log_prob = draw(dist)
            order = torch.rand(self.num_qvalue_nets, device=action.device).argsort()
            few = order[: self.sub_sample_len]
            next_q = self._q(self._target("qvalue_network"), next_batch, action, among=few).amin(0)
            next_q = soft_value(next_q, log_prob, self.alpha)
            target = self._returns(batch, next_q)
        q = self._stored_q(self.qvalue_network, batch)
        return self._bellman(q, target, batch, out) / len(q), next_q, target
