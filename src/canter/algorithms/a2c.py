"""Advantage actor-critic (Mnih et al. 2016)."""

from typing import ClassVar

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
from canter.objectives import A2CLoss


class A2C(Algorithm):
    """One update for each short batch, which minimises, with A the advantage:

        -A log policy(a | s) + critic_coeff (V(s) - value_target)^2 - entropy_coeff H(policy(s))

    >>> from canter.algorithms import A2C
    >>> from canter.trainers import Trainer
    >>> Trainer(A2C, "CartPole-v1", total_frames=512, progress=False).train()["frames"]
    512
    """

    class Config(OnPolicyConfig):
        """A2C's settings."""

        total_frames: int = 200_000
        frames_per_batch: int = 256
        lmbda: float = Field(0.95, ge=0, le=1)
        """GAE's lambda."""
        entropy_coeff: float = Field(0.0, ge=0)
        """The weight of the entropy bonus."""
        critic_coeff: float = Field(0.5, ge=0)
        """The weight of the critic's squared error."""

        least_steps: ClassVar[int] = 5
        env_defaults = {
            "continuous": {"total_frames": 1_000_000},
            "agents": {"gamma": 0.9, "entropy_coeff": 0.01},
            "images": {
                "total_frames": 1_000_000,
                "hidden": (),
                "lr": 2.5e-4,
                "entropy_coeff": 0.01,
            },
        }

    config: Config
    data = Rollouts

    def __init__(self, config: Config, specs: EnvSpecs) -> None:
        super().__init__(config, specs)
        self.policy, self.critic = networks.actor_critic(specs, config)
        self.advantages = Advantages(self.policy, self.critic, specs, config, config.lmbda)
        self.loss = self.make_loss(
            A2CLoss,
            self.policy,
            self.critic,
            entropy_coeff=config.entropy_coeff,
            critic_coeff=config.critic_coeff,
            loss_critic_type="l2",
        )
        optimizer = Adam(self.loss.parameters(), config.lr, eps=1e-5, fused=True)
        self.learner = Learner(self.loss, optimizer, max_grad_norm=config.max_grad_norm)

    def update(self, batch: TensorDictBase) -> Metrics:
        return self.learner.fit(
            self.advantages(batch),
            epochs=1,
            minibatch_size=batch.numel(),
            sequence_length=self.config.sequence_steps,
        )
