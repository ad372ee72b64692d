"""Randomised ensembled double Q-learning (Chen et al. 2021)."""

from typing import ClassVar

from pydantic import Field
from tensordict import TensorDictBase
from torch.optim import Adam

from canter._config.base import Count
from canter._errors import UsageError
from canter._learner.learner import Learner
from canter._learner.phase import Phase
from canter.algorithms import networks
from canter.algorithms._configs import (
    REPLAYED_IMAGES,
    SMALL,
    EnvDefaults,
    OffPolicyConfig,
)
from canter.algorithms._data.replay import Replay
from canter.algorithms._specs import EnvSpecs
from canter.algorithms.base import Algorithm, Metrics, soft_update, stacked
from canter.objectives import (
    REDQLoss,
)


class REDQ(Algorithm):
    """SAC with many critics, and many updates for each frame.

    Each target takes the lowest of `subset_size` target critics, which are drawn anew for each
    update. The actor follows the mean of all the critics, once in `policy_every` updates.

    >>> from canter.algorithms import REDQ
    >>> from canter.trainers import Trainer
    >>> settings = {"total_frames": 8, "updates_per_frame": 1, "progress": False}
    >>> Trainer(REDQ, "Pendulum-v1", **settings).train()["frames"]
    8
    """

    class Config(OffPolicyConfig):
        """REDQ's settings."""

        updates_per_frame: float = 20.0
        frames_per_batch: int = 8
        lr: float = 3e-4
        num_critics: Count = Field(10, ge=1, le=1000)
        """Critics in the ensemble."""
        subset_size: Count = Field(2, ge=1)
        """Critics that are drawn for each target, of which the lowest value counts."""
        policy_every: Count = Field(20, ge=1)
        """Updates of the critics for each one of the policy."""

        env_defaults: ClassVar[EnvDefaults] = {
            "images": REPLAYED_IMAGES,
            "small": SMALL | {"total_frames": 5000, "minibatch_size": 64, "lr": 1e-3},
        }

    data = Replay
    actions = ("continuous",)

    def __init__(self, config: Config, specs: EnvSpecs) -> None:
        super().__init__(config, specs)
        if config.subset_size > config.num_critics:
            raise UsageError(
                f"subset_size={config.subset_size} cannot exceed num_critics={config.num_critics}"
            )
        self.policy = networks.stochastic_actor(specs, config)
        self.loss = self.make_loss(
            REDQLoss,
            self.policy,
            networks.q_critics(specs, config, config.num_critics),
            num_qvalue_nets=config.num_critics,
            sub_sample_len=config.subset_size,
            loss_function="l2",
            min_alpha=None,
            max_alpha=None,
            target_entropy=-float(specs.action_size),
        )
        of_actor, weights = (
            {*self.policy.parameters(), self.loss.log_alpha},
            [*self.loss.parameters()],
        )
        critics = Adam([p for p in weights if p not in of_actor], config.lr, fused=True)
        actor = Adam([p for p in weights if p in of_actor], config.lr, fused=True)
        move_targets, norm = soft_update(self.loss, config.tau), config.max_grad_norm
        self.learner = Learner(
            self.loss,
            [
                Phase(critics, ["loss_qvalue"], norm, after=move_targets),
                Phase(actor, ["loss_actor", "loss_alpha"], norm, every=config.policy_every),
            ],
        )

    @stacked
    def update(self, minibatches: TensorDictBase) -> Metrics:
        return self.learner.update_each(minibatches)
