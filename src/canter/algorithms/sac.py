"""Soft actor-critic (Haarnoja et al. 2019), and for discrete actions (Christodoulou 2019)."""

from pydantic import Field
from tensordict import TensorDictBase
from torch.optim import Adam

from canter._learner.learner import Learner
from canter._learner.phase import Phase
from canter.algorithms import networks
from canter.algorithms._configs import EntropyKeys, OffPolicyConfig
from canter.algorithms._data.replay import Replay
from canter.algorithms._specs import EnvSpecs
from canter.algorithms.base import Algorithm, Metrics, soft_update, stacked
from canter.objectives import DiscreteSACLoss, LossModule, SACLoss


class SAC(Algorithm):
    """Maximises the return plus alpha times the policy's entropy, and learns alpha too.

    Each update is one step on the sum of three terms, each of which trains only its own part.
    Q' are the target critics, which then move a share `tau` of the way to Q.

        V(s) = min_i Q_i(s, b) - alpha log policy(b | s), b ~ policy(s)   objectives.soft_value
        critics: (Q_i(s, a) - r - gamma V'(s'))^2, with V' from Q'        eq. 5
        actor:   -V(s), with gradients through the draw of b              eq. 9
        alpha:   -log(alpha) (log policy(b | s) + target_entropy)   objectives.temperature_loss

    No gradient passes through V', through Q's weights in the actor's term, or through the policy
    in alpha's. The policy is a Gaussian, squashed by tanh. For a discrete action, exact means
    replace the draws: `objectives.expected_soft_value`. The trainer gives the loss its `gamma`.
    With `replay.n_steps`, r is a discounted sum, and s' lies that many steps on.

    >>> from canter.algorithms import SAC
    >>> from canter.trainers import Trainer
    >>> trainer = Trainer(SAC, "Pendulum-v1", total_frames=32, warmup_frames=16, progress=False)
    >>> trainer.train()["frames"], trainer.learner.updates
    (32, 16)
    """

    class Config(EntropyKeys, OffPolicyConfig):
        """SAC's settings, beside those of `OffPolicyConfig`. `canter config sac` prints all."""

        num_critics: int = Field(2, ge=1, le=1000)
        """Critics, of which the lowest value counts."""
        target_entropy: float | None = None
        """The entropy to aim at: by default -(action dimensions), or 0.3 log(legal actions)."""

        env_defaults = {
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

        search_space = {"tau": "log(2e-3,5e-2)"}

    data = Replay

    def __init__(self, config: Config, specs: EnvSpecs) -> None:
        super().__init__(config, specs)
        self.policy = networks.stochastic_actor(specs, config)
        critics = networks.q_critics(
            specs, config, config.num_critics, per_action=specs.is_discrete
        )
        kind: type[LossModule] = SACLoss
        options: dict[str, object] = {"target_entropy": -float(specs.action_size)}
        if specs.is_discrete:
            kind, options = DiscreteSACLoss, {"target_entropy_weight": 0.3}
            options |= {"action_space": "categorical", "num_actions": specs.action_size}
        if config.target_entropy is not None:
            options["target_entropy"] = config.target_entropy
        self.loss = self.make_loss(
            kind,
            self.policy,
            critics,
            num_qvalue_nets=config.num_critics,
            loss_function="l2",
            **{"alpha_init": 1.0} | config.alpha_options,
            **options,
        )
        optimizer = Adam(self.loss.parameters(), config.lr, fused=True)
        move_targets = soft_update(self.loss, config.tau)
        self.learner = Learner(
            self.loss, [Phase(optimizer, max_grad_norm=config.max_grad_norm, after=move_targets)]
        )

    @stacked
    def update(self, minibatches: TensorDictBase) -> Metrics:
        """One step for each of a stack of minibatches from the replay buffer, [updates, rows]."""
        return self.learner.update_each(minibatches)
