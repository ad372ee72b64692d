"""EnvPool's simulators, which step in C++ threads."""

import warnings
from functools import cache
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from canter._errors import UsageError, nearest, require
from canter._trees import GivenOptions, Options
from canter.data.specs.base import Device
from canter.envs._frame import Arrays, Rows, Stepper, row_of, scratch
from canter.envs._layout import Layout
from canter.envs.batched import MAX_ENVS
from canter.envs.libs._adapter import Adapter
from canter.envs.libs._batch import BatchDriver, outcome_writer
from canter.envs.libs._gym_spaces import Spaces

__all__ = ["MultiThreadedEnv"]


class MultiThreadedEnv(Adapter):
    """`num_workers` envs of EnvPool. `create_env_kwargs` go to `envpool.make`.

    EnvPool takes its seeds when it is built, so `set_seed` builds it again: reset afterwards.

    >>> from canter.envs import MultiThreadedEnv
    >>> MultiThreadedEnv(4, "Pendulum-v1").rollout(5)["next", "observation"].shape
    torch.Size([4, 5, 3])
    """

    def __init__(
        self,
        num_workers: int,
        env_name: str,
        *,
        create_env_kwargs: GivenOptions | None = None,
        categorical_action_encoding: bool = True,
        device: Device = None,
    ) -> None:
        if not 1 <= num_workers <= MAX_ENVS:
            raise ValueError(f"num_workers must be from 1 to {MAX_ENVS:,}, got {num_workers}")
        if env_name not in (names := pool_names()):
            raise UsageError(f'unknown EnvPool env "{env_name}"{nearest(env_name, names)}')
        super().__init__(device=device, batch_size=(num_workers,))
        arguments = dict(create_env_kwargs or {})
        self._driver = driver = _PoolDriver(
            num_workers, env_name, arguments, categorical_action_encoding
        )
        driver.spaces.describe(self)
        self.env_name = env_name


def pool_names() -> list[str]:
    return require("envpool", "envpool").list_all_envs()


class _PoolDriver(BatchDriver):
    """EnvPool steps and resets just the envs that it is given, and returns just their rows."""

    def __init__(self, count: int, name: str, arguments: Options, categorical: bool) -> None:
        super().__init__(count)
        if ours := arguments.keys() & {"num_envs", "batch_size", "env_type", "env_seed"}:
            raise TypeError(f"MultiThreadedEnv sets {min(ours)} itself")
        self.name, self.arguments, self.env = name, arguments, None
        self.seed(arguments.pop("seed", self.last_seed))
        if self.env.config["max_num_players"] != 1:
            raise UsageError(f'"{name}" has several players, which MultiThreadedEnv cannot hold')
        self.spaces = Spaces(
            _mended(self.env.observation_space), self.env.action_space, categorical
        )

    def reseed(self, seeds: list[int]) -> None:
        if self.env is not None:
            self.env.close()
        self.env = require("envpool", "envpool").make(
            self.name,
            env_type="gymnasium",
            num_envs=self.count,
            env_seed=[seed >> 1 for seed in seeds],  # they are signed 32-bit numbers
            **self.arguments,
        )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*precision lowered")
            _ = self.env.observation_space, self.env.action_space  # made on first use, with noise
        self.over[:] = True

    def bind(self, layout: Layout, now: Arrays, next: Arrays) -> Stepper:
        count, every = self.count, np.arange(self.count, dtype=np.int32)
        read_action = self.spaces.reader(now, count)
        write_next, write_outcome = self.spaces.writer(next, count), outcome_writer(next)
        spare = {path: scratch(spec) for path, spec in (layout.carried | layout.rewards).items()}

        @cache
        def part(size: int) -> tuple[Arrays, Any, Any]:
            """Where the results of `size` envs go, on their way to their own rows."""
            arrays = row_of(spare, slice(size))
            return arrays, self.spaces.writer(arrays, size), outcome_writer(arrays)

        def step(rows: Rows) -> None:
            self.start_step(rows)
            if rows is None:
                observation, reward, terminated, truncated, _ = self.env.step(read_action())
                write_next(observation)
                self.over[:] = write_outcome(reward, terminated, truncated)
                return
            ids = every[rows]
            arrays, write_some, write_their_outcome = part(len(ids))
            observation, *outcome, info = self.env.step(_rows_of(read_action(), ids), ids)
            write_some(observation)
            self.over[info["env_id"]] = write_their_outcome(*outcome)
            for path, array in arrays.items():
                next[path][info["env_id"]] = array

        def reset(rows: Rows) -> None:
            observation, info = self.env.reset(every if rows is None else every[rows])
            ids = info["env_id"]
            arrays, write_some, _ = part(len(ids))
            write_some(observation)
            for path in layout.carried:
                now[path][ids] = False if path in layout.flags else arrays[path]
            self.over[ids] = False

        return Stepper(step, reset)


def _rows_of(action: Any, ids: np.ndarray) -> Any:
    if isinstance(action, dict):
        return {name: _rows_of(value, ids) for name, value in action.items()}
    return action[ids]


def _mended(space: Space) -> Space:
    """EnvPool gives unbounded values the least positive float as their lower bound."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(name, _mended(child)) for name, child in space.items()])
    floating = isinstance(space, spaces.Box) and space.low.dtype.kind == "f"
    if floating and (space.low == np.finfo(space.low.dtype).tiny).all():  # type: ignore[attr-defined]
        return spaces.Box(-np.inf, np.inf, space.shape, space.dtype)  # type: ignore[arg-type]
    return space
