"""Behaviour cloning (Pomerleau 1991)."""

from tensordict import TensorDictBase
from torch.optim import Adam

from canter._learner.learner import Learner
from canter.algorithms import networks
from canter.algorithms._configs import OfflineConfig, Schedule
from canter.algorithms._data.dataset import Dataset
from canter.algorithms._specs import EnvSpecs
from canter.algorithms.base import Algorithm, Metrics, stacked
from canter.objectives import BCLoss


class BC(Algorithm):
    """Imitates a dataset, whatever its rewards.

        a discrete action:    -log policy(a | s)
        a continuous action:  (policy(s) - a)^2

    >>> import os
    >>> from tempfile import TemporaryDirectory
    >>> from unittest.mock import patch
    >>> from canter.algorithms import BC
    >>> from canter.data import write_minari
    >>> from canter.envs import GymEnv
    >>> from canter.trainers import Trainer
    >>> with TemporaryDirectory() as root, patch.dict(os.environ, MINARI_DATASETS_PATH=root):
    ...     _ = write_minari("pendulum/random-v0", GymEnv("Pendulum-v1").rollout(200))
    ...     len(Trainer(BC, "Pendulum-v1", dataset="pendulum/random-v0").replay)
    200
    """

    class Config(OfflineConfig):
        """BC's settings."""

        lr: float = 1e-3
        schedule: Schedule = Schedule(lr="cosine")

    data = Dataset

    def __init__(self, config: Config, specs: EnvSpecs) -> None:
        super().__init__(config, specs)
        of_critics = "gamma", "tau", "reward_scale", "critic_hidden", "critic_dropout"
        self.refuse_keys(*of_critics, because="it has no critic")
        actor = networks.stochastic_actor if specs.is_discrete else networks.deterministic_actor
        self.policy = actor(specs, config)
        self.loss = self.make_loss(BCLoss, self.policy)
        optimizer = Adam(self.loss.parameters(), config.lr, fused=True)
        self.learner = Learner(self.loss, optimizer, max_grad_norm=config.max_grad_norm)

    @stacked
    def update(self, minibatches: TensorDictBase) -> Metrics:
        return self.learner.update_each(minibatches)
