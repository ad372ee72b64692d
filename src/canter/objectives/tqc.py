"""Truncated quantile critics (Kuznetsov et al. 2020)."""

import torch
from tensordict import TensorDictBase
from torch import Tensor

from canter._errors import UsageError
from canter.data.specs import TensorSpec
from canter.data.specs.base import Device
from canter.modules._sampling import required
from canter.objectives._base import shaped
from canter.objectives._equations import quantile_huber_loss, soft_value, truncated_atoms
from canter.objectives._networks import Critics, Frozen, Network
from canter.objectives._off_policy import Errors
from canter.objectives._soft import draw, skip_draw
from canter.objectives.sac import SACLoss


class TQCLoss(SACLoss):
    """SAC with critics that each write several quantiles of the return as `"state_action_value"`.

    The target pools the quantiles of all critics, and drops the highest
    `top_quantiles_to_drop_per_net` for each. The actor follows the mean of all. `"td_error"` is the
    mean distance of a critic's quantiles from the target's, for the critic that is farthest.

    >>> from tensordict.nn import TensorDictModule
    >>> from torch import nn
    >>> from canter.envs import GymEnv
    >>> from canter.modules import MLP, NormalParamExtractor, ProbabilisticActor
    >>> from canter.modules import TanhNormal, ValueOperator
    >>> from canter.objectives import TQCLoss
    >>> net = nn.Sequential(MLP(3, 2), NormalParamExtractor())
    >>> net = TensorDictModule(net, ["observation"], ["loc", "scale"])
    >>> actor = ProbabilisticActor(net, ["loc", "scale"], distribution_class=TanhNormal)
    >>> critic = ValueOperator(MLP(4, 25), ["observation", "action"])
    >>> TQCLoss(actor, critic, target_entropy=-1).loss_qvalue(GymEnv("Pendulum-v1").rollout(5)).ndim
    0
    """

    def __init__(
        self,
        actor_network: Network,
        qvalue_network: Critics,
        *,
        num_qvalue_nets: int = 5,
        top_quantiles_to_drop_per_net: int = 2,
        alpha_init: float = 1.0,
        min_alpha: float | None = None,
        max_alpha: float | None = None,
        action_spec: TensorSpec | None = None,
        fixed_alpha: bool = False,
        target_entropy: float | str = "auto",
        delay_qvalue: bool = True,
        separate_losses: bool = False,
        reduction: str | None = None,
        use_prioritized_weights: bool | str = "auto",
        device: Device = None,
    ) -> None:
        super().__init__(
            actor_network,
            qvalue_network,
            num_qvalue_nets=num_qvalue_nets,
            alpha_init=alpha_init,
            min_alpha=min_alpha,
            max_alpha=max_alpha,
            action_spec=action_spec,
            fixed_alpha=fixed_alpha,
            target_entropy=target_entropy,
            delay_qvalue=delay_qvalue,
            separate_losses=separate_losses,
            reduction=reduction,
            use_prioritized_weights=use_prioritized_weights,
            device=device,
        )
        self.top_quantiles_to_drop_per_net = top_quantiles_to_drop_per_net

    def _quantiles(
        self, critics: Network, batch: TensorDictBase, action: Tensor, stop_gradient: Frozen = None
    ) -> Tensor:
        """[critics, ..., quantiles]"""
        keys = self.tensor_keys
        found = critics.read(batch, keys.state_action_value, {keys.action: action}, stop_gradient)
        if not 0 <= self.top_quantiles_to_drop_per_net < found.shape[-1]:
            raise UsageError(
                f"a critic writes {found.shape[-1]} quantiles, so it cannot drop "
                f"{self.top_quantiles_to_drop_per_net}"
            )
        return found

    def _actor(self, action: Tensor, log_prob: Tensor, batch: TensorDictBase) -> Tensor:
        q = self._quantiles(self.qvalue_network, batch, action, True).mean(-1, keepdim=True).mean(0)
        return self._term(-soft_value(q, log_prob, self.alpha), batch)

    def _critics(self, batch: TensorDictBase, out: TensorDictBase | Errors, alone: bool) -> Tensor:
        with torch.no_grad(), self._as_targets("actor_network", "qvalue_network"):
            next_batch = self._following(batch)
            dist = self._dist(self.actor_network, next_batch)
            if alone:
                skip_draw(dist)
            action, log_prob = draw(dist)
            atoms = self._quantiles(self._target("qvalue_network"), next_batch, action)
            atoms = truncated_atoms(atoms, self.top_quantiles_to_drop_per_net)
            log_prob = shaped(log_prob, atoms[..., :1].shape, "the action's log-probability")
            target = self._atoms_returned(batch, atoms - self.alpha * log_prob)
        action = required(batch, self.tensor_keys.action).detach()
        quantiles = self._quantiles(self.qvalue_network, batch, action, self._actors_only)
        self._write_errors(
            (quantiles.detach()[..., None] - target[..., None, :]).abs().mean((-2, -1)), batch, out
        )
        return self._term(quantile_huber_loss(quantiles, target).sum(0), batch)
