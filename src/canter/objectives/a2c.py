"""Advantage actor-critic (Mnih et al. 2016)."""

from tensordict import TensorDictBase
from torch import Tensor

from canter.data.specs.base import Device
from canter.objectives._networks import Network
from canter.objectives._on_policy import ActorCriticLoss, Entries, Heads


class A2CLoss(ActorCriticLoss):
    """`loss_objective`, which is -A log pi(a | s), with a critic loss and an entropy bonus.

    If the batch has no `"advantage"`, the loss estimates one, so its steps must then be in order.
    For data that lags the policy, use `make_value_estimator(ValueEstimators.VTrace)`.

    >>> from tensordict.nn import TensorDictModule
    >>> from torch import nn
    >>> from canter.envs import GymEnv
    >>> from canter.modules import OneHotCategorical, ProbabilisticActor, ValueOperator
    >>> from canter.objectives import A2CLoss
    >>> net = TensorDictModule(nn.Linear(4, 2), ["observation"], ["logits"])
    >>> actor = ProbabilisticActor(net, ["logits"], distribution_class=OneHotCategorical)
    >>> loss = A2CLoss(actor, ValueOperator(nn.Linear(4, 1)))
    >>> list(loss(GymEnv("CartPole-v1").rollout(5, actor)).keys())
    ['loss_objective', 'loss_entropy', 'entropy', 'loss_critic']
    """

    def __init__(
        self,
        actor_network: Network,
        critic_network: Network,
        *,
        entropy_bonus: bool = True,
        samples_mc_entropy: int = 1,
        entropy_coeff: float = 0.01,
        critic_coeff: float = 1.0,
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
        self._set_weights(entropy_bonus, samples_mc_entropy, entropy_coeff, critic_coeff)
        self.normalize_advantage = normalize_advantage
        self._finish(device)

    def _objective(self, heads: Heads, batch: TensorDictBase, metrics: Entries | None) -> Tensor:
        return self._policy_gradient(heads, batch)
