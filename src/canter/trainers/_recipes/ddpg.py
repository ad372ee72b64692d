"""The DDPG recipe."""

from typing import Any

from pydantic import Field

from canter.modules import AdditiveGaussianModule
from canter.objectives import DDPGLoss, LossModule
from canter.trainers._config.base import Number
from canter.trainers._loops.off_policy import OffPolicy, OffPolicyConfig
from canter.trainers._networks.border import Border
from canter.trainers._networks.critics import critic, deterministic_actor


class DDPGConfig(OffPolicyConfig):
    """DDPG's settings.

    >>> from canter.trainers import DDPGConfig
    >>> DDPGConfig(exploration_noise=0.2).tau
    0.005
    """

    exploration_noise: Number = Field(0.1, ge=0)
    """The deviation of the noise on collected actions, in halves of their range."""


class DDPGTrainer(OffPolicy):
    """A deterministic policy that climbs one critic. It is used like `PPOTrainer`.

    >>> from canter.trainers import DDPGTrainer
    >>> DDPGTrainer("Pendulum-v1", total_frames=16, progress=False).train()["frames"]
    16
    """

    _algorithm, _config_class, _update_seconds = "ddpg", DDPGConfig, 2.5e-3
    _columns = ("loss_actor", "loss_value", "grad_norm", "lr")

    _actor = staticmethod(deterministic_actor)

    def _loss_of(self, actor: Any, border: Border) -> LossModule:
        return self._new_loss(DDPGLoss, actor, critic(self.config, border), delay_actor=True)

    def _explorer(self, border: Border) -> AdditiveGaussianModule:
        noise = self.config.exploration_noise
        return AdditiveGaussianModule(border.spec, noise, noise)
