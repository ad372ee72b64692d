"""QMIX (Rashid et al. 2018), and value-decomposition networks (Sunehag et al. 2018)."""

from typing import Literal

from pydantic import Field
from tensordict import TensorDictBase
from tensordict.nn import TensorDictSequential
from torch.optim import Adam

from canter._learner.learner import Learner
from canter._learner.phase import Phase
from canter.algorithms import networks
from canter.algorithms._configs import OffPolicyConfig, RecurrentKeys, ReplayConfig, Schedule
from canter.algorithms._data.team import TeamReplay
from canter.algorithms._specs import EnvSpecs
from canter.algorithms.base import Algorithm, Metrics, soft_update, stacked
from canter.objectives import QMixerLoss


class QMIX(Algorithm):
    """Double DQN for agents that cooperate. Each acts on its own observation.

    A mixer makes the team's value of the agents' own. It rises with each of them, so the team's
    best action is the best of each agent. A prime marks a target network.

        Q(s, a) = mixer(Q_1(o_1, a_1), ..., Q_n(o_n, a_n); s)
        (Q(s, a) - r - gamma Q'(s', a'))^2, with a'_i = argmax Q_i(o'_i, .)

    With `replay.n_steps`, r is a discounted sum, and s' lies that many steps on.

    >>> from canter.algorithms import QMIX
    >>> from canter.trainers import Trainer
    >>> env = "pettingzoo/mpe2.simple_spread_v4"
    >>> Trainer(QMIX, env, total_frames=256, progress=False).train()["frames"]
    256
    """

    class Config(RecurrentKeys, OffPolicyConfig):
        """QMIX's settings."""

        total_frames: int = 300_000
        num_envs: int = 16
        frames_per_batch: int = 64
        minibatch_size: int = 128
        updates_per_frame: float = 0.125
        hidden: tuple[int, ...] = (128, 128)
        gamma: float = 0.97
        tau: float = 0.02
        max_grad_norm: float | None = 10.0
        normalize_observations: bool = True
        schedule: Schedule = Schedule(lr="linear")
        replay: ReplayConfig = ReplayConfig(capacity=100_000, n_steps=5)
        mixer: Literal["qmix", "vdn"] = "qmix"
        """A network with weights from the state, or the sum of the agents' values."""
        mixer_size: int = Field(32, ge=1, le=16_384)
        """The size of that network's hidden layer."""
        share_params: bool = True
        """Whether the agents use one network, which also reads who they are, or one each."""
        final_epsilon: float = Field(0.02, ge=0, le=1)
        """The chance of a random action in the end. It starts at 1."""
        exploration_fraction: float = Field(0.2, gt=0, le=1)
        """The share of the schedule over which that chance falls."""

        env_defaults = {"batched": {"num_envs": 64}}

    config: Config
    data = TeamReplay

    def __init__(self, config: Config, specs: EnvSpecs) -> None:
        super().__init__(config, specs)
        self.policy = networks.q_actor(specs, config)
        self.epsilon_greedy = networks.epsilon_greedy(specs)
        self.exploration_policy = TensorDictSequential(self.policy, self.epsilon_greedy)
        mixer = networks.mixer(specs, config, config.mixer_size if config.mixer == "qmix" else None)
        self.loss = self.make_loss(QMixerLoss, self.policy, mixer, double_dqn=True)
        self.loss.set_keys(local_value=specs.key("chosen_action_value"))
        optimizer = Adam(self.loss.parameters(), config.lr, fused=True)
        move_targets = soft_update(self.loss, config.tau)
        self.learner = Learner(
            self.loss, [Phase(optimizer, max_grad_norm=config.max_grad_norm, after=move_targets)]
        )

    @stacked
    def update(self, minibatches: TensorDictBase) -> Metrics:
        return self.learner.update_each(minibatches)

    def anneal(self, progress: float) -> Metrics:
        fallen = min(progress / self.config.exploration_fraction, 1)
        epsilon = 1 - (1 - self.config.final_epsilon) * fallen
        self.epsilon_greedy.eps.fill_(epsilon)
        return {"epsilon": epsilon}
