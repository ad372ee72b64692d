"""The SAC recipe."""

from typing import Any, ClassVar

from pydantic import Field

from canter.objectives import DiscreteSACLoss, LossModule, SACLoss
from canter.trainers._config.base import Count, Number
from canter.trainers._loops.off_policy import SMALL, OffPolicy, OffPolicyConfig
from canter.trainers._networks.border import Border
from canter.trainers._networks.critics import choice_critic, critic, ensemble, stochastic_actor


class SACConfig(OffPolicyConfig):
    """SAC's settings.

    >>> from canter.trainers import SACConfig
    >>> SACConfig(replay={"capacity": "1e5"}).replay.capacity
    100000
    """

    num_critics: Count = Field(2, ge=1, le=1000)
    """Critics, of which the lowest value counts."""
    alpha: Number = Field(1.0, gt=0)
    """The weight of entropy at the start. It is then learned."""
    target_entropy: Number | None = None
    """What entropy is steered to: by default -1 for each number, or 0.3 log(legal actions)."""


class SACTrainer(OffPolicy):
    """Soft actor-critic, for bounded Box actions or one Discrete. It is used like `PPOTrainer`.

    >>> from canter.trainers import SACTrainer
    >>> trainer = SACTrainer("Pendulum-v1", total_frames=32, warmup_frames=16, progress=False)
    >>> trainer.train()["frames"], trainer.learner.updates
    (32, 16)
    """

    _algorithm, _config_class, _error_power = "sac", SACConfig, 1
    _columns = ("loss_actor", "loss_qvalue", "loss_alpha", "alpha", "entropy", "grad_norm", "lr")
    _defaults: ClassVar[Any] = {
        "small": SMALL,
        "discrete": {
            "total_frames": 80_000,
            "num_envs": 8,
            "frames_per_batch": 64,
            "updates_per_frame": 0.25,
            "minibatch_size": 128,
            "normalize_observations": True,
            "alpha": 0.2,
            "tau": 0.02,
            "schedule": {"lr": "linear"},
            "replay": {"n_steps": 3},
        },
    }

    _actor = staticmethod(stochastic_actor)

    def _loss_of(self, actor: Any, border: Border) -> LossModule:
        config, entropy = self.config, self.config.target_entropy
        if entropy is None:
            entropy = "auto" if border.discrete else -float(border.size)
        options = {"num_qvalue_nets": config.num_critics, "loss_function": "l2"}
        options |= {"alpha_init": config.alpha, "target_entropy": entropy}
        kind = choice_critic if border.discrete else critic
        critics = ensemble(kind, config, border, config.num_critics)
        if not border.discrete:
            return self._new_loss(SACLoss, actor, critics, **options)
        options |= {"action_space": "categorical", "num_actions": border.size}
        options["target_entropy_weight"] = 0.3
        return self._new_loss(DiscreteSACLoss, actor, critics, **options)
