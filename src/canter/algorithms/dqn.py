"""Deep Q-learning (Mnih et al. 2015), with the parts of Rainbow (Hessel et al. 2018)."""

from typing import Literal, Self

import torch
from pydantic import Field, model_validator
from tensordict import TensorDictBase
from tensordict.nn import TensorDictSequential
from torch.optim import Adam

from canter._learner.learner import Learner
from canter._learner.phase import Phase
from canter.algorithms import networks
from canter.algorithms._configs import OffPolicyConfig, RecurrentKeys, ReplayConfig, Schedule
from canter.algorithms._data.replay import Replay
from canter.algorithms._specs import EnvSpecs
from canter.algorithms.base import Algorithm, Metrics, soft_update, stacked
from canter.objectives import DistributionalDQNLoss, DQNLoss, HardUpdate, QuantileDQNLoss

_LOSSES: dict[str | None, type[DQNLoss]] = {
    None: DQNLoss,
    "categorical": DistributionalDQNLoss,
    "quantile": QuantileDQNLoss,
}


class DQN(Algorithm):
    """Learns the value of each discrete action, and explores with a falling chance of a random one.

    With Q' the target network, each update minimises:

        a' = argmax Q(s', .), or without `double` of Q'     objectives.greedy_value
        (Q(s, a) - r - gamma Q'(s', a'))^2

    With a `distribution`, Q is the mean of returns Z, which learn from r + gamma Z'(s', a'):

        "categorical": the cross-entropy                    objectives.projected_distribution
        "quantile":    quantile regression                  objectives.quantile_huber_loss

    >>> from canter.algorithms import DQN
    >>> from canter.trainers import Trainer
    >>> trainer = Trainer(DQN, "CartPole-v1", total_frames=256, progress=False)
    >>> trainer.train()["frames"], len(trainer.replay), trainer.learner.updates
    (256, 256, 32)
    """

    class Config(RecurrentKeys, OffPolicyConfig):
        """DQN's settings."""

        total_frames: int = 300_000
        num_envs: int = 8
        frames_per_batch: int = 64
        minibatch_size: int = 128
        updates_per_frame: float = 0.25
        hidden: tuple[int, ...] = (128, 128)
        tau: float = 0.02
        max_grad_norm: float | None = 10.0
        schedule: Schedule = Schedule(lr="linear")
        replay: ReplayConfig = ReplayConfig(capacity=100_000, n_steps=3)
        double: bool = True
        """Let the online network choose the next action, and the target network value it."""
        dueling: bool = True
        """Split the network's output into a state's value and the actions' advantages."""
        noisy: bool = False
        """Also explore by learned noise on the weights."""
        distribution: Literal["categorical", "quantile"] | None = None
        """Learn the distribution of returns: the chances of fixed ones, or its quantiles."""
        atoms: int = Field(51, ge=2, le=1000)
        """How many returns or quantiles that distribution has."""
        value_range: tuple[float, float] | None = None
        """With "categorical", the lowest and the highest discounted return, as in [0,100]."""
        target_every: int | None = Field(None, ge=1)
        """Copy the target network after so many updates, and do not move it by `tau`."""
        final_epsilon: float = Field(0.02, ge=0, le=1)
        """The chance of a random action in the end. It starts at 1."""
        exploration_fraction: float = Field(0.2, gt=0, le=1)
        """The share of the schedule over which that chance falls."""

        env_defaults = {
            "small": {"total_frames": 150_000, "hidden": (64, 64), "replay": {"n_steps": 10}},
            "images": {
                "total_frames": 1_000_000,
                "hidden": (),
                "lr": 1e-4,
                "minibatch_size": 64,
                "target_every": 500,
                "replay": {"capacity": 100_000, "compact": True},
            },
            "goals": {"total_frames": 100_000, "replay": {"hindsight": "future"}},
            "boards": {
                "lr": 5e-4,
                "num_envs": 16,
                "updates_per_frame": 0.125,
                "target_every": 250,
                "exploration_fraction": 0.1,
                "replay": {"compact": False},
            },
        }

        search_space = {
            "exploration_fraction": "uniform(0.05,0.5)",
            "final_epsilon": "log(1e-3,0.2)",
        }

        @model_validator(mode="after")
        def _check_range(self) -> Self:
            if (self.distribution == "categorical") != (self.value_range is not None):
                raise ValueError(
                    "distribution=categorical and value_range=[LOW,HIGH] go together; "
                    "distribution=quantile needs no range"
                )
            if self.value_range and self.value_range[0] >= self.value_range[1]:
                raise ValueError("value_range must rise")
            return self

    config: Config
    data = Replay
    actions = ("discrete",)

    def __init__(self, config: Config, specs: EnvSpecs) -> None:
        super().__init__(config, specs)
        self.policy = networks.q_actor(
            specs,
            config,
            dueling=config.dueling,
            noisy=config.noisy,
            support=torch.linspace(*config.value_range, config.atoms)
            if config.value_range
            else None,
            quantiles=config.atoms if config.distribution == "quantile" else None,
        )
        self.epsilon_greedy = networks.epsilon_greedy(specs)
        self.exploration_policy = TensorDictSequential(self.policy, self.epsilon_greedy)
        # Huber's loss, the paper's, would discount the rare large errors at an episode's end.
        self.loss = self.make_loss(
            _LOSSES[config.distribution],
            self.policy,
            loss_function="l2",
            double_dqn=config.double,
            action_space="categorical",
        )
        if config.target_every is None:
            move_target = soft_update(self.loss, config.tau)
        else:
            move_target = HardUpdate(
                self.loss, value_network_update_interval=config.target_every
            ).step
        optimizer = Adam(self.loss.parameters(), config.lr, fused=True)
        self.learner = Learner(
            self.loss, [Phase(optimizer, max_grad_norm=config.max_grad_norm, after=move_target)]
        )

    @stacked
    def update(self, minibatches: TensorDictBase) -> Metrics:
        return self.learner.update_each(minibatches)

    def anneal(self, progress: float) -> Metrics:
        fallen = min(progress / self.config.exploration_fraction, 1)
        epsilon = 1 - (1 - self.config.final_epsilon) * fallen
        self.epsilon_greedy.eps.fill_(epsilon)
        return {"epsilon": epsilon}
