"""The TD3 recipe."""

from typing import Any

from pydantic import Field

from canter.modules import AdditiveGaussianModule
from canter.objectives import LossModule, SoftUpdate, TD3Loss
from canter.trainers._config.base import Count, Number
from canter.trainers._loops.off_policy import OffPolicy, OffPolicyConfig
from canter.trainers._networks.border import Border
from canter.trainers._networks.critics import critic, deterministic_actor, ensemble
from canter.trainers._phase import Phase


class TD3Config(OffPolicyConfig):
    """TD3's settings.

    >>> from canter.trainers import TD3Config
    >>> TD3Config(policy_every=3).policy_noise
    0.2
    """

    exploration_noise: Number = Field(0.1, ge=0)
    """The deviation of the noise on collected actions, in halves of their range."""
    policy_noise: Number = Field(0.2, ge=0)
    """The deviation of the noise on the target's action, likewise."""
    policy_every: Count = Field(2, ge=1)
    """Updates of the critics for each one of the policy and the targets."""


class TD3Trainer(OffPolicy):
    """DDPG with two critics, smoothed targets and a delayed policy. It is used like `PPOTrainer`.

    >>> from canter.trainers import TD3Trainer
    >>> TD3Trainer("Pendulum-v1", total_frames=16, progress=False).train()["frames"]
    16
    """

    _algorithm, _config_class, _update_seconds = "td3", TD3Config, 3e-3
    _columns = ("loss_actor", "loss_qvalue", "lr")

    _actor = staticmethod(deterministic_actor)

    def _loss_of(self, actor: Any, border: Border) -> LossModule:
        return self._new_loss(
            TD3Loss,
            actor,
            ensemble(critic, self.config, border, 2),
            action_spec=border.spec,
            policy_noise=self.config.policy_noise,
            loss_function="l2",
        )

    def _phases(self, loss: Any) -> list[Phase]:
        config, follow = self.config, SoftUpdate(loss, tau=self.config.tau).step
        actors = set(loss.actor_network.parameters())
        critics = self._adam(p for p in loss.parameters() if p not in actors)
        actor = self._adam(loss.actor_network.parameters())
        return [
            Phase(critics, ["loss_qvalue"], config.max_grad_norm),
            Phase(actor, ["loss_actor"], config.max_grad_norm, config.policy_every, follow),
        ]

    def _explorer(self, border: Border) -> AdditiveGaussianModule:
        noise = self.config.exploration_noise
        return AdditiveGaussianModule(border.spec, noise, noise)
