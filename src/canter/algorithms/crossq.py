"""CrossQ (Bhatt et al. 2024)."""

from pydantic import Field
from tensordict import TensorDictBase
from torch.optim import Adam

from canter._learner.learner import Learner
from canter._learner.phase import Phase
from canter.algorithms import networks
from canter.algorithms._configs import EntropyKeys, OffPolicyConfig, Schedule
from canter.algorithms._data.replay import Replay
from canter.algorithms._specs import EnvSpecs
from canter.algorithms.base import Algorithm, Metrics, stacked
from canter.objectives import CrossQLoss


class CrossQ(Algorithm):
    """SAC with batch statistics in place of target networks, for learning from few frames.

    Every layer has batch renormalisation. (s, a) and (s', a') pass through the critics as one
    batch, so that the statistics fit both:

        critics: (Q_i(s, a) - r - gamma (min_j Q_j(s', a') - alpha log policy(a' | s')))^2
        actor and alpha: as in SAC, once in `policy_every` updates

    No gradient passes through Q_j(s', a'). The defaults are the paper's, but the critics are
    narrower, and the learning rate falls, since the last policy is the one that is kept.

    >>> from canter.algorithms import CrossQ
    >>> from canter.trainers import Trainer
    >>> Trainer(CrossQ, "Pendulum-v1", total_frames=32, progress=False).train()["frames"]
    32
    """

    class Config(EntropyKeys, OffPolicyConfig):
        """CrossQ's settings."""

        schedule: Schedule = Schedule(final_lr=0.1)
        num_critics: int = Field(2, ge=1, le=1000)
        """Critics, of which the lowest value counts."""
        policy_every: int = Field(3, ge=1)
        """Updates of the critics for each one of the policy."""
        target_entropy: float | None = None
        """The entropy to aim at: by default -(action dimensions)."""

    data = Replay
    actions = ("continuous",)

    def __init__(self, config: Config, specs: EnvSpecs) -> None:
        super().__init__(config, specs)
        self.refuse_keys("tau", because="it has no target networks")
        self.policy = networks.stochastic_actor(specs, config, norm="batch")
        entropy = -specs.action_size if config.target_entropy is None else config.target_entropy
        self.loss = self.make_loss(
            CrossQLoss,
            self.policy,
            networks.q_critics(specs, config, config.num_critics, norm="batch"),
            num_qvalue_nets=config.num_critics,
            loss_function="l2",
            target_entropy=float(entropy),
            **config.alpha_options,
        )
        weights, norm = list(self.loss.parameters()), config.max_grad_norm
        of_actor = {*self.policy.parameters(), self.loss.log_alpha}
        critics, actor = (  # little momentum, since nothing else holds the targets back
            Adam(
                [p for p in weights if (p in of_actor) == own], config.lr, (0.5, 0.999), fused=True
            )
            for own in (False, True)
        )
        self.learner = Learner(
            self.loss,
            [
                Phase(critics, ["loss_qvalue"], norm),
                Phase(actor, ["loss_actor", "loss_alpha"], norm, every=config.policy_every),
            ],
        )

    @stacked
    def update(self, minibatches: TensorDictBase) -> Metrics:
        return self.learner.update_each(minibatches)
