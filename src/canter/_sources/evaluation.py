"""Measuring a policy."""

import contextlib
import dataclasses
import statistics
import warnings
from collections.abc import Callable
from weakref import WeakKeyDictionary

import torch
from torch import nn

from canter._errors import UsageError
from canter._keys import MASK
from canter._sources.env_source import Env, EnvSource
from canter._sources.episodes import EpisodeLog, mean_reward
from canter._sources.normalizers import Statistics, are_moving, frozen, statistics_of
from canter._sources.rewards import metered, own_rewards
from canter._storage.generators import forked, seed_all
from canter.envs import EnvBase, ExplorationType, set_exploration_type
from canter.envs._acting import Acting, Policy, device_of
from canter.envs._core import derive_seed
from canter.envs._stream import Stream
from canter.envs.transforms.episodes import limited
from canter.modules._modes import in_eval_mode
from canter.search._base import Search
from canter.search._matches import play_against_uct

_STEPS_AT_ONCE = 50
_ENVS_AT_ONCE = 10
# For a trainer's policy, what gives the statistics of the normalisers in its env.
TRAINED_ON: WeakKeyDictionary[nn.Module, Callable[[], Statistics]] = WeakKeyDictionary()


class Deployed(nn.Module):
    """A policy that holds what a run had around its own: transforms, and the env's normalisers."""

    @property
    def _trained(self) -> nn.Module:
        raise NotImplementedError

    def _after_normalizers(self) -> tuple[nn.Module, Statistics]:
        """The policy for an env that has its normalisers still, and their statistics."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """What `evaluate` found. With several agents, a return is the mean of theirs."""

    mean_return: float
    returns: list[float]
    lengths: list[int]


def evaluate(
    policy: Policy | None,
    env: EnvBase | Env,
    episodes: int = 10,
    *,
    seed: int | None = None,
    max_steps: int = 30_000,
    exploration_type: ExplorationType = ExplorationType.DETERMINISTIC,
) -> Evaluation:
    """Run `episodes` whole episodes, of at most `max_steps` steps each.

    `env` is an env, or whatever a trainer takes for one. Each env of a batch plays its fixed share
    of the episodes, so that short ones are not favoured. The policy and the env are in eval mode
    meanwhile, and the global generators are left as they were. Returns are the env's own, before
    any wrapper or transform has changed its rewards. A normaliser in the env is frozen, at the
    statistics of the run that the policy is from.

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
        if is_new := not isinstance(env, EnvBase):
            env = stack.enter_context(evaluation_env(EnvSource(env, {}), episodes))
        assert isinstance(env, EnvBase)
        inner = policy._trained if isinstance(policy, Deployed) else policy
        if statistics_of(env):
            policy, known = _with_statistics(policy)
            if is_new and not known and are_moving(env) and device_of(policy) is not None:
                raise UsageError(
                    "the env's normaliser would start afresh, and the policy is not from a run "
                    "that knows its statistics: evaluate on the env that it was trained in"
                )
            stack.enter_context(frozen(env, known or None))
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
        played = None
        if isinstance(inner, Search):
            played = play_against_uct(inner, env, episodes, max_steps)
        if not played:
            played = _play(policy, limited(stack.enter_context(metered(env)), max_steps), episodes)
    returns, lengths = (list(column) for column in zip(*played, strict=True))
    if cut := lengths.count(max_steps):
        warnings.warn(
            f"{cut} of {episodes} episodes were cut off after {max_steps} steps", stacklevel=2
        )
    return Evaluation(statistics.fmean(returns), returns, lengths)


def evaluation_env(source: EnvSource, episodes: int) -> EnvBase:
    return source.batch(min(episodes, _ENVS_AT_ONCE), exactly=False)


def evaluation_seed(seed: int) -> int:
    """One that no training env of a run with that seed has."""
    return derive_seed(seed, 2**32 + 2)


def _with_statistics(policy: Policy | None) -> tuple[Policy | None, Statistics]:
    if isinstance(policy, Deployed):
        return policy._after_normalizers()
    if isinstance(policy, nn.Module) and policy in TRAINED_ON:
        return policy, TRAINED_ON[policy]()
    return policy, {}


def _play(policy: Policy | None, env: EnvBase, episodes: int) -> list[tuple[float, int]]:
    envs = env.batch_size.numel()
    shares = [len(range(index, episodes, envs)) for index in range(envs)]
    played: list[list[tuple[float, int]]] = [[] for _ in range(envs)]
    acting = None if policy is None else Acting(env, policy, device_of(policy))
    stream, log = Stream(env), EpisodeLog(envs)
    stream.restart()
    while any(len(own) < share for own, share in zip(played, shares, strict=True)):
        data = stream.run(_STEPS_AT_ONCE, acting)
        reward = mean_reward(
            [data["next", *path] for path in own_rewards(env._step_layout)], stream.ended.shape
        )
        real = data[MASK].reshape(envs, -1) if MASK in data else None
        for index, total, length in log.add(
            reward.reshape(envs, -1), stream.ended.reshape(envs, -1), real
        ):
            played[index].append((total, length))
    return [episode for own, share in zip(played, shares, strict=True) for episode in own[:share]]
