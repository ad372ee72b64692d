"""Games that a search plays against itself."""

import random
from functools import partial
from typing import Literal, SupportsFloat

import numpy as np
import torch
from pydantic import Field
from tensordict import TensorDictBase
from torch import nn

from canter._config.base import Group
from canter._errors import UsageError
from canter._keys import leaves
from canter._sources.env_source import Env, EnvSource
from canter._sources.episodes import EpisodeLog
from canter._trees import Options, Saved, State
from canter.algorithms._configs import AlgorithmConfig, Schedule
from canter.algorithms._data.sampled import SampledData
from canter.algorithms._data.sizes import with_compile, with_sizes
from canter.algorithms._specs import GameSpecs
from canter.algorithms.base import Algorithm
from canter.collectors import Collector, MultiSyncCollector
from canter.data import LazyTensorStorage, TensorDictReplayBuffer
from canter.envs import EnvBase
from canter.envs._layout import chosen
from canter.envs._plain_data.modules import ModuleData
from canter.envs._specs import ROLES
from canter.search._models import EnvModel

_SMALL_INPUTS = 40  # numbers in an observation
_STEPS = 16  # of each game in a batch
_CALL_SECONDS = 5e-4  # what capture saves in an update, or in a simulation's call of the model


class Positions(Group):
    """The replay buffer."""

    capacity: int = Field(default=100_000, ge=1, le=10**9)
    """The newest positions that are kept to learn from."""


class SelfPlayConfig(AlgorithmConfig):
    """The settings for `SelfPlay`. A frame is one move, and a small game has at most 40 inputs.

    >>> from canter.algorithms import SelfPlayConfig
    >>> SelfPlayConfig(simulations="64").simulations
    64
    """

    env_defaults = {"small": {"total_frames": 100_000, "hidden": (128, 128)}}

    total_frames: int = 400_000
    num_envs: int = 256
    frames_per_batch: int = 4096
    hidden: tuple[int, ...] = (256, 256)
    activation: Literal["tanh", "relu", "elu", "silu"] = "relu"
    gamma: float = 1.0
    lr: float = 3e-3
    schedule: Schedule = Schedule(final_lr=0)
    max_grad_norm: float | None = None
    normalize_observations: bool = False
    eval_episodes: int = 100
    simulations: int = Field(32, ge=1, le=1_000_000)
    """Simulations for each move, in training and in evaluation."""
    replay: Positions = Positions()
    """The replay buffer."""
    minibatch_size: int = Field(256, ge=1, le=2**20)
    """Positions in each gradient step."""
    updates_per_frame: float = Field(1 / 64, gt=0, le=100)
    """Gradient steps for each move played."""


class SelfPlay(SampledData):
    """A search plays games of a stateless env, and `update` gets minibatches of their positions.

    Its config is a `SelfPlayConfig`, and `specs.game` is the env for the search. What `prepare`
    makes of each batch of games goes into the replay buffer.

    >>> from canter.algorithms import AlphaZero, SelfPlay
    >>> AlphaZero.data is SelfPlay
    True
    """

    config_type = SelfPlayConfig
    takes_ranks = False
    config: SelfPlayConfig

    def __init__(self, kind: type[Algorithm], env: Env, config: AlgorithmConfig) -> None:
        super().__init__(kind, env, config)
        if config.transforms:
            raise UsageError(
                f"{self.name} takes no transforms: make them part of the stateless env"
            )
        if config.ray.address is not None:
            raise UsageError(f"{self.name} does not run on Ray: give num_workers alone")

    def read_specs(self, env: EnvBase) -> None:
        self._model = EnvModel(env)
        self._game = game = self.source.one()
        game.set_seed(self.config.seed)
        model, observed = self._model, game.observation_spec_unbatched.leaves()
        if len(observed) > 1:  # the mask says little that the position does not
            observed.pop(model.legal, None)
        specs = GameSpecs(observed, {model.action: model.spec}, reward=model.reward, game=game)
        specs.image_layout, self.groups = self.config.image_layout, [specs]

    def _kinds(self, env: EnvBase) -> set[str]:
        inputs = sum(shape.numel() for shape in self._model.shapes.values())
        return {"small"} if inputs <= _SMALL_INPUTS else set()

    def _fit_config(self, env: EnvBase, defaults: Options) -> None:
        config = self.config
        defaults["frames_per_batch"] = _STEPS * config.num_envs
        is_chosen = "capacity" in config.replay.model_fields_set
        config = with_sizes(config, defaults, Games(self._model.env, 1), _STEPS, 1, 1)
        if (frames := config.frames_per_batch) > config.replay.capacity:
            if is_chosen:
                raise UsageError(
                    f"replay.capacity={config.replay.capacity} cannot hold one batch of "
                    f"frames_per_batch={frames}"
                )
            config = config._updated({"replay": {"capacity": frames}})
        calls = config.updates_per_frame + config.simulations / config.num_envs
        self.config = with_compile(config, calls * config.total_frames * _CALL_SECONDS)

    def _deployed(self, policies: list[nn.Module]) -> nn.Module:
        return policies[0]

    def _open(self) -> None:
        config, (player,) = self.config, self._exploration_policies()
        storage = LazyTensorStorage(config.replay.capacity, device=config.device)
        storage._wording = "replay.capacity", "make the network's inputs smaller"
        self.parts["replay"] = self.replay = TensorDictReplayBuffer(storage=storage)
        self.parts["episodes"] = self.episodes = EpisodeLog(config.num_envs)
        options: Options = {
            "frames_per_batch": config.frames_per_batch,
            "total_frames": config.total_frames,
            "storing_device": config.device,
        }
        if workers := config.num_workers:
            options |= {"num_workers": workers, "cat_results": 0, "timeout": config.timeout}
            make = partial(_games, self.source, config.num_envs // workers)
            self.collector = MultiSyncCollector(make, player, update_at_each_batch=False, **options)
        else:
            self.collector = Collector(Games(self._game, config.num_envs), player, **options)
        self.collector.set_seed(config.seed)

    def record(self, batch: TensorDictBase, frames: int) -> None:
        reward = batch.get(self.groups[0].reward_key).reshape(batch.shape)
        ended = batch.get(("next", "done")).reshape(batch.shape)
        self.episodes.add(reward * GameSpecs.side(batch)[..., 0], ended, None)

    def learn(self, batch: TensorDictBase, frames: int) -> dict[str, SupportsFloat]:
        self.replay.extend(self.algorithms[0].prepare(batch).reshape(-1))
        rates = self._set_learning_rates(frames)
        metrics = self._make_updates(max(round(self.config.updates_per_frame * batch.numel()), 1))
        self._observe(leaves(batch), frames)
        return {**self.episodes.metrics(), **metrics, **rates, **self._end_batch(frames)}


class Games(EnvBase):
    """`count` episodes of one stateless env, which takes them all in each step."""

    batch_locked = False

    def __init__(self, env: EnvBase, count: int, *, searched: bool = True) -> None:
        super().__init__(device=env.device, batch_size=count)
        self._searched = searched  # whether the search steps `env` itself, and not a copy
        self.env, self._model, self._action_masks = env, EnvModel(env), env._action_masks
        self._data = ModuleData(env)
        for role in ROLES:
            spec = env._role_spec(role)[(0,) * len(env.batch_size)]
            self._set_role_spec(role, spec.expand(count, *spec.shape))

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        return self.env._next_of(tensordict)

    def _reset(self, tensordict: TensorDictBase | None, **kwargs: object) -> TensorDictBase:
        if (rows := chosen(tensordict, "_reset")) is None:
            return self._model.openings(*self.batch_size)
        return self._model.openings(int(rows.sum()))[(rows.cumsum(0) - 1).clamp(min=0)]

    def _set_seed(self, seed: int) -> None:
        self.env.set_seed(seed)

    def state_dict(self) -> State:  # type: ignore[override]
        data = self._data.save()
        return self.env.state_dict() | ({"_data": data} if data else {})

    def load_state_dict(self, state: Saved) -> None:  # type: ignore[override]
        self.env.load_state_dict({key: x for key, x in state.items() if key != "_data"})
        self._data.load(state.get("_data"))

    @property
    def _restored(self) -> bool:
        """The positions are in the data, so only a generator of the env's own can be lost."""
        kinds = torch.Generator, np.random.Generator, np.random.RandomState, random.Random
        if any(isinstance(x, kinds) for part in self.env.modules() for x in vars(part).values()):
            return self._searched and (self.env._restored or self._data.restored)
        return True

    def close(self) -> None:
        self.env.close()
        super().close()


def _games(source: EnvSource, count: int) -> EnvBase:
    return Games(source.one(), count, searched=False)
