"""The CQL recipe."""

from typing import Any

from pydantic import Field

from canter.objectives import CQLLoss, LossModule
from canter.trainers._config.base import Count, Number
from canter.trainers._loops.agent import defaults
from canter.trainers._loops.offline import Offline, OfflineConfig
from canter.trainers._networks.border import Border
from canter.trainers._networks.critics import critic, ensemble, stochastic_actor


@defaults(minibatch_size=128)
class CQLConfig(OfflineConfig):
    """CQL's settings.

    >>> from canter.trainers import CQLConfig
    >>> CQLConfig(dataset="pendulum/mixed-v0", lagrange_threshold=5).num_random
    4
    """

    penalty: Number = Field(1.0, ge=0)
    """The weight of the penalty on the values of actions that the dataset does not show."""
    lagrange_threshold: Number | None = None
    """Learn a further weight, so that the penalty stays at this size."""
    num_random: Count = Field(4, ge=1, le=1000)
    """Actions that the penalty draws from each of its three sources, for each frame."""


class CQLTrainer(Offline):
    """Conservative Q-learning from a Minari dataset, for bounded Box actions.

    >>> import os
    >>> from tempfile import TemporaryDirectory
    >>> from unittest.mock import patch
    >>> from canter.data import write_minari
    >>> from canter.envs import GymEnv
    >>> from canter.trainers import CQLTrainer
    >>> with TemporaryDirectory() as root, patch.dict(os.environ, MINARI_DATASETS_PATH=root):
    ...     _ = write_minari("pendulum/random-v0", GymEnv("Pendulum-v1").rollout(200))
    ...     trainer = CQLTrainer("Pendulum-v1", dataset="pendulum/random-v0")
    >>> len(trainer.replay)
    200
    """

    _algorithm, _config_class, _update_seconds = "cql", CQLConfig, 6e-3
    _columns = ("loss_actor", "loss_qvalue", "loss_cql", "loss_alpha", "alpha", "grad_norm", "lr")

    _actor = staticmethod(stochastic_actor)

    def _loss_of(self, actor: Any, border: Border) -> LossModule:
        config, threshold = self.config, self.config.lagrange_threshold
        return self._new_loss(
            CQLLoss,
            actor,
            ensemble(critic, config, border, 2),
            loss_function="l2",
            action_spec=border.spec,
            target_entropy=-float(border.size),
            min_q_weight=config.penalty,
            num_random=config.num_random,
            with_lagrange=threshold is not None,
            lagrange_thresh=threshold or 0.0,
        )
