"""REINFORCE with a baseline (Williams 1992)."""

from typing import ClassVar

from tensordict import TensorDictBase
from torch.optim import Adam

from canter._learner.learner import Learner
from canter.algorithms import networks
from canter.algorithms._advantages import Advantages
from canter.algorithms._configs import OnPolicyConfig
from canter.algorithms._data.rollouts import Rollouts
from canter.algorithms._specs import EnvSpecs
from canter.algorithms.base import Algorithm, Metrics
from canter.objectives import ReinforceLoss


class Reinforce(Algorithm):
    """One update for each long batch, which minimises, with G the discounted rewards to come:

        -(G - V(s)) log policy(a | s) + (V(s) - G)^2

    The baseline V also stands in for the rest of an episode that a batch or a time limit cuts off.

    >>> from canter.algorithms import Reinforce
    >>> from canter.trainers import Trainer
    >>> Trainer(Reinforce, "CartPole-v1", total_frames=4096, progress=False).train()["frames"]
    4096
    """

    class Config(OnPolicyConfig):
        """Reinforce's settings."""

        total_frames: int = 250_000
        frames_per_batch: int = 4096
        lr: float = 5e-3

        least_steps: ClassVar[int] = 256
        env_defaults = {
            "continuous": {"total_frames": 2_000_000},
            "agents": {"gamma": 0.9},
            "images": {"total_frames": 2_000_000, "hidden": (), "lr": 5e-4},
        }

    config: Config
    data = Rollouts

    def __init__(self, config: Config, specs: EnvSpecs) -> None:
        super().__init__(config, specs)
        self.policy, self.critic = networks.actor_critic(specs, config)
        self.advantages = Advantages(self.policy, self.critic, specs, config, lmbda=1.0)
        self.loss = self.make_loss(ReinforceLoss, self.policy, self.critic, loss_critic_type="l2")
        optimizer = Adam(self.loss.parameters(), config.lr, eps=1e-5, fused=True)
        self.learner = Learner(self.loss, optimizer, max_grad_norm=config.max_grad_norm)

    def update(self, batch: TensorDictBase) -> Metrics:
        return self.learner.fit(
            self.advantages(batch),
            epochs=1,
            minibatch_size=batch.numel(),
            sequence_length=self.config.sequence_steps,
        )
