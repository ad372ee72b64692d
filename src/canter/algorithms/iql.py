"""Implicit Q-learning (Kostrikov et al. 2022)."""

from pydantic import Field
from tensordict import TensorDictBase
from torch.optim import Adam

from canter._learner.learner import Learner
from canter._learner.phase import Phase
from canter.algorithms import networks
from canter.algorithms._configs import OfflineConfig, Schedule
from canter.algorithms._data.dataset import Dataset
from canter.algorithms._specs import EnvSpecs
from canter.algorithms.base import Algorithm, Metrics, soft_update, stacked
from canter.objectives import IQLLoss


class IQL(Algorithm):
    """Learns from a dataset without ever valuing an action outside it.

    With A = min_i Q'_i(s, a) - V(s), from the target critics Q':

        value:   |expectile - (A < 0)| A^2                  objectives.expectile_loss
        critics: (Q_i(s, a) - r - gamma V(s'))^2
        actor:   -exp(temperature A) log policy(a | s)      objectives.weighted_cloning

    >>> import os
    >>> from tempfile import TemporaryDirectory
    >>> from unittest.mock import patch
    >>> from canter.algorithms import IQL
    >>> from canter.data import write_minari
    >>> from canter.envs import GymEnv
    >>> from canter.trainers import Trainer
    >>> with TemporaryDirectory() as root, patch.dict(os.environ, MINARI_DATASETS_PATH=root):
    ...     _ = write_minari("pendulum/random-v0", GymEnv("Pendulum-v1").rollout(200))
    ...     len(Trainer(IQL, "Pendulum-v1", dataset="pendulum/random-v0").replay)
    200
    """

    class Config(OfflineConfig):
        """IQL's settings."""

        lr: float = 1e-3
        tau: float = 0.05  # the paper's is a tenth, for ten times the updates
        schedule: Schedule = Schedule(lr="cosine")
        expectile: float = Field(0.7, gt=0, lt=1)
        """How far a state's value leans from the dataset's mean action, 0.5, to its best, 1."""
        temperature: float | None = Field(None, ge=0)
        """How strongly the policy prefers actions of high advantage. With 0 it imitates all. By
        default it is 1.5 over the root mean square of the dataset's rewards."""

        search_space = {"expectile": "uniform(0.6,0.95)", "temperature": "log(0.1,10)"}

    config: Config
    data = Dataset

    def __init__(self, config: Config, specs: EnvSpecs) -> None:
        super().__init__(config, specs)
        self.policy = networks.stochastic_actor(specs, config, squashed=False)
        self.loss = self.make_loss(
            IQLLoss,
            self.policy,
            networks.q_critics(specs, config, 2),
            networks.state_critic(specs, config),
            loss_function="l2",
            temperature=config.temperature or 0.0,
            expectile=config.expectile,
        )
        optimizer = Adam(self.loss.parameters(), config.lr, fused=True)
        move_targets = soft_update(self.loss, config.tau)
        self.learner = Learner(
            self.loss, [Phase(optimizer, max_grad_norm=config.max_grad_norm, after=move_targets)]
        )

    def prepare(self, batch: TensorDictBase) -> TensorDictBase:
        """Advantages grow with the rewards, which the paper rescales for each dataset."""
        if self.config.temperature is None and "temperature" not in self.config.loss_kwargs:
            scale = batch["next", "reward"].square().mean().sqrt()
            self.loss.temperature = 1.5 / scale.where(scale > 0, 1)
        return batch

    @stacked
    def update(self, minibatches: TensorDictBase) -> Metrics:
        return self.learner.update_each(minibatches)
