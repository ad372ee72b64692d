"""Conservative Q-learning (Kumar et al. 2020)."""

from pydantic import Field
from tensordict import TensorDictBase
from torch.optim import Adam

from canter._learner.learner import Learner
from canter._learner.phase import Phase
from canter.algorithms import networks
from canter.algorithms._configs import OfflineConfig
from canter.algorithms._data.dataset import Dataset
from canter.algorithms._specs import EnvSpecs
from canter.algorithms.base import Algorithm, Metrics, soft_update, stacked
from canter.objectives import CQLLoss, DiscreteCQLLoss, LossModule


class CQL(Algorithm):
    """SAC on a dataset, with a further term that lowers Q on actions outside the data:

        penalty (log sum_b exp Q(s, b) - Q(s, a))      objectives.conservative_gap

    The sum is estimated from actions b that are uniform, or from the policy at s and at s'.
    For a discrete action the sum is exact, and double DQN takes the place of SAC.

    >>> import os
    >>> from tempfile import TemporaryDirectory
    >>> from unittest.mock import patch
    >>> from canter.algorithms import CQL
    >>> from canter.data import write_minari
    >>> from canter.envs import GymEnv
    >>> from canter.trainers import Trainer
    >>> with TemporaryDirectory() as root, patch.dict(os.environ, MINARI_DATASETS_PATH=root):
    ...     _ = write_minari("pendulum/random-v0", GymEnv("Pendulum-v1").rollout(200))
    ...     len(Trainer(CQL, "Pendulum-v1", dataset="pendulum/random-v0").replay)
    200
    """

    class Config(OfflineConfig):
        """CQL's settings."""

        minibatch_size: int = 128
        penalty: float = Field(1.0, ge=0)
        """The weight of the penalty on the values of actions that the dataset does not show."""
        lagrange_threshold: float | None = None
        """Learn a further weight, so that the penalty stays at this size."""
        num_random: int = Field(4, ge=1, le=1000)
        """Actions that the penalty draws from each of its three sources, for each frame."""

        search_space = {"penalty": "log(0.1,10)"}

    data = Dataset

    def __init__(self, config: Config, specs: EnvSpecs) -> None:
        super().__init__(config, specs)
        self.loss: LossModule
        if specs.is_discrete:
            self.policy = networks.q_actor(specs, config)
            self.loss = self.make_loss(
                DiscreteCQLLoss, self.policy, min_q_weight=config.penalty, double_dqn=True
            )
            self.refuse_keys("lagrange_threshold", "num_random", because="the action is discrete")
        else:
            self.policy = networks.stochastic_actor(specs, config)
            self.loss = self.make_loss(
                CQLLoss,
                self.policy,
                networks.q_critics(specs, config, 2),
                loss_function="l2",
                action_spec=specs.action_spec,
                target_entropy=-float(specs.action_size),
                min_q_weight=config.penalty,
                num_random=config.num_random,
                with_lagrange=config.lagrange_threshold is not None,
                lagrange_thresh=config.lagrange_threshold or 0.0,
            )
        optimizer = Adam(self.loss.parameters(), config.lr, fused=True)
        move_targets = soft_update(self.loss, config.tau)
        self.learner = Learner(
            self.loss, [Phase(optimizer, max_grad_norm=config.max_grad_norm, after=move_targets)]
        )

    @stacked
    def update(self, minibatches: TensorDictBase) -> Metrics:
        return self.learner.update_each(minibatches)
