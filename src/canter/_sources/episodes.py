"""Sums over episodes that run on from one batch into the next."""

from collections import deque
from collections.abc import Callable
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from canter._keys import MASK, Leaves
from canter._sources.rewards import RAW_REWARD
from canter._trees import Saved, State
from canter.data._kernels import sum_episodes
from canter.data._moments import RunningMoments
from canter.envs._layout import Layout


def running_sum(values: Tensor, ended: Tensor, carry: Tensor, gamma: float) -> Tensor:
    """s[t] = values[t] + gamma s[t - 1] within each episode, for [envs, time, ...].

    `carry` holds each env's sum from before the batch, and is moved on in place. It and the result
    are on the CPU.
    """
    sums, own = (np.array(x.numpy(force=True), np.float64, order="C") for x in (values, carry))
    ends = np.ascontiguousarray(ended.numpy(force=True))
    _sum_episodes(sums.reshape(*ends.shape, -1), ends, own.reshape(len(own), -1), float(gamma))
    carry.copy_(torch.from_numpy(own))
    return torch.from_numpy(sums)


def _sum_episodes(sums: np.ndarray, ended: np.ndarray, carry: np.ndarray, gamma: float) -> None:
    envs, steps, size = sums.shape
    if ended.shape != (envs, steps) or carry.shape != (envs, size):
        raise ValueError("the batch has other envs than those whose episodes are counted")
    sum_episodes()(envs, steps, size, gamma, ended.astype(bool, copy=False), sums, carry)


class ReturnScaler(nn.Module):
    """Divides rewards by the deviation of the discounted return so far (Engstrom et al. 2020)."""

    carry: Tensor

    def __init__(self, shape: tuple[int, ...], gamma: float) -> None:
        super().__init__()
        self.gamma, self.moments = gamma, RunningMoments()
        self.register_buffer("carry", torch.zeros(shape, dtype=torch.float64))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return self  # its sums are taken on the CPU

    def forward(self, reward: Tensor, ended: Tensor, real: Tensor | None = None) -> Tensor:
        self.moments.update(running_sum(reward, ended, self.carry, self.gamma), real)
        # Where returns never vary, there is no scale to divide by.
        return reward / self.moments.std(1e-8).where(self.moments.var > 1e-12, 1).to(reward.dtype)


class EpisodeLog:
    """The returns and lengths of episodes, from batches shaped [envs, time]."""

    def __init__(self, envs: int, recent: int = 100) -> None:
        self.carry = torch.zeros(envs, 2, dtype=torch.float64)
        self.recent: deque[list[float]] = deque(maxlen=recent)
        self.count = 0

    def add_batch(self, layout: Layout, entries: Leaves, size: torch.Size) -> None:
        """`layout` is that of the env without its meter, whose rewards count if it has one."""
        is_metered = ("next", *RAW_REWARD) in entries and RAW_REWARD not in layout.observations
        rewards = [
            entries["next", *path] for path in ([RAW_REWARD] if is_metered else layout.rewards)
        ]
        ended = layout.finished(entries, 2, ("next",))
        self.add(mean_reward(rewards, size), ended, entries.get(MASK))

    def add(
        self, reward: Tensor, ended: Tensor, real: Tensor | None
    ) -> list[tuple[int, float, int]]:
        """Returns (env, return, length) for each episode that ends, in the order of time.

        An episode that ends in padding was lost with its worker, and is left out.
        """
        sums, ends = np.ones((*reward.shape, 2)), np.ascontiguousarray(ended.numpy(force=True))
        sums[..., 0] = reward.numpy(force=True)
        _sum_episodes(sums, ends, self.carry.numpy(), 1.0)
        time, env = (ends if real is None else ends & real.numpy(force=True)).T.nonzero()
        finished = sums[env, time].tolist()
        self.recent.extend(finished)
        self.count += len(finished)
        return [
            (i, total, int(length))
            for i, (total, length) in zip(env.tolist(), finished, strict=True)
        ]

    def metrics(self) -> dict[str, float]:
        if not self.recent:
            return {"episodes": 0}
        total, length = (sum(column) / len(column) for column in zip(*self.recent, strict=True))
        return {"episodes": self.count, "return": total, "length": length}

    def state_dict(self) -> State:
        return {"carry": self.carry.clone(), "recent": list(self.recent), "count": self.count}

    def load_state_dict(self, state: Saved) -> None:
        self.carry.copy_(state["carry"])
        self.recent, self.count = deque(state["recent"], self.recent.maxlen), state["count"]


def mean_reward(rewards: list[Tensor], size: torch.Size) -> Tensor:
    """One reward for each row: the mean over all agents."""
    if len(rewards) == 1 and rewards[0].numel() == size.numel():
        return rewards[0].reshape(size)
    return torch.cat([reward.reshape(*size, -1).cpu().double() for reward in rewards], -1).mean(-1)
