"""The REINFORCE recipe."""

from typing import Any, ClassVar

from torch import nn

from canter.objectives import LossModule, ReinforceLoss
from canter.trainers._loops.agent import defaults
from canter.trainers._loops.on_policy import OnPolicy, OnPolicyConfig


@defaults(total_frames=250_000, frames_per_batch=4096, lr=5e-3)
class ReinforceConfig(OnPolicyConfig):
    """REINFORCE's settings.

    >>> from canter.trainers import ReinforceConfig
    >>> ReinforceConfig(lr="3e-3").lr
    0.003
    """


class ReinforceTrainer(OnPolicy):
    """The policy gradient on sampled returns, less a baseline. It is used like `PPOTrainer`.

    The baseline also stands in for the rest of an episode that a batch or a time limit cuts off.

    >>> from canter.trainers import ReinforceTrainer
    >>> ReinforceTrainer("CartPole-v1", total_frames=4096, progress=False).train()["frames"]
    4096
    """

    _algorithm, _config_class, _least_steps = "reinforce", ReinforceConfig, 256
    _columns = ("loss_actor", "loss_value", "grad_norm", "lr")
    _defaults: ClassVar[Any] = {
        "continuous": {"total_frames": 2_000_000},
        "agents": {"gamma": 0.9},
        "images": {"total_frames": 2_000_000, "lr": 5e-4},
    }

    def _loss_of(self, actor: nn.Module, critic: nn.Module) -> LossModule:
        return self._new_loss(ReinforceLoss, actor, critic, loss_critic_type="l2")
