"""Transforms that take extra steps of the env inside."""

import secrets
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from canter._keys import leaves
from canter.envs._core import derive_seed
from canter.envs._layout import chosen
from canter.envs.transforms.base import Transform


def _only(tensordict: TensorDictBase, rows: Tensor) -> TensorDictBase:
    out = tensordict.exclude("_step", "_reset")
    return out if rows.all() else out.set("_step", rows)


def _rows(tensordict: TensorDictBase | None, name: str, like: TensorDictBase) -> Tensor:
    rows = chosen(tensordict, name)
    return torch.ones(like.shape, dtype=torch.bool, device=like.device) if rows is None else rows


class FrameSkipTransform(Transform):
    """Repeats each action `frame_skip` times, or until the episode ends, and sums the rewards.

    >>> from canter.envs import FrameSkipTransform, GymEnv
    >>> GymEnv("CartPole-v1").append_transform(FrameSkipTransform(4)).rollout(1)["next", "reward"]
    tensor([[4.]])
    """

    _traceable = False

    def __init__(self, frame_skip: int = 1) -> None:
        super().__init__()
        if frame_skip < 1:
            raise ValueError(f"frame_skip must be at least 1, got {frame_skip}")
        self.frame_skip = frame_skip

    def _around_step(self, tensordict: TensorDictBase) -> TensorDictBase:
        layout = self.parent._step_layout
        rows, root = _rows(tensordict, "_step", tensordict), tensordict.copy()
        totals: dict[Any, Any] = dict.fromkeys(layout.rewards, 0)
        for _ in range(self.frame_skip):
            out = self.parent.step(_only(root, rows)).get("next")
            totals = {path: total + out.get(path) for path, total in totals.items()}
            rows = rows & ~layout.finished(leaves(out), out.ndim)
            if not rows.any():
                break
            root.update(out)
        return out.update(totals)


class NoopResetEnv(Transform):
    """Starts each episode with `noops` random actions, or up to that many if `random`.

    An episode that ends among them is reset again, and starts at once.

    >>> from canter.envs import Compose, GymEnv, NoopResetEnv, StepCounter
    >>> env = GymEnv("Pendulum-v1").append_transform(Compose(StepCounter(), NoopResetEnv(5, False)))
    >>> env.reset()["step_count"]
    tensor([5])
    """

    _traceable = False
    stream: Tensor  # a seed, and the number of resets since

    def __init__(self, noops: int = 30, random: bool = True) -> None:
        super().__init__()
        if noops < 0:
            raise ValueError(f"noops must be at least 0, got {noops}")
        self.noops, self.random = noops, random
        self.register_buffer("stream", torch.tensor([secrets.randbits(32), 0]))

    def _set_seed(self, seed: int) -> None:
        self.stream.copy_(torch.tensor([seed, 0]))

    def _around_reset(self, tensordict: TensorDictBase | None, **kwargs: object) -> TensorDictBase:
        env = self.parent
        root = env._first_of(tensordict, **kwargs)
        rows = _rows(tensordict, "_reset", root)
        # A stream of its own, so that the result does not depend on the process it runs in.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed(*self.stream.tolist()))
            self.stream[1] += 1
            counts = torch.randint(self.noops + 1, rows.shape) if self.random else self.noops
            left = rows * torch.as_tensor(counts, device=rows.device)
            while left.any():
                root = env.step_mdp(env.step(env.rand_action(_only(root, left > 0))))
                ended = env._step_layout.finished(leaves(root), root.ndim) & (left > 0)
                left = (left - 1).clamp(min=0) * ~ended
                if ended.any():
                    root = env._reset_rows(root.exclude("_step"), ended)
        return root.exclude("_step")
