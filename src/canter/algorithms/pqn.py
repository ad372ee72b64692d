"""Parallelised Q-networks (Gallici et al. 2025)."""

from typing import Literal

from pydantic import Field
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.optim import Adam

from canter._learner.learner import Learner
from canter.algorithms import networks
from canter.algorithms._advantages import Advantages
from canter.algorithms._configs import OnPolicyConfig
from canter.algorithms._data.rollouts import Rollouts
from canter.algorithms._specs import EnvSpecs
from canter.algorithms.base import Algorithm, Metrics
from canter.objectives import QRegressionLoss


class PQN(Algorithm):
    """Q-learning on fresh batches from many envs, with neither replay nor a target network.

    Layer normalisation keeps it stable. With V(s) = max_b Q(s, b), the `value_target` of
    `Advantages` is the return of Peng's Q(lambda), and each step minimises:

        (Q(s, a) - value_target)^2

    >>> from canter.algorithms import PQN
    >>> from canter.trainers import Trainer
    >>> Trainer(PQN, "CartPole-v1", total_frames=1024, progress=False).train()["frames"]
    1024
    """

    class Config(OnPolicyConfig):
        """PQN's settings."""

        total_frames: int = 500_000
        hidden: tuple[int, ...] = (128, 128)
        activation: Literal["tanh", "relu", "elu", "silu"] = "relu"
        max_grad_norm: float | None = 10.0
        minibatch_size: int = Field(128, ge=1)
        """Frames in each gradient step."""
        epochs: int = Field(4, ge=1, le=10_000)
        """Passes over each batch."""
        lmbda: float = Field(0.9, ge=0, le=1)
        """How far a target follows the collected rewards before a value stands in."""
        final_epsilon: float = Field(0.01, ge=0, le=1)
        """The chance of a random action in the end. It starts at 1."""
        exploration_fraction: float = Field(0.4, gt=0, le=1)
        """The share of the schedule over which that chance falls."""

        env_defaults = {
            "agents": {"gamma": 0.97},
            "images": {"total_frames": 5_000_000, "lr": 5e-4, "epochs": 2, "lmbda": 0.65},
        }

        search_space = {"epochs": "int(1,6)", "lmbda": "uniform(0.3,0.95)"}

    config: Config
    data = Rollouts
    actions = ("discrete",)

    def __init__(self, config: Config, specs: EnvSpecs) -> None:
        super().__init__(config, specs)
        self.refuse_keys("central_critic", because="it has no critic; qmix has")
        self.policy = networks.q_actor(specs, config, norm="layer")
        self.epsilon_greedy = networks.epsilon_greedy(specs)
        self.exploration_policy = TensorDictSequential(self.policy, self.epsilon_greedy)
        best = TensorDictModule(
            nn.Identity(), [specs.key("chosen_action_value")], [specs.key("state_value")]
        )
        critic = TensorDictSequential(self.policy, best)
        self.advantages = Advantages(None, critic, specs, config, config.lmbda)
        self.loss = self.make_loss(QRegressionLoss, self.policy)
        optimizer = Adam(self.loss.parameters(), config.lr, eps=1e-5, fused=True)
        self.learner = Learner(self.loss, optimizer, max_grad_norm=config.max_grad_norm)

    def update(self, batch: TensorDictBase) -> Metrics:
        return self.learner.fit(
            self.advantages(batch),
            epochs=self.config.epochs,
            minibatch_size=self.config.minibatch_size,
            sequence_length=self.config.sequence_steps,
        )

    def anneal(self, progress: float) -> Metrics:
        fallen = min(progress / self.config.exploration_fraction, 1)
        epsilon = 1 - (1 - self.config.final_epsilon) * fallen
        self.epsilon_greedy.eps.fill_(epsilon)
        return {"epsilon": epsilon}
