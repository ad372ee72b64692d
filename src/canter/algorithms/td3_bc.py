"""TD3 with behaviour cloning (Fujimoto and Gu 2021)."""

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
from canter.objectives import TD3BCLoss


class TD3BC(Algorithm):
    """TD3 on a dataset, with an actor that is held near the dataset's actions (eq. 5):

        actor: -alpha Q_1(s, policy(s)) / mean |Q_1| + (policy(s) - a)^2

    >>> import os
    >>> from tempfile import TemporaryDirectory
    >>> from unittest.mock import patch
    >>> from canter.algorithms import TD3BC
    >>> from canter.data import write_minari
    >>> from canter.envs import GymEnv
    >>> from canter.trainers import Trainer
    >>> with TemporaryDirectory() as root, patch.dict(os.environ, MINARI_DATASETS_PATH=root):
    ...     _ = write_minari("pendulum/random-v0", GymEnv("Pendulum-v1").rollout(200))
    ...     len(Trainer(TD3BC, "Pendulum-v1", dataset="pendulum/random-v0").replay)
    200
    """

    class Config(OfflineConfig):
        """TD3+BC's settings."""

        lr: float = 1e-3
        tau: float = 0.05  # the paper's is a tenth, for ten times the updates
        schedule: Schedule = Schedule(lr="cosine")
        alpha: float = Field(2.5, ge=0)
        """The weight of the critic's advice. With 0 the policy only imitates."""
        policy_noise: float = Field(0.2, ge=0)
        """The deviation of the noise on the target's action, in halves of its range."""
        policy_every: int = Field(2, ge=1)
        """Updates of the critics for each one of the policy and the targets."""

        search_space = {"alpha": "log(0.5,10)"}

    data = Dataset
    actions = ("continuous",)

    def __init__(self, config: Config, specs: EnvSpecs) -> None:
        super().__init__(config, specs)
        self.policy = networks.deterministic_actor(specs, config)
        self.loss = self.make_loss(
            TD3BCLoss,
            self.policy,
            networks.q_critics(specs, config, 2),
            alpha=config.alpha,
            action_spec=specs.action_spec,
            policy_noise=config.policy_noise,
            loss_function="l2",
        )
        of_actor = set(self.policy.parameters())
        critics = Adam(
            [p for p in self.loss.parameters() if p not in of_actor], config.lr, fused=True
        )
        actor = Adam(self.policy.parameters(), config.lr, fused=True)
        move_targets, norm = soft_update(self.loss, config.tau), config.max_grad_norm
        self.learner = Learner(
            self.loss,
            [
                Phase(critics, ["loss_qvalue"], norm),
                Phase(actor, ["loss_actor"], norm, every=config.policy_every, after=move_targets),
            ],
        )

    @stacked
    def update(self, minibatches: TensorDictBase) -> Metrics:
        return self.learner.update_each(minibatches)
