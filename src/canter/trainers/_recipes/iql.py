"""The IQL recipe."""

from functools import partial
from typing import Any

from pydantic import Field

from canter.objectives import IQLLoss, LossModule
from canter.trainers._config.base import Number
from canter.trainers._loops.agent import Schedule, defaults
from canter.trainers._loops.offline import Offline, OfflineConfig
from canter.trainers._networks.border import Border
from canter.trainers._networks.critics import critic, ensemble, state_critic, stochastic_actor


@defaults(schedule=Schedule(lr="cosine"))
class IQLConfig(OfflineConfig):
    """IQL's settings.

    >>> from canter.trainers import IQLConfig
    >>> IQLConfig(dataset="pendulum/mixed-v0").expectile
    0.7
    """

    expectile: Number = Field(0.7, gt=0, lt=1)
    """How far a state's value leans from the dataset's mean action, 0.5, to its best, 1."""
    temperature: Number = Field(3.0, ge=0)
    """How strongly the policy prefers actions of high advantage. With 0 it imitates all alike."""


class IQLTrainer(Offline):
    """Implicit Q-learning from a Minari dataset, for bounded Box actions or one Discrete.

    >>> import os
    >>> from tempfile import TemporaryDirectory
    >>> from unittest.mock import patch
    >>> from canter.data import write_minari
    >>> from canter.envs import GymEnv
    >>> from canter.trainers import IQLTrainer
    >>> with TemporaryDirectory() as root, patch.dict(os.environ, MINARI_DATASETS_PATH=root):
    ...     _ = write_minari("pendulum/random-v0", GymEnv("Pendulum-v1").rollout(200))
    ...     trainer = IQLTrainer("Pendulum-v1", dataset="pendulum/random-v0")
    >>> len(trainer.replay)
    200
    """

    _algorithm, _config_class = "iql", IQLConfig
    _columns = ("loss_actor", "loss_qvalue", "loss_value", "grad_norm", "lr")

    _actor = staticmethod(partial(stochastic_actor, squashed=False))

    def _loss_of(self, actor: Any, border: Border) -> LossModule:
        config = self.config
        return self._new_loss(
            IQLLoss,
            actor,
            ensemble(critic, config, border, config.loss_kwargs.get("num_qvalue_nets", 2)),
            state_critic(config, border),
            loss_function="l2",
            temperature=config.temperature,
            expectile=config.expectile,
        )
