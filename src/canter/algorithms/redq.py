"""Randomised ensembled double Q-learning (Chen et al. 2021)."""

from typing import Self

from pydantic import Field, model_validator
from tensordict import TensorDictBase
from torch.optim import Adam

from canter._learner.learner import Learner
from canter._learner.phase import Phase
from canter.algorithms import networks
from canter.algorithms._configs import EntropyKeys, OffPolicyConfig
from canter.algorithms._data.replay import Replay
from canter.algorithms._specs import EnvSpecs
from canter.algorithms.base import Algorithm, Metrics, soft_update, stacked
from canter.objectives import REDQLoss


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

    class Config(EntropyKeys, OffPolicyConfig):
        """REDQ's settings."""

        updates_per_frame: float = 20.0
        frames_per_batch: int = 8
        lr: float = 3e-4
        num_critics: int = Field(10, ge=1, le=1000)
        """Critics in the ensemble."""
        subset_size: int = Field(2, ge=1)
        """Critics that are drawn for each target, of which the lowest value counts."""
        policy_every: int = Field(20, ge=1)
        """Updates of the critics for each one of the policy."""

        env_defaults = {
            "images": {"lr": 2.5e-4},
            "small": {"total_frames": 5000, "minibatch_size": 64, "lr": 1e-3},
        }

        @model_validator(mode="after")
        def _check_subset(self) -> Self:
            if self.subset_size > self.num_critics:
                raise ValueError(
                    f"subset_size={self.subset_size} cannot exceed num_critics={self.num_critics}"
                )
            return self

    data = Replay
    actions = ("continuous",)

    def __init__(self, config: Config, specs: EnvSpecs) -> None:
        super().__init__(config, specs)
        self.policy = networks.stochastic_actor(specs, config)
        self.loss = self.make_loss(
            REDQLoss,
            self.policy,
            networks.q_critics(specs, config, config.num_critics),
            num_qvalue_nets=config.num_critics,
            sub_sample_len=config.subset_size,
            loss_function="l2",
            target_entropy=-float(specs.action_size),
            **{"min_alpha": None, "max_alpha": None} | config.alpha_options,
        )
        weights = list(self.loss.parameters())
        of_actor = {*self.policy.parameters(), self.loss.log_alpha}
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
