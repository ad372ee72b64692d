"""The A2C recipe."""

from typing import Any, ClassVar

from pydantic import Field
from torch import nn

from canter.objectives import A2CLoss, LossModule
from canter.trainers._config.base import Number
from canter.trainers._loops.agent import defaults
from canter.trainers._loops.on_policy import OnPolicy, OnPolicyConfig


@defaults(total_frames=200_000, frames_per_batch=256)
class A2CConfig(OnPolicyConfig):
    """A2C's settings.

    >>> from canter.trainers import A2CConfig
    >>> A2CConfig(lmbda=0.9).frames_per_batch
    256
    """

    lmbda: Number = Field(0.95, ge=0, le=1)
    """GAE's lambda."""
    entropy_coeff: Number = Field(0.0, ge=0)
    """The weight of the entropy bonus."""
    critic_coeff: Number = Field(0.5, ge=0)
    """The weight of the critic's squared error."""


class A2CTrainer(OnPolicy):
    """Advantage actor-critic: one update for each short batch. It is used like `PPOTrainer`.

    >>> from canter.trainers import A2CTrainer
    >>> A2CTrainer("CartPole-v1", total_frames=512, progress=False).train()["frames"]
    512
    """

    _algorithm, _config_class, _least_steps = "a2c", A2CConfig, 5
    _columns = ("loss_objective", "loss_critic", "loss_entropy", "entropy", "grad_norm", "lr")
    _defaults: ClassVar[Any] = {
        "continuous": {"total_frames": 1_000_000},
        "agents": {"gamma": 0.9, "entropy_coeff": 0.01},
        "images": {"total_frames": 1_000_000, "lr": 2.5e-4, "entropy_coeff": 0.01},
    }

    def _loss_of(self, actor: nn.Module, critic: nn.Module) -> LossModule:
        return self._new_loss(
            A2CLoss,
            actor,
            critic,
            entropy_coeff=self.config.entropy_coeff,
            critic_coeff=self.config.critic_coeff,
            loss_critic_type="l2",
        )
