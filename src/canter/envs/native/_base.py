"""What the native envs share: their state, their time limit and their random starts."""

import secrets
from types import ModuleType
from typing import Any, ClassVar, TypeAlias

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from canter._capture import is_tracing
from canter._devices import widest_float
from canter._errors import SpecError, UsageError
from canter._keys import align, build
from canter._trees import Saved, State
from canter.data.specs.base import Device
from canter.envs._core import derive_seed
from canter.envs._frame import Arrays, Rows, Stepper, check_shape
from canter.envs._in_place import InPlaceEnv
from canter.envs._layout import FLAGS, chosen

Array: TypeAlias = Any  # a tensor or a numpy array; `xp` is then torch or numpy
_WORD = 2**32 - 1


def uniform(keys: Array, counters: Array) -> Array:
    """Whole numbers that are spread evenly below 2**32, and depend on nothing but the arguments."""
    return _mix(_mix(counters & _WORD) ^ keys)


def _mix(x: Array) -> Array:
    """A one-to-one hash of 32 bits. No product reaches 2**63, where C++ and torch would differ."""
    x = (x ^ (x >> 16)) * 0x21F0AAAD & _WORD
    x = (x ^ (x >> 15)) * 0x735A2D97 & _WORD
    return x ^ (x >> 15)


def _check_running(elapsed: Array) -> None:
    if (elapsed < 0).any():
        raise UsageError("the env has no running episode: reset it before it steps")


class NativeEnv(InPlaceEnv):
    """A batch of envs whose equations serve torch and numpy alike.

    `step` and captured graphs run them in torch. The stepping loop on the CPU runs them in numpy,
    on the same buffers, because its calls cost a fraction of torch's.
    """

    _traceable = True
    _spread: ClassVar[tuple[float, ...]]  # each part of a first state lies within this of 0

    state: Tensor  # [envs, parts]
    elapsed: Tensor  # [envs] steps into the episode
    episodes: Tensor  # [envs] resets since the env was seeded
    keys: Tensor  # [envs] what each env's seed has become
    spread: Tensor  # [parts]

    def __init__(self, num_envs: int | None, max_episode_steps: int, device: Device) -> None:
        if num_envs is not None and num_envs < 1:
            raise ValueError(f"num_envs must be at least 1, got {num_envs}")
        if max_episode_steps < 1:
            raise ValueError(f"max_episode_steps must be at least 1, got {max_episode_steps}")
        super().__init__(device=device, batch_size=num_envs)
        self.max_episode_steps = max_episode_steps
        real = widest_float(self.device)  # Gymnasium integrates in float64
        spread = torch.tensor(self._spread, dtype=real, device=device)
        self.register_buffer("spread", spread, persistent=False)
        self.register_buffer("state", spread.new_zeros(*self.batch_size, len(spread)))
        for name in ("elapsed", "episodes", "keys"):
            self.register_buffer(name, spread.new_zeros(self.batch_size, dtype=torch.int64))
        self.elapsed.fill_(-1)  # no episode yet
        self._set_seed(secrets.randbits(64))

    def _move(self, xp: ModuleType, state: Array, action: Array) -> tuple[Array, Array, Array]:
        """The next state, the reward, and whether the episode has terminated."""
        raise NotImplementedError

    def _observe(self, xp: ModuleType, state: Array) -> Array:
        return state

    def _check(self, action: Array) -> None:
        """Refuse an action that has no meaning. A graph cannot, so `_move` must give NaN for it."""

    def _set_seed(self, seed: int) -> None:
        seeds = [derive_seed(seed, i) for i in range(len(self.keys))] if self.batch_size else [seed]
        keys = torch.tensor([derive_seed(own, 0) for own in seeds])
        self.keys.copy_(keys.reshape(self.batch_size))
        self.episodes.zero_()

    def _first(self, keys: Array, episodes: Array, parts: Array, spread: Array) -> Array:
        noise = uniform(keys[..., None], episodes[..., None] * len(self._spread) + parts)
        return (2 * noise - _WORD) * (spread / 2**32)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        action, spec = tensordict.get("action"), self._step_layout.actions["action",]
        check_shape(action, spec.shape, ("action",))
        action = action.detach().reshape(spec.shape).to(self.state.device)
        rows = self._chosen(tensordict, "_step")
        if not is_tracing() and not action.is_meta:
            _check_running(self.elapsed if rows is None else self.elapsed[rows])
            self._check(action if rows is None else action[rows])
        state, reward, terminated = self._move(torch, self.state, action.to(spec.dtype))
        self.state.copy_(state if rows is None else state.where(align(rows, state), self.state))
        self.elapsed.add_(1 if rows is None else rows)
        return self._result(terminated, self.elapsed >= self.max_episode_steps, reward)

    def _reset(self, tensordict: TensorDictBase | None, **kwargs: object) -> TensorDictBase:
        self._refuse_keywords(kwargs)
        no = torch.zeros_like(self.elapsed, dtype=torch.bool)
        rows = ~no if (given := self._chosen(tensordict, "_reset")) is None else given
        parts = torch.arange(len(self._spread), device=no.device)
        first = self._first(self.keys, self.episodes, parts, self.spread)
        self.state.copy_(first.where(align(rows, first), self.state))
        self.elapsed.masked_fill_(rows, 0)
        self.episodes.add_(rows)
        return self._result(no, no.clone(), None)

    def _chosen(self, tensordict: TensorDictBase | None, name: str) -> Tensor | None:
        self._check_open()
        rows = chosen(tensordict, name)
        return None if rows is None else rows.to(self.state.device)

    def _result(self, ended: Tensor, cut: Tensor, reward: Tensor | None) -> TensorDictBase:
        flags = zip(FLAGS, (ended | cut, ended, cut), strict=True)
        entries: dict[Any, Tensor] = {(name,): flag.unsqueeze(-1) for name, flag in flags}
        entries["observation",] = self._observe(torch, self.state).to(torch.float32, copy=True)
        if reward is not None:
            entries["reward",] = reward.unsqueeze(-1).to(self._step_layout.rewards["reward",].dtype)
        return build(entries, self.batch_size, None, self.device)

    def _bind(self, now: Arrays, next: Arrays) -> Stepper:
        def batched(array: np.ndarray) -> np.ndarray:
            return array if self.batch_size else array[None]

        buffers = (self.state, self.elapsed, self.episodes, self.keys)
        state, elapsed, episodes, keys = (batched(buffer.numpy()) for buffer in buffers)
        action, first, observation = map(
            batched, (now["action",], now["observation",], next["observation",])
        )
        reward, done, terminated, truncated = (batched(next[n,])[:, 0] for n in ("reward", *FLAGS))
        flags = [batched(now[name,]) for name in FLAGS]
        parts, spread = np.arange(len(self._spread)), self.spread.numpy()
        all_begun = False

        def step(rows: Rows) -> None:
            nonlocal all_begun
            at = slice(None) if rows is None else rows
            if not all_begun:
                _check_running(elapsed[at])
                all_begun = elapsed.min() >= 0
            self._check(action[at])
            state[at], reward[at], terminated[at] = self._move(np, state[at], action[at])
            elapsed[at] += 1
            observation[...] = self._observe(np, state)
            np.greater_equal(elapsed, self.max_episode_steps, out=truncated)
            np.logical_or(terminated, truncated, out=done)

        def reset(rows: Rows) -> None:
            at = slice(None) if rows is None else rows.nonzero()[0]
            state[at] = fresh = self._first(keys[at], episodes[at], parts, spread)
            first[at], elapsed[at] = self._observe(np, fresh), 0
            episodes[at] += 1
            for flag in flags:
                flag[at] = False

        return Stepper(step, reset)

    def state_dict(self) -> State:  # type: ignore[override]
        return {name: value.clone() for name, value in super().state_dict().items()}

    def load_state_dict(self, state: Saved) -> None:  # type: ignore[override]
        if state["state"].shape != self.state.shape:
            raise SpecError(
                f"the saved state has shape {list(state['state'].shape)}, "
                f"but this env's has {list(self.state.shape)}"
            )
        super().load_state_dict(state)
