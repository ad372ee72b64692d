"""REINFORCE (Williams 1992)."""

from typing import Self

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from canter._errors import UsageError
from canter._keys import as_path
from canter.data.specs.base import Device
from canter.modules._sampling import required
from canter.objectives._networks import Network
from canter.objectives._on_policy import OnPolicyLoss
from canter.objectives.common import ValueEstimators


class ReinforceLoss(OnPolicyLoss):
    """`loss_actor` is -A log pi(a | s). With a critic, `loss_value` trains it as the baseline.

    If the batch has no `"advantage"`, the loss estimates one, so its steps must then be in order.
    Without a critic that is the discounted sum of the rewards to come, so give it whole episodes.

    >>> from tensordict.nn import TensorDictModule
    >>> from torch import nn
    >>> from canter.envs import GymEnv
    >>> from canter.modules import OneHotCategorical, ProbabilisticActor
    >>> from canter.objectives import ReinforceLoss
    >>> net = TensorDictModule(nn.Linear(4, 2), ["observation"], ["logits"])
    >>> actor = ProbabilisticActor(net, ["logits"], distribution_class=OneHotCategorical)
    >>> list(ReinforceLoss(actor)(GymEnv("CartPole-v1").rollout(500, actor)).keys())
    ['loss_actor']
    """

    def __init__(
        self,
        actor_network: Network,
        critic_network: Network | None = None,
        *,
        loss_critic_type: str = "smooth_l1",
        normalize_advantage: bool = False,
        separate_losses: bool = False,
        reduction: str | None = None,
        clip_value: float | None = None,
        device: Device = None,
    ) -> None:
        super().__init__(
            actor_network, critic_network, loss_critic_type, separate_losses, reduction, clip_value
        )
        self.normalize_advantage = normalize_advantage
        self._finish(device)

    def make_value_estimator(
        self, value_type: ValueEstimators | None = None, **hyperparams: object
    ) -> Self:
        if value_type is None and self.critic_network is None:
            value_type = ValueEstimators.TD1
        return super().make_value_estimator(value_type, **hyperparams)

    def forward(self, tensordict: TensorDictBase) -> TensorDict:
        batch = self._prepared(tensordict)
        heads, start = self._heads(batch)
        out = {"loss_actor": self._policy_gradient(heads, batch)}
        if self.critic_network is not None:
            out["loss_value"], metrics = self._critic(batch, start, tensordict)
            out |= metrics
        return self._output(out, tensordict)

    def loss_actor(self, tensordict: TensorDictBase) -> Tensor:
        batch = self._prepared(tensordict)
        return self._policy_gradient(self._heads(batch)[0], batch)

    def loss_value(self, tensordict: TensorDictBase) -> Tensor:
        if self.critic_network is None:
            raise UsageError("loss_value needs a critic_network")
        return self._critic_alone(tensordict)

    def loss_critic(self, tensordict: TensorDictBase) -> tuple[Tensor, Tensor | None]:
        """`loss_value`, and the share of clipped values, which is None without `clip_value`."""
        if self.critic_network is None:
            raise UsageError("loss_critic needs a critic_network")
        batch = self._prepared(tensordict, self.tensor_keys.value_target)
        term, metrics = self._critic(batch, self._heads(batch)[1], batch.empty())
        return term, metrics.get("value_clip_fraction")

    def _estimated(self, batch: TensorDictBase) -> TensorDictBase:
        if self.value_estimator.value_network is None:
            keys = self.tensor_keys
            zero = torch.zeros_like(required(batch, ("next", *as_path(keys.reward))))
            batch.set(keys.value, zero).set(("next", *as_path(keys.value)), zero)
        return super()._estimated(batch)
