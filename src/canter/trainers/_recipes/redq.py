"""The REDQ recipe."""

from typing import Any, ClassVar

from pydantic import Field

from canter._errors import UsageError
from canter.objectives import LossModule, REDQLoss, SoftUpdate
from canter.trainers._config.base import Count
from canter.trainers._loops.agent import defaults
from canter.trainers._loops.off_policy import SMALL, OffPolicy, OffPolicyConfig
from canter.trainers._networks.border import Border
from canter.trainers._networks.critics import critic, ensemble, stochastic_actor
from canter.trainers._phase import Phase


@defaults(updates_per_frame=20.0, frames_per_batch=8, lr=3e-4)
class REDQConfig(OffPolicyConfig):
    """REDQ's settings.

    >>> from canter.trainers import REDQConfig
    >>> REDQConfig(num_critics=5).updates_per_frame
    20.0
    """

    num_critics: Count = Field(10, ge=1, le=1000)
    """Critics in the ensemble."""
    subset_size: Count = Field(2, ge=1)
    """Critics that are drawn for each target, of which the lowest value counts."""
    policy_every: Count = Field(20, ge=1)
    """Updates of the critics for each one of the policy."""


class REDQTrainer(OffPolicy):
    """SAC with many critics and many updates for each frame. It is used like `PPOTrainer`.

    >>> from canter.trainers import REDQTrainer
    >>> settings = {"total_frames": 8, "updates_per_frame": 1, "progress": False}
    >>> REDQTrainer("Pendulum-v1", **settings).train()["frames"]
    8
    """

    _algorithm, _config_class, _update_seconds = "redq", REDQConfig, 3e-3
    _columns = ("loss_actor", "loss_qvalue", "loss_alpha", "lr")
    _defaults: ClassVar[Any] = {
        "small": SMALL | {"total_frames": 5000, "minibatch_size": 64, "lr": 1e-3}
    }

    _actor = staticmethod(stochastic_actor)

    def _loss_of(self, actor: Any, border: Border) -> LossModule:
        config = self.config
        if config.subset_size > config.num_critics:
            raise UsageError(
                f"subset_size={config.subset_size} cannot exceed num_critics={config.num_critics}"
            )
        return self._new_loss(
            REDQLoss,
            actor,
            ensemble(critic, config, border, config.num_critics),
            num_qvalue_nets=config.num_critics,
            sub_sample_len=config.subset_size,
            loss_function="l2",
            min_alpha=None,
            max_alpha=None,
            target_entropy=-float(border.size),
        )

    def _phases(self, loss: Any) -> list[Phase]:
        config, follow = self.config, SoftUpdate(loss, tau=self.config.tau).step
        actors = {*loss.actor_network.parameters(), loss.log_alpha}
        first = self._adam(p for p in loss.parameters() if p not in actors)
        rest = self._adam(p for p in loss.parameters() if p in actors)
        return [
            Phase(first, ["loss_qvalue"], config.max_grad_norm, after=follow),
            Phase(rest, ["loss_actor", "loss_alpha"], config.max_grad_norm, config.policy_every),
        ]
