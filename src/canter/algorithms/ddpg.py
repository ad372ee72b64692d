"""Deep deterministic policy gradient (Lillicrap et al. 2016)."""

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
from canter.objectives import DDPGLoss


class DDPG(Algorithm):
    """A deterministic policy that climbs one critic. A prime marks a target network.

        critic: (Q(s, a) - r - gamma Q'(s', policy'(s')))^2
        actor:  -Q(s, policy(s))

    >>> from canter.algorithms import DDPG
    >>> from canter.trainers import Trainer
    >>> Trainer(DDPG, "Pendulum-v1", total_frames=16, progress=False).train()["frames"]
    16
    """

    class Config(OffPolicyConfig):
        """DDPG's settings."""

        exploration_noise: float = Field(0.1, ge=0)
        """The deviation of the noise on collected actions, in halves of their range."""

    data = Replay
    actions = ("continuous",)

    def __init__(self, config: Config, specs: EnvSpecs) -> None:
        super().__init__(config, specs)
        self.policy = networks.deterministic_actor(specs, config)
        noise = config.exploration_noise
        explore = AdditiveGaussianModule(specs.action_spec, noise, noise)
        self.exploration_policy = TensorDictSequential(self.policy, explore)
        critic = networks.q_critic(specs, config)
        self.loss = self.make_loss(DDPGLoss, self.policy, critic, delay_actor=True)
        optimizer = Adam(self.loss.parameters(), config.lr, fused=True)
        move_targets = soft_update(self.loss, config.tau)
        self.learner = Learner(
            self.loss, [Phase(optimizer, max_grad_norm=config.max_grad_norm, after=move_targets)]
        )

    @stacked
    def update(self, minibatches: TensorDictBase) -> Metrics:
        return self.learner.update_each(minibatches)
