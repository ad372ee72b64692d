"""Proximal policy optimisation (Schulman et al. 2017)."""

from typing import Literal

from pydantic import Field
from tensordict import TensorDictBase
from torch.optim import Adam

from canter._learner.learner import Learner
from canter.algorithms import networks
from canter.algorithms._advantages import Advantages
from canter.algorithms._configs import OnPolicyConfig
from canter.algorithms._data.rollouts import Rollouts
from canter.algorithms._specs import EnvSpecs
from canter.algorithms.base import Algorithm, Metrics
from canter.objectives import ClipPPOLoss, KLPENPPOLoss, LossModule, PPOLoss


class PPO(Algorithm):
    """Several passes over each fresh batch, with an objective that keeps the policy near the old.

    With r the ratio of an action's probability now to that when it was collected, and A its
    advantage, standardised within the minibatch, each step minimises (eq. 9):

        -min(r A, clip(r, 1 - eps, 1 + eps) A)      objectives.clipped_surrogate
        + critic_coeff (V(s) - value_target)^2
        - entropy_coeff H(policy(s))

    The actor and the critic are two MLPs on shared features. `Advantages` is GAE, which bootstraps
    from the final observation where an episode is truncated.

    >>> from canter.algorithms import PPO
    >>> from canter.trainers import Trainer
    >>> Trainer(PPO, "CartPole-v1", total_frames=1024, progress=False).train()["frames"]
    1024
    """

    class Config(OnPolicyConfig):
        """PPO's settings, beside those of `OnPolicyConfig`. `canter config ppo` prints all."""

        gamma: float = 0.999
        minibatch_size: int = Field(256, ge=1)
        """Frames in each gradient step."""
        epochs: int = Field(4, ge=1, le=10_000)
        """Passes over each batch."""
        lmbda: float = Field(0.95, ge=0, le=1)
        """GAE's lambda."""
        objective: Literal["clip", "kl", "plain"] = "clip"
        """What keeps the new policy near the old: clipping, an adaptive KL penalty, or nothing."""
        clip_epsilon: float = Field(0.2, gt=0, le=1)
        """With "clip", how far the ratio of new to old probabilities may move."""
        target_kl: float = Field(0.01, gt=0)
        """With "kl", the divergence that the penalty aims at."""
        entropy_coeff: float = Field(0.005, ge=0)
        """The weight of the entropy bonus."""
        critic_coeff: float = Field(0.5, ge=0)
        """The weight of the critic's squared error."""

        env_defaults = {
            "continuous": {
                "total_frames": 200_000,
                "frames_per_batch": 2048,
                "epochs": 10,
                "gamma": 0.99,
                "entropy_coeff": 0.0,
            },
            # Such tasks tend to be cut off early, so a far horizon rests on the critic's guesses.
            "agents": {"gamma": 0.97, "epochs": 8, "entropy_coeff": 0.01},
            "images": {
                "total_frames": 1_000_000,
                "hidden": (),
                "lr": 2.5e-4,
                "gamma": 0.99,
                "epochs": 4,
                "clip_epsilon": 0.1,
                "entropy_coeff": 0.01,
            },
            "boards": {
                "total_frames": 3_000_000,
                "num_envs": 64,
                "frames_per_batch": 4096,
                "lr": 2.5e-3,
                "epochs": 2,
                "clip_epsilon": 0.2,
                "entropy_coeff": 0.05,
            },
        }

        search_space = {
            "epochs": "int(2,12)",
            "lmbda": "uniform(0.8,1)",
            "entropy_coeff": "log(1e-4,5e-2)",
        }

    config: Config
    data = Rollouts

    def __init__(self, config: Config, specs: EnvSpecs) -> None:
        super().__init__(config, specs)
        self.policy, self.critic = networks.actor_critic(specs, config)
        self.advantages = Advantages(  # the loss has the ratio r, so stale data needs no other
            self.policy, self.critic, specs, config, config.lmbda, has_ratio=True
        )
        objectives: dict[str, tuple[type[LossModule], dict[str, float]]] = {
            "clip": (ClipPPOLoss, {"clip_epsilon": config.clip_epsilon}),  # eq. 7
            "kl": (KLPENPPOLoss, {"dtarg": config.target_kl}),  # eq. 8
            "plain": (PPOLoss, {}),  # eq. 6
        }
        objective, options = objectives[config.objective]
        self.loss = self.make_loss(
            objective,
            self.policy,
            self.critic,
            entropy_coeff=config.entropy_coeff,
            critic_coeff=config.critic_coeff,
            loss_critic_type="l2",
            normalize_advantage=True,
            **options,
        )
        if isinstance(self.loss, KLPENPPOLoss):
            self.loss.training = False  # only so that `update` adapts the penalty, once a batch
        optimizer = Adam(self.loss.parameters(), config.lr, eps=1e-5, fused=True)
        self.learner = Learner(self.loss, optimizer, max_grad_norm=config.max_grad_norm)

    def update(self, batch: TensorDictBase) -> Metrics:
        """Algorithm 1: estimate the advantages once, then make `epochs` passes in minibatches."""
        batch = self.advantages(batch)
        metrics = self.learner.fit(
            batch,
            epochs=self.config.epochs,
            minibatch_size=self.config.minibatch_size,
            sequence_length=self.config.sequence_steps,  # None unless the policy is recurrent
        )
        if isinstance(self.loss, KLPENPPOLoss):
            self.loss.adapt(batch)  # to how far the whole batch has moved the policy
        return metrics
