"""CrossQ: SAC with batch normalisation in place of target networks (Bhatt et al. 2024)."""

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from canter._keys import build, groups, leaves
from canter.data.specs import TensorSpec
from canter.data.specs.base import Device
from canter.modules._sampling import required
from canter.objectives._equations import soft_value
from canter.objectives._networks import Critics, Network, batch_statistics
from canter.objectives._off_policy import Errors, Term
from canter.objectives._soft import SoftLoss, draw


class CrossQLoss(SoftLoss):
    """`loss_actor`, `loss_qvalue` and `loss_alpha`, for critics with `BatchRenorm1d` layers.

    This step and the next pass through the critics as one batch, so that both are normalised
    alike. Whatever the networks' modes, each uses the batch's statistics in its own term, and its
    running ones elsewhere. The largest absolute error is added to the batch as `"td_error"`.

    >>> from tensordict.nn import TensorDictModule
    >>> from torch import nn
    >>> from canter.envs import GymEnv
    >>> from canter.modules import MLP, BatchRenorm1d, NormalParamExtractor, ProbabilisticActor
    >>> from canter.modules import TanhNormal, ValueOperator
    >>> from canter.objectives import CrossQLoss
    >>> net = nn.Sequential(MLP(3, 2), NormalParamExtractor())
    >>> net = TensorDictModule(net, ["observation"], ["loc", "scale"])
    >>> actor = ProbabilisticActor(net, ["loc", "scale"], distribution_class=TanhNormal)
    >>> body = MLP(4, 1, 1, 8, norm_class=BatchRenorm1d, norm_kwargs={"num_features": 8})
    >>> loss = CrossQLoss(actor, ValueOperator(body, ["observation", "action"]), target_entropy=-1)
    >>> list(loss(GymEnv("Pendulum-v1").rollout(5)).keys())
    ['loss_qvalue', 'loss_actor', 'loss_alpha', 'alpha', 'entropy']
    """

    _td_error_power = 1

    def __init__(
        self,
        actor_network: Network,
        qvalue_network: Critics,
        *,
        num_qvalue_nets: int = 2,
        loss_function: str = "smooth_l1",
        alpha_init: float = 1.0,
        min_alpha: float | None = None,
        max_alpha: float | None = None,
        action_spec: TensorSpec | None = None,
        fixed_alpha: bool = False,
        target_entropy: float | str = "auto",
        separate_losses: bool = False,
        reduction: str | None = None,
        use_prioritized_weights: bool | str = "auto",
        device: Device = None,
    ) -> None:
        super().__init__(loss_function, reduction, use_prioritized_weights)
        self._set_networks(actor_network, qvalue_network, num_qvalue_nets, separate_losses)
        self._set_alpha(alpha_init, min_alpha, max_alpha, fixed_alpha)
        self._set_target_entropy(target_entropy, action_spec)
        self._finish(device)

    def forward(self, tensordict: TensorDictBase) -> TensorDict:
        batch = self._filled(tensordict)
        out = {"loss_qvalue": self._critics(batch, tensordict)}
        out["loss_actor"], log_prob = self._actor_alone(batch)
        out["loss_alpha"] = self._temperature(log_prob, batch)
        out |= {"alpha": self.alpha, "entropy": -self._average(log_prob, batch)}
        return self._output(out, tensordict)

    def loss_qvalue(self, tensordict: TensorDictBase) -> Tensor:
        return self._critics(self._filled(tensordict), tensordict)

    def loss_alpha(self, tensordict: TensorDictBase) -> Tensor:
        with batch_statistics(self.actor_network, False):
            return super().loss_alpha(tensordict)

    def qvalue_loss(self, tensordict: TensorDictBase) -> Term:
        """`loss_qvalue`, and `"td_error"` in a dict."""
        term = self._critics(self._filled(tensordict), errors := Errors())
        return term, errors.largest()

    def _actor_alone(self, batch: TensorDictBase) -> tuple[Tensor, Tensor]:
        with (
            batch_statistics(self.actor_network, True),
            batch_statistics(self.qvalue_network, False),
        ):
            return super()._actor_alone(batch)

    def _critics(self, batch: TensorDictBase, out: TensorDictBase | Errors) -> Tensor:
        critics, key = self.qvalue_network, self.tensor_keys.action
        next_batch = self._following(batch)
        with torch.no_grad(), batch_statistics(self.actor_network, False):
            next_action, log_prob = draw(self._dist(self.actor_network, next_batch))
        reads = [name for name in critics.in_keys if name != key]
        now, later = (leaves(own.select(*reads)) for own in (batch, next_batch))
        joined = {path: torch.cat([now[path], later[path]]) for path in now}
        both = build(joined, (2 * len(batch), *batch.shape[1:]), groups(batch), batch.device)
        actions = torch.cat([required(batch, key).detach(), next_action])
        with batch_statistics(critics, True):
            q, next_q = self._q(critics, both, actions, self._actors_only).chunk(2, 1)
        with torch.no_grad():
            target = self._returns(batch, soft_value(next_q.amin(0), log_prob, self.alpha))
        return self._bellman(q, target, batch, out)
