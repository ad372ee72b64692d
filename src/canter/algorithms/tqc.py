"""Truncated quantile critics (Kuznetsov et al. 2020)."""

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
from canter.objectives import TQCLoss


class TQC(Algorithm):
    """SAC with critics that learn quantiles of the return. Dropping the highest curbs optimism.

        z = the target critics' quantiles at (s', a'), but the highest   objectives.truncated_atoms
        y = r + gamma (z - alpha log policy(a' | s'))
        critics: each quantile regresses on all of y                 objectives.quantile_huber_loss
        actor:   alpha log policy(b | s) - the mean of all quantiles at (s, b)

    >>> from canter.algorithms import TQC
    >>> from canter.trainers import Trainer
    >>> Trainer(TQC, "Pendulum-v1", total_frames=32, progress=False).train()["frames"]
    32
    """

    class Config(EntropyKeys, OffPolicyConfig):
        """TQC's settings."""

        num_critics: int = Field(2, ge=1, le=1000)
        """Critics, whose quantiles are pooled."""
        quantiles: int = Field(25, ge=1, le=1000)
        """Quantiles that each critic learns."""
        dropped_quantiles: int = Field(2, ge=0)
        """How many of the highest a target leaves out, for each critic."""
        target_entropy: float | None = None
        """The entropy to aim at: by default -(action dimensions)."""

        search_space = {"dropped_quantiles": "int(0,5)"}

        @model_validator(mode="after")
        def _check_dropped(self) -> Self:
            if self.dropped_quantiles >= self.quantiles:
                raise ValueError(f"dropped_quantiles must be below quantiles={self.quantiles}")
            return self

    data = Replay
    actions = ("continuous",)

    def __init__(self, config: Config, specs: EnvSpecs) -> None:
        super().__init__(config, specs)
        self.policy = networks.stochastic_actor(specs, config)
        entropy = -specs.action_size if config.target_entropy is None else config.target_entropy
        self.loss = self.make_loss(
            TQCLoss,
            self.policy,
            networks.q_critics(specs, config, config.num_critics, outputs=config.quantiles),
            num_qvalue_nets=config.num_critics,
            top_quantiles_to_drop_per_net=config.dropped_quantiles,
            target_entropy=float(entropy),
            **config.alpha_options,
        )
        optimizer = Adam(self.loss.parameters(), config.lr, fused=True)
        move_targets = soft_update(self.loss, config.tau)
        self.learner = Learner(
            self.loss, [Phase(optimizer, max_grad_norm=config.max_grad_norm, after=move_targets)]
        )

    @stacked
    def update(self, minibatches: TensorDictBase) -> Metrics:
        return self.learner.update_each(minibatches)
