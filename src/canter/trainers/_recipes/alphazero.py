"""The AlphaZero recipe: a search plays itself, and its network learns what the search found."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal

import torch
from pydantic import Field
from tensordict import TensorDictBase
from torch import nn

from canter._errors import UsageError
from canter._keys import leaves
from canter.collectors import Collector, MultiSyncCollector
from canter.data import LazyTensorStorage, TensorDictReplayBuffer
from canter.envs import EnvBase
from canter.search import GumbelSearch, PUCTSearch
from canter.search._models import EnvModel
from canter.trainers._config.base import Count, Group, Number
from canter.trainers._envs.sources import EnvSource
from canter.trainers._episodes import EpisodeLog
from canter.trainers._loops.agent import Agent, AgentConfig, Schedule, defaults, with_sizes
from canter.trainers._loops.selfplay import Games, PolicyValue, SelfPlayLoss, side_of, value_targets
from canter.trainers.learner import Learner


class Positions(Group):
    """The replay buffer."""

    capacity: Count = Field(default=100_000, ge=1, le=10**9)
    """The newest positions that are kept to learn from."""


@defaults(
    total_frames=400_000,
    num_envs=256,
    hidden=(256, 256),
    activation="relu",
    gamma=1.0,
    lr=3e-3,
    schedule=Schedule(final_lr=0, frames=None),
    max_grad_norm=None,
    normalize_observations=False,
    eval_episodes=100,
)
class AlphaZeroConfig(AgentConfig):
    """AlphaZero's settings. Those that are not given get defaults that fit the size of the game.

    >>> from canter.trainers import AlphaZeroConfig
    >>> AlphaZeroConfig(simulations="64").simulations
    64
    """

    search: Literal["puct", "gumbel"] = "puct"
    """The search that plays."""
    simulations: Count = Field(32, ge=1, le=1_000_000)
    """Simulations for each move, in training and in evaluation."""
    frames_per_batch: Count = Field(4096, ge=1, le=2**26)
    """Moves that are played between updates, in all games together."""
    replay: Positions = Positions()
    """The replay buffer."""
    minibatch_size: Count = Field(256, ge=1, le=2**20)
    """Positions in each gradient step."""
    updates_per_frame: Number = Field(1 / 64, gt=0, le=100)
    """Gradient steps for each move played."""
    lmbda: Number = Field(0.7, ge=0, le=1)
    """The value's target: 0 is the next position's search value, and 1 the game's result."""
    critic_coeff: Number = Field(1.0, ge=0)
    """The weight of the value's squared error."""
    weight_decay: Number = Field(0.01, ge=0)
    """AdamW's weight decay."""


_SMALL = {"total_frames": 100_000, "hidden": (128, 128)}
_SMALL_INPUTS = 40  # numbers in an observation
_STEPS = 16  # of each game in a batch


class AlphaZeroTrainer(Agent):
    """Trains a search by self-play (Silver et al. 2018), in a stateless env.

    Its `policy` is the search, and `policy.network` plays without one. A two-player game is
    evaluated by a match against plain UCT with as many simulations. The arguments are those of
    `PPOTrainer`.

    >>> from canter.trainers import AlphaZeroTrainer
    >>> trainer = AlphaZeroTrainer("native/TicTacToe", total_frames=4096, progress=False)
    >>> trainer.train()["frames"]
    4096
    >>> trainer.evaluate(episodes=4).lengths[0] <= 9
    True
    """

    _algorithm = "alphazero"
    _config_class = AlphaZeroConfig
    _columns = ("loss_policy", "loss_value", "entropy", "grad_norm", "lr")
    _takes_ranks = False
    _update_seconds = 5e-4  # an update, or a simulation's call of the model

    @classmethod
    def _open_source(cls, env: Any, config: Any) -> EnvSource:
        if config.transforms:
            raise UsageError("alphazero takes no transforms: make them part of the stateless env")
        return super()._open_source(env, config)

    @classmethod
    def _settle(cls, config: Any, env: EnvBase) -> AlphaZeroConfig:
        model = EnvModel(env)
        inputs = sum(shape.numel() for shape in model.shapes.values())
        usual = _SMALL if inputs <= _SMALL_INPUTS else {}
        if "frames_per_batch" not in config.model_fields_set:
            usual = usual | {"frames_per_batch": _STEPS * config.num_envs}
        chosen = "capacity" in config.replay.model_fields_set
        config = with_sizes(config, usual, Games(model.env, 1), _STEPS, 1)
        if (frames := config.frames_per_batch) > config.replay.capacity:
            if chosen:
                raise UsageError(
                    f"replay.capacity={config.replay.capacity} cannot hold one batch of "
                    f"frames_per_batch={frames}"
                )
            config = config._updated({"replay": {"capacity": frames}})
        calls = config.updates_per_frame + config.simulations / config.num_envs
        return cls._decided(config, calls * config.total_frames)

    @classmethod
    def _make_policy(cls, config: Any, env: EnvBase) -> nn.Module:
        game = copy.deepcopy(EnvModel(env).env)  # `env` is about to be closed
        return _search(config, game, PolicyValue(game, config), compile=False)

    def _assemble(self, env: EnvBase) -> tuple[Any, Callable[[Any], Any], Mapping[str, Any]]:
        config = self.config
        search: Any = self._make_policy(config, env).to(config.device)
        self.policy, self._network = search, search.network
        game = self._source.one()
        game.set_seed(config.seed)
        player = _search(config, game, search.network, config.compile)
        groups = self._scheduled(self._network.parameters())
        optimizer = torch.optim.AdamW(
            groups, config.lr, weight_decay=config.weight_decay, fused=True
        )
        loss = self._new_loss(SelfPlayLoss, self._network, critic_coeff=config.critic_coeff)
        self.learner = Learner(
            loss, optimizer, max_grad_norm=config.max_grad_norm, compile=config.compile
        )
        self.replay = TensorDictReplayBuffer(
            storage=LazyTensorStorage(config.replay.capacity, device=config.device)
        )
        self._episodes, self._reward = EpisodeLog(config.num_envs), env.reward_key
        options = {
            "frames_per_batch": config.frames_per_batch,
            "total_frames": config.total_frames,
            "storing_device": config.device,
        }
        collector: Any
        if workers := config.num_workers:
            make = partial(_games, self._source, config.num_envs // workers)
            collector = MultiSyncCollector(
                make, player, num_workers=workers, cat_results=0, timeout=config.timeout, **options
            )
        else:
            collector = Collector(Games(game, config.num_envs), player, **options)
        collector.set_seed(config.seed)
        parts = {"learner": self.learner, "replay": self.replay, "episodes": self._episodes}
        return collector, self._learn, parts

    def _on_batch(self) -> None:
        batch = self.batch
        reward = batch.get(("next", self._reward)).reshape(batch.shape)
        ended = batch.get(("next", "done")).reshape(batch.shape)
        self._episodes.add(reward * side_of(batch)[..., 0], ended, None)

    def _learn(self, batch: TensorDictBase) -> dict[str, Any]:
        config, network = self.config, self._network
        reward = batch.get(("next", self._reward)).reshape(batch.shape)
        targets = value_targets(batch, reward, network, config.gamma, config.lmbda)
        positions = batch.select(*network.in_keys, "search_probs").set("value_target", targets)
        self.replay.extend(positions.reshape(-1))

        lr = self._set_lr()
        updates = max(round(config.updates_per_frame * batch.numel()), 1)
        seen = [
            self.learner.update(self.replay.sample(config.minibatch_size)) for _ in range(updates)
        ]
        with self._observing():
            network.features.observe(leaves(batch), None)
        self.collector.update_policy_weights_()
        metrics = {name: sum(out[name] for out in seen) / updates for name in seen[0].keys()}  # noqa: SIM118
        return {**self._episodes.metrics(), **metrics, "lr": lr}


def _games(source: EnvSource, count: int) -> EnvBase:
    return Games(source.one(), count, searched=False)


def _search(config: AlphaZeroConfig, game: EnvBase, network: nn.Module, compile: bool) -> nn.Module:
    kind: Any = PUCTSearch if config.search == "puct" else partial(GumbelSearch, value_scale=0.1)
    return kind(game, network, config.simulations, gamma=config.gamma, compile=compile)
