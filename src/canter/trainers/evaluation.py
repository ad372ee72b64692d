"""Measuring a policy."""

import contextlib
import dataclasses
import statistics
import warnings
from collections.abc import Callable
from typing import Any

import torch

from canter._keys import MASK
from canter._storage.generators import forked, seed_all
from canter.envs import EnvBase, ExplorationType, set_exploration_type
from canter.envs._acting import Acting, device_of
from canter.envs._stream import Stream
from canter.envs.transforms.episodes import limited
from canter.modules._modes import in_eval_mode
from canter.trainers._envs.sources import EnvSource
from canter.trainers._episodes import EpisodeLog, mean_reward

_STEPS_AT_ONCE = 50
_ENVS_AT_ONCE = 10


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """What `evaluate` found. With several agents, a return is the mean of theirs."""

    mean_return: float
    returns: list[float]
    lengths: list[int]


def evaluate(
    policy: Callable[..., Any] | None,
    env: EnvBase | str | Callable[..., Any],
    episodes: int = 10,
    *,
    seed: int | None = None,
    max_steps: int = 30_000,
    exploration_type: ExplorationType = ExplorationType.DETERMINISTIC,
) -> Evaluation:
    """Run `episodes` whole episodes, of at most `max_steps` steps each.

    `env` is an env, or whatever a trainer takes for one. Each env of a batch plays its fixed share
    of the episodes, so that short ones are not favoured. The policy and the env are in eval mode
    meanwhile, and the global generators are left as they were.

    >>> import torch
    >>> from canter.trainers import evaluate
    >>> push_left = lambda td: td.set("action", torch.zeros(td.shape, dtype=torch.int64))
    >>> evaluate(push_left, "CartPole-v1", episodes=4, seed=0).mean_return < 12
    True
    """
    if episodes < 1:
        raise ValueError(f"episodes must be at least 1, got {episodes}")
    with contextlib.ExitStack() as stack:
        stack.enter_context(forked())
        if not isinstance(env, EnvBase):
            env = stack.enter_context(evaluation_env(EnvSource(env, {}), episodes))
        for context in (
            torch.no_grad(),
            set_exploration_type(exploration_type),
            in_eval_mode(policy),
            in_eval_mode(env),
        ):
            stack.enter_context(context)
        if seed is not None:
            seed_all(seed)
            env.set_seed(seed)
        match = getattr(policy, "_match", None)  # a search meets an opponent in a two-player game
        played = match and match(env, episodes, max_steps)
        played = played or _play(policy, limited(env, max_steps), episodes)
    returns, lengths = (list(column) for column in zip(*played, strict=True))
    if cut := lengths.count(max_steps):
        warnings.warn(
            f"{cut} of {episodes} episodes were cut off after {max_steps} steps", stacklevel=2
        )
    return Evaluation(statistics.fmean(returns), returns, lengths)


def evaluation_env(source: EnvSource, episodes: int) -> EnvBase:
    return source.batch(min(episodes, _ENVS_AT_ONCE), exactly=False, raw_rewards=True)


def _play(
    policy: Callable[..., Any] | None, env: EnvBase, episodes: int
) -> list[tuple[float, int]]:
    envs = env.batch_size.numel()
    shares = [len(range(index, episodes, envs)) for index in range(envs)]
    played: list[list[tuple[float, int]]] = [[] for _ in range(envs)]
    acting = None if policy is None else Acting(env, policy, device_of(policy))
    stream, log = Stream(env), EpisodeLog(envs)
    stream.restart()
    while any(len(own) < share for own, share in zip(played, shares, strict=True)):
        data = stream.run(_STEPS_AT_ONCE, acting)
        reward = mean_reward(
            [data["next", *path] for path in env._step_layout.rewards], stream.ended.shape
        )
        real = data[MASK].reshape(envs, -1) if MASK in data else None
        for index, total, length in log.add(
            reward.reshape(envs, -1), stream.ended.reshape(envs, -1), real
        ):
            played[index].append((total, length))
    return [episode for own, share in zip(played, shares, strict=True) for episode in own[:share]]
