"""Driving a Gymnasium vector env, whichever way it resets its finished envs."""

import copy
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
from gymnasium import wrappers
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

from canter._errors import UsageError
from canter._keys import Path
from canter._trees import Saved, State
from canter.envs._core import derive_seed
from canter.envs._frame import Arrays, Rows, Stepper, row_of, scratch
from canter.envs._layout import Layout
from canter.envs._plain_data import warn_of
from canter.envs.libs._batch import BatchDriver, outcome_writer
from canter.envs.libs._gym_info import Info, info_of, info_writer, some_action
from canter.envs.libs._gym_layers import (
    copied,
    data_of,
    layers_of,
    seed_spaces,
    users_layers,
    without_trace,
)
from canter.envs.libs._gym_spaces import Spaces


class VectorDriver(BatchDriver):
    """Finished envs are reset explicitly, so the vector env never takes a step that only resets.

    A vector env steps all its envs at once. One that a step leaves out moves all the same, so it
    has lost its episode, and may not step again before a reset.
    """

    def __init__(self, env: VectorEnv, categorical: bool) -> None:
        super().__init__(env.num_envs)
        self.env, base = env, env.unwrapped
        self.spaces = Spaces(env.single_observation_space, env.single_action_space, categorical)
        self.info_paths: list[Path] = []
        self.mode = _mode_of(base)
        _allow_partial_resets(env)
        self.is_atari = type(base).__module__.startswith("ale_py")
        self.takes_lists = isinstance(base, SyncVectorEnv | AsyncVectorEnv)
        self.seeds = np.full(self.count, -1)  # for each env's next reset, or -1
        self.left_out = np.zeros(self.count, bool)
        self.ended = np.zeros(self.count, bool)  # by the last step, whether left out or not
        # Under SAME_STEP, the first observations of the episodes that the last step began.
        self.begun: dict[int, Arrays] = {}
        self.copies = np.zeros(self.count, bool)  # envs known to keep their final observation
        if self.mode is AutoresetMode.SAME_STEP and isinstance(base, SyncVectorEnv):
            base.envs = [wrappers.TransformObservation(e, copy.deepcopy, None) for e in base.envs]

        self.data = data_of(env)

    def bind(self, layout: Layout, now: Arrays, next: Arrays) -> Stepper:
        spaces, count, paths = self.spaces, self.count, self.info_paths
        first = {path: scratch(spec) for path, spec in layout.carried.items()}
        read_action, write_outcome = spaces.reader(now, count), outcome_writer(next)
        write_first, write_next = spaces.writer(first, count), spaces.writer(next, count)
        first_info, next_info = (
            [info_writer(paths, row_of(arrays, row)) for row in range(count if paths else 0)]
            for arrays in (first, next)
        )
        same_step, every = self.mode is AutoresetMode.SAME_STEP, np.ones(count, bool)

        def step(rows: Rows) -> None:
            self.start_step(rows)
            if self.mode is AutoresetMode.DISABLED and rows is not None and self.ended.any():
                self._reset(self.ended.copy(), seeded=False)
            observation, reward, terminated, truncated, info = self.env.step(read_action())
            write_next(observation)
            self.over[:] = self.ended[:] = write_outcome(reward, terminated, truncated)
            if rows is not None:
                self.left_out |= ~rows
                self.over |= ~rows
            for row, write_info in enumerate(next_info):
                write_info(info_of(info, row), self.over[row] and not same_step)
            if same_step:
                finished = self.ended.nonzero()[0].tolist()
                self.begun = {
                    row: self._finish(layout, row_of(next, row), info, row) for row in finished
                }

        def reset(rows: Rows) -> None:
            rows = every if rows is None else rows
            asked = rows.copy()
            for row in [row for row in self.begun if rows[row]]:
                begun = self.begun.pop(row)
                if self.seeds[row] < 0:
                    asked[row] = False
                    for path, value in begun.items():
                        first[path][row, ...] = value
            if asked.any():
                kept = {p: a[rows & ~asked] for p, a in first.items()} if same_step else {}
                observation, info = self._reset(asked, seeded=True)
                write_first(observation)
                for row in asked.nonzero()[0].tolist() if paths else ():
                    first_info[row](info_of(info, row), False)
                for path, values in kept.items():
                    first[path][rows & ~asked] = values
            for path, array in first.items():
                now[path][rows] = array[rows]
            self.over[rows] = self.left_out[rows] = self.ended[rows] = False

        return Stepper(step, reset)

    def _finish(self, layout: Layout, arrays: Arrays, info: Info, row: int) -> Arrays:
        """Put a finished env's final observation in its `arrays`, and return what was there."""
        begun = {path: arrays[path].copy() for path in layout.observations}
        self.spaces.writer(arrays)(info["final_obs"][row])
        info_writer(self.info_paths, arrays)(info_of(info.get("final_info", {}), row), True)
        base = self.env.unwrapped
        same = (np.array_equal(arrays[path], begun[path]) for path in self.spaces.observations)
        if isinstance(base, AsyncVectorEnv) and not self.copies[row] and all(same):
            _refuse_reused_buffer(base.env_fns[row], row)
            self.copies[row] = True
        return begun

    def _reset(self, rows: np.ndarray, *, seeded: bool) -> tuple[object, Info]:
        seed = None
        if seeded and (self.seeds[rows] >= 0).any():
            seed = self._seed_argument(rows)
            self.seeds[rows] = -1
        if rows.all():
            return self.env.reset(seed=seed)
        if self.takes_lists or self.is_atari or self.mode is AutoresetMode.DISABLED:
            options = dict if self.env is self.env.unwrapped else _Lasting
            return self.env.reset(seed=seed, options=options(reset_mask=rows))
        if type(self.env) is CartPoleVectorEnv:
            return _reset_cartpoles(self.env, rows, seed)
        raise UsageError(
            f"{type(self.env.unwrapped).__name__} cannot reset only some of its envs; "
            'make it with vectorization_mode="sync", or use SerialEnv'
        )

    def _seed_argument(self, rows: np.ndarray) -> Any:
        if self.takes_lists:
            return [None if seed < 0 else seed for seed in self.seeds.tolist()]
        if self.is_atari:  # it takes signed 32-bit seeds, and -1 for none
            return self.seeds[rows] >> 1
        return int(self.seeds[rows].max())

    def reseed(self, seeds: list[int]) -> None:
        self.seeds[:] = seeds
        if self.data is not None:
            seed_spaces(self.data, seeds[0])

    def save(self, layout: Layout) -> State:
        state, base = super().save(layout), self.env.unwrapped
        if (data := self.data) is not None:
            state["data"] = data.save() if self.steps else data.sketch(data.roots, with_own=False)
        if isinstance(base, AsyncVectorEnv) and self.steps:
            names = ("state_dict", "load_state_dict")
            if all(all(base.call("has_wrapper_attr", name)) for name in names):
                state["own"] = list(base.call("state_dict"))
        return state

    def load(self, layout: Layout, state: Saved) -> None:
        super().load(layout, state)
        base = self.env.unwrapped
        if self.data is not None and "data" in state:
            if not state["data"]["whole"]:  # so that it has the parts that a first reset makes
                self.env.reset(seed=0)
            warn_of(self.data.load(state["data"]))
        if isinstance(base, AsyncVectorEnv) and "own" in state:
            # `call` gives all envs the same arguments, so each gets its own through its pipe.
            for pipe, own in zip(base.parent_pipes, state["own"], strict=True):
                pipe.send(("_call", ("load_state_dict", (own,), {})))
            base._raise_if_errors([pipe.recv()[1] for pipe in base.parent_pipes])
        elif isinstance(base, AsyncVectorEnv):
            names = {type(x).__name__ for x in users_layers(base)}
            warn_of([f"the data of {name} in the vector env's processes" for name in sorted(names)])

    def why_stale(self, row: int) -> str:
        if not self.left_out[row]:
            return super().why_stale(row)
        return (
            f"env {row} was left out of a step, but a Gymnasium vector env steps all its envs at "
            "once; reset it first, or use SerialEnv or ParallelEnv"
        )

    def probe(self, *, step: bool = True) -> list[Info]:
        """The `info` of a reset and of a step in each env, which must all be reset afterwards."""
        space, seeds = self.spaces.action, self.seeds.copy()
        with without_trace(self.data):
            self.seeds[:] = range(self.count)
            observations, infos = self._reset(np.ones(self.count, bool), seeded=True)
            first = [info_of(copied(infos), row) for row in range(self.count)]
            pairs = zip(first, iterate(self.env.observation_space, observations), strict=True)
            room: Any = create_empty_array(space, self.count)
            actions = concatenate(space, [some_action(space, *pair) for pair in pairs], room)
            infos = copied(self.env.step(actions)[-1] if step else infos)
        # An env that nobody seeds must not go on with the probe's stream.
        unseen = [derive_seed(self.last_seed, index) for index in range(self.count)]
        self.seeds[:] = np.where(seeds < 0, unseen, seeds)
        self.over[:], self.begun = True, {}
        second = [info_of(infos, row) for row in range(self.count)]
        for info in second:
            info.pop("final_obs", None)
            info |= info.pop("final_info", {})
        return [*first, *second]


class _Lasting(dict[str, Any]):
    """Reset options. The env pops its mask, which the wrappers outside it then need too."""

    def pop(self, key: str, default: object = None) -> Any:
        return self.get(key, default)


def _allow_partial_resets(env: VectorEnv) -> None:
    """One normaliser refuses them, and the other would forget the returns of all envs."""
    for layer in layers_of(env):
        if isinstance(layer, wrappers.vector.NormalizeObservation):
            vars(layer)["reset"] = partial(_reset_observations, layer)
        elif isinstance(layer, wrappers.vector.NormalizeReward):
            vars(layer)["reset"] = partial(_reset_returns, layer)


def _reset_observations(
    layer: Any, *, seed: object = None, options: Any = None
) -> tuple[object, Info]:
    rows = (options or {}).get("reset_mask", ...)
    observations, info = layer.env.reset(seed=seed, options=options)
    fresh = layer.observations(observations[rows])
    out = np.zeros(observations.shape, fresh.dtype)
    out[rows] = fresh
    return out, info


def _reset_returns(layer: Any, *, seed: object = None, options: Any = None) -> tuple[object, Info]:
    rows = (options or {}).get("reset_mask", ...)
    layer.accumulated_reward[rows] = 0
    if hasattr(layer, "_prev_dones"):
        layer._prev_dones[rows] = 0
    return layer.env.reset(seed=seed, options=options)


def _mode_of(env: VectorEnv) -> AutoresetMode:
    if hasattr(env, "all_env_ids"):
        raise UsageError("use MultiThreadedEnv for EnvPool's envs")
    # The attribute comes first, because instances may share one `metadata`.
    mode = getattr(env, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    if mode is None:
        raise UsageError(f'{type(env).__name__} must state its metadata["autoreset_mode"]')
    mode = AutoresetMode(mode)
    if mode is AutoresetMode.NEXT_STEP and not getattr(env, "shared_memory", True):
        raise UsageError(
            "an AsyncVectorEnv without shared memory resets a finished env again at its next step; "
            'pass it shared_memory=True or autoreset_mode="Disabled"'
        )
    if getattr(env, "batch_size", None) not in (None, 0, env.num_envs):
        raise UsageError("a vector env must return all its envs at each step: drop its batch_size")
    return mode


def _refuse_reused_buffer(make: Any, row: int) -> None:
    """An episode ended on the next one's first observation. Try a new env, to see if by chance."""
    with closing(make()) as env:
        info = env.reset(seed=0)[1]
        observation = env.step(some_action(env.action_space, info))[0]
        before = copy.deepcopy(observation)
        env.reset(seed=1)
        if not data_equivalence(observation, before, exact=True):
            raise UsageError(
                f"env {row} writes each observation over the last, so SAME_STEP loses the final "
                "one; return a copy from its step, or use another autoreset mode"
            )


def _reset_cartpoles(env: Any, rows: np.ndarray, seed: int | None) -> tuple[object, Info]:
    """What `make_vec("CartPole-v1")` returns ignores a reset mask, so put the other envs back."""
    before = {name: getattr(env, name) for name in ("state", "steps", "prev_done")}
    out = env.reset(seed=seed)
    for name, value in before.items():
        if value is not None:
            getattr(env, name)[..., ~rows] = value[..., ~rows]
    return out
