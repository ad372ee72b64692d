"""A trained policy's episodes, as a Minari dataset."""

import statistics
from collections.abc import Iterator
from pathlib import Path

import gymnasium
import torch
from tensordict import TensorDictBase
from torch import nn

from canter._errors import UsageError
from canter._keys import as_key, build
from canter._sources.env_source import EnvSource
from canter._sources.evaluation import Evaluation, evaluation_seed
from canter._storage.generators import forked, seed_all
from canter.algorithms._specs import agent_groups
from canter.data import write_minari
from canter.deploy._loading import open_run, step_of
from canter.deploy._policy import Policy
from canter.envs import ExplorationType, set_exploration_type
from canter.envs._acting import Acting
from canter.envs._stream import Stream
from canter.envs.transforms.episodes import limited

_MAX_STEPS = 30_000
_STEPS_AT_ONCE = 100


def collect_dataset(
    folder: str | Path,
    dataset_id: str,
    episodes: int,
    *,
    seed: int | None = None,
    explore: bool = False,
    best: bool = False,
    trust_code: bool = False,
) -> Evaluation:
    """Write whole episodes of a run's policy as a new local dataset. Returns their scores.

    It holds the env's own observations, actions and rewards, from before the run's `transforms`.
    With `explore`, a stochastic policy draws its actions, and does not take the most typical one.

    >>> import os, tempfile
    >>> from unittest.mock import patch
    >>> from canter.trainers import PPOTrainer, collect_dataset
    >>> with tempfile.TemporaryDirectory() as x, patch.dict(os.environ, MINARI_DATASETS_PATH=x):
    ...     _ = PPOTrainer("CartPole-v1", total_frames=1024, out=f"{x}/run", progress=False).train()
    ...     len(collect_dataset(f"{x}/run", "cartpole/early-v0", 3).returns)
    3
    """
    if episodes < 1:
        raise UsageError(f"episodes must be at least 1, got {episodes}")
    module, source, config = open_run(Path(folder), None, best, trust_code)
    if source.normalizes:
        raise UsageError("the env normalises its own observations, so no other run could use them")
    seed = evaluation_seed(config.seed + 1) if seed is None else seed
    kind = ExplorationType.RANDOM if explore else ExplorationType.DETERMINISTIC
    returns: list[float] = []
    lengths: list[int] = []
    with forked(), torch.no_grad(), set_exploration_type(kind):
        with source.sample() as sample:
            policy = Policy(step_of(module, source, sample))
        bare = EnvSource(source.env, source.arguments)
        with bare.sample() as sample:
            specs, *others = agent_groups(sample, "flat")
        if others or specs.num_agents:
            raise UsageError("a Minari dataset is of one agent, but the env has several")
        observed = [*specs.observations, *(x.paths[0] for x in specs.action_masks.values())]

        def noted(played: Iterator[TensorDictBase]) -> Iterator[TensorDictBase]:
            for _, episode in zip(range(episodes), played, strict=False):
                returns.append(float(episode["next", "reward"].double().sum()))
                lengths.append(len(episode))
                yield episode

        is_plain = source.simulator in gymnasium.registry and not source.arguments
        is_plain = is_plain and observed == [("observation",)]
        write_minari(
            dataset_id,
            noted(_episodes(policy, bare, seed)),
            observation_keys=[as_key(path) for path in observed],
            env_id=source.simulator if is_plain else None,
        )
    return Evaluation(statistics.fmean(returns), returns, lengths)


def _episodes(policy: nn.Module, source: EnvSource, seed: int) -> Iterator[TensorDictBase]:
    """One env's, without end."""
    with limited(source.batch(1, exactly=False), _MAX_STEPS) as env:
        seed_all(seed)
        env.eval().set_seed(seed)
        stream, acting = Stream(env), Acting(env, policy, None)
        pieces: list[TensorDictBase] = []
        stream.restart()
        while True:
            steps, ended = (
                stream.run(_STEPS_AT_ONCE, acting),
                stream.ended.reshape(-1, _STEPS_AT_ONCE),
            )
            own = {p: x[0].clone() for p, x in steps.items() if isinstance(x, torch.Tensor)}
            batch, first = build(own, (_STEPS_AT_ONCE,)), 0
            for last in ended[0].nonzero().flatten().tolist():
                yield torch.cat([*pieces, batch[first : last + 1]])
                pieces, first = [], last + 1
            pieces.append(batch[first:])
