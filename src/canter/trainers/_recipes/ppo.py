"""The PPO recipe."""

from typing import Any, ClassVar, Literal

import torch
from pydantic import Field
from tensordict import TensorDictBase
from torch import nn

from canter import _ranks
from canter.modules import set_recurrent_mode
from canter.objectives import ClipPPOLoss, KLPENPPOLoss, LossModule, PPOLoss
from canter.trainers._config.base import Count, Number
from canter.trainers._loops.agent import defaults
from canter.trainers._loops.on_policy import OnPolicy, OnPolicyConfig
from canter.trainers._networks.pieces import training


@defaults(gamma=0.999)
class PPOConfig(OnPolicyConfig):
    """PPO's settings. Those that are not given get defaults that fit the kind of env.

    >>> from canter.trainers import PPOConfig
    >>> PPOConfig(total_frames="1e6", hidden="256,256").hidden
    (256, 256)
    """

    minibatch_size: Count = Field(256, ge=1)
    """Frames in each gradient step."""
    epochs: Count = Field(4, ge=1, le=10_000)
    """Passes over each batch."""
    lmbda: Number = Field(0.95, ge=0, le=1)
    """GAE's lambda."""
    objective: Literal["clip", "kl", "plain"] = "clip"
    """What keeps the new policy near the old: clipping, an adaptive KL penalty, or nothing."""
    clip_epsilon: Number = Field(0.2, gt=0, le=1)
    """With "clip", how far the ratio of new to old probabilities may move."""
    target_kl: Number = Field(0.01, gt=0)
    """With "kl", the divergence that the penalty aims at."""
    entropy_coeff: Number = Field(0.005, ge=0)
    """The weight of the entropy bonus."""
    critic_coeff: Number = Field(0.5, ge=0)
    """The weight of the critic's squared error."""


class PPOTrainer(OnPolicy):
    """Trains a policy with PPO. The networks are sized from the env's specs.

    Args:
        env: a Gymnasium id, "file.py:Class", or a class or function that makes one env.
        config: a `PPOConfig`. Keywords change single settings.
        out: a new folder for the config, the metrics and the policy.
        progress: show return, speed and time left on standard error.

    >>> from canter.trainers import PPOTrainer
    >>> trainer = PPOTrainer("CartPole-v1", total_frames=2048, progress=False)
    >>> trainer.train()["frames"]
    2048
    >>> len(trainer.evaluate(episodes=3).returns)
    3
    """

    _algorithm, _config_class, _least_steps = "ppo", PPOConfig, 32
    _columns = ("loss_objective", "loss_critic", "loss_entropy", "entropy", "grad_norm", "lr")
    _defaults: ClassVar[Any] = {
        "continuous": {
            "total_frames": 200_000,
            "frames_per_batch": 2048,
            "epochs": 10,
            "gamma": 0.99,
            "entropy_coeff": 0.0,
        },
        # Such tasks tend to be cut off early, and a far horizon then rests on the critic's guesses.
        "agents": {"gamma": 0.9, "epochs": 8, "entropy_coeff": 0.01},
        "images": {
            "total_frames": 1_000_000,
            "lr": 2.5e-4,
            "gamma": 0.99,
            "epochs": 4,
            "clip_epsilon": 0.1,
            "entropy_coeff": 0.01,
        },
    }

    def _loss_of(self, actor: nn.Module, critic: nn.Module) -> LossModule:
        config = self.config
        kinds: dict[str, Any] = {
            "clip": (ClipPPOLoss, {"clip_epsilon": config.clip_epsilon}),
            "kl": (KLPENPPOLoss, {"dtarg": config.target_kl}),
            "plain": (PPOLoss, {}),
        }
        kind, options = kinds[config.objective]
        return self._new_loss(
            kind,
            actor,
            critic,
            entropy_coeff=config.entropy_coeff,
            critic_coeff=config.critic_coeff,
            loss_critic_type="l2",
            normalize_advantage=True,
            **options,
        )

    def _fit(self, batch: TensorDictBase) -> Any:
        """The KL penalty adapts once, to how far the whole batch has moved the policy."""
        penalized = [team.loss for team in self._teams if isinstance(team.loss, KLPENPPOLoss)]
        for loss in penalized:
            loss.training = False
        metrics = super()._fit(batch)
        recurrent = set_recurrent_mode(bool(self.config.recurrent))
        with torch.no_grad(), recurrent, training(penalized):
            for loss in penalized:
                loss(batch.copy())
                _ranks.take_the_first([loss.beta])
        return metrics
