"""Twin delayed DDPG (Fujimoto et al. 2018)."""

from pydantic import Field
from tensordict import TensorDictBase
from tensordict.nn import TensorDictSequential
from torch.optim import Adam

from canter._learner.learner import Learner
from canter._learner.phase import Phase
from canter.algorithms import networks
from canter.algorithms._configs import OffPolicyConfig
from canter.algorithms._data.replay import Replay
from canter.algorithms._specs import EnvSpecs
from canter.algorithms.base import Algorithm, Metrics, soft_update, stacked
from canter.modules import AdditiveGaussianModule
from canter.objectives import TD3Loss


class TD3(Algorithm):
    """DDPG with two critics, smoothed targets and a delayed policy. A prime marks a target network.

        a' = policy'(s') + clipped noise                      objectives.smoothed_action
        critics: (Q_i(s, a) - r - gamma min_j Q'_j(s', a'))^2
        actor:   -Q_1(s, policy(s)), and then the targets move, once in `policy_every` updates

    >>> from canter.algorithms import TD3
    >>> from canter.trainers import Trainer
    >>> Trainer(TD3, "Pendulum-v1", total_frames=16, progress=False).train()["frames"]
    16
    """

    class Config(OffPolicyConfig):
        """TD3's settings."""

        exploration_noise: float = Field(0.1, ge=0)
        """The deviation of the noise on collected actions, in halves of their range."""
        policy_noise: float = Field(0.2, ge=0)
        """The deviation of the noise on the target's action, likewise."""
        policy_every: int = Field(2, ge=1)
        """Updates of the critics for each one of the policy and the targets."""

        search_space = {"tau": "log(2e-3,5e-2)", "exploration_noise": "uniform(0.05,0.5)"}

    data = Replay
    actions = ("continuous",)

    def __init__(self, config: Config, specs: EnvSpecs) -> None:
        super().__init__(config, specs)
        self.policy = networks.deterministic_actor(specs, config)
        noise = config.exploration_noise
        explore = AdditiveGaussianModule(specs.action_spec, noise, noise)
        self.exploration_policy = TensorDictSequential(self.policy, explore)
        self.loss = self.make_loss(
            TD3Loss,
            self.policy,
            networks.q_critics(specs, config, 2),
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
