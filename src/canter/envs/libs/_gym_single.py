"""Driving one Gymnasium env."""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

from canter._errors import SpecError
from canter._keys import Path
from canter._trees import Options
from canter.envs._frame import Arrays, Rows, Stepper, writer
from canter.envs._layout import FLAGS, Layout
from canter.envs.libs._gym_info import Info, info_writer, some_action
from canter.envs.libs._gym_layers import copied, data_of, is_stock, seed_spaces, without_trace
from canter.envs.libs._gym_spaces import Spaces
from canter.envs.libs._replay import MAX_LOG, ReplayDriver

_NUMBERS = (float, int, np.float32)


class GymDriver(ReplayDriver):
    def __init__(self, env: gymnasium.Env, categorical: bool) -> None:
        super().__init__(env)
        for name in ("observation_space", "action_space"):
            if getattr(env, name, None) is None:
                raise SpecError(f"a Gymnasium env must set self.{name} in its __init__")
        self.spaces = Spaces(env.observation_space, env.action_space, categorical)
        self.info_paths: list[Path] = []

        self.data = data = data_of(env)
        self.remembering = [layer for layer in data.roots if not is_stock(layer)] if data else []

    def seed(self, seed: int) -> None:
        super().seed(seed)
        if self.data is not None:
            seed_spaces(self.data, seed)

    def bind(self, layout: Layout, now: Arrays, next: Arrays) -> Stepper:
        """The step is one flat function, because each call adds 2% to a simple env's time."""
        read_action, env_step = self.spaces.reader(now), self.env.step
        write_first, write_next = self.observer(now), self.observer(next)
        has_info = bool(self.info_paths)
        first_info, next_info = (info_writer(self.info_paths, arrays) for arrays in (now, next))
        write_reward = writer(next["reward",], ("reward",))
        # Memoryviews, because writing to one takes a third of numpy's time.
        reward: Any = next["reward",].data
        done, terminated, truncated = (next[name,].data for name in FLAGS)
        vector = self.spaces.vector_view(next)
        log, actions = self.actions, [now[path].data for path in layout.actions]

        def step(rows: Rows) -> None:
            nonlocal vector
            out = env_step(read_action())
            try:
                observation, gain, ended, cut, info = out
            except (TypeError, ValueError):
                raise SpecError(
                    "a Gymnasium env's step must return "
                    "(observation, reward, terminated, truncated, info)"
                ) from None
            if vector is not None:
                try:
                    vector[:] = observation  # it takes only its own shape and dtype
                except (TypeError, ValueError, BufferError):
                    vector = None
            if vector is None:
                write_next(observation)
            if isinstance(gain, _NUMBERS):
                reward[0] = gain
            else:
                write_reward(gain)
            terminated[0], truncated[0], done[0] = ended, cut, ended or cut
            if has_info:
                next_info(info, ended or cut)
            self.observation = observation
            if len(log) < MAX_LOG:
                for action in actions:
                    log.extend(action)

        def reset(arguments: Options) -> Any:
            observation, info = self._reset(arguments)
            write_first(observation)
            if has_info:
                first_info(info, False)
            return observation

        return Stepper(step, self.recorded_reset(layout, now, reset))

    def _reset(self, arguments: Options) -> tuple[Any, Info]:
        out = self.env.reset(**arguments)
        if not isinstance(out, tuple) or len(out) != 2 or not isinstance(out[1], dict):
            raise SpecError("a Gymnasium env's reset must return (observation, info)")
        return out

    def probe(self, *, step: bool = True) -> list[Info]:
        """The `info` of a reset, and of a `step`. The env must be reset afterwards."""
        random, self.start = self.get_random(), None
        with without_trace(self.data):
            observation, info = self._reset({"seed": 0})
            infos: list[Info] = [copied(info)]
            if step:
                action = some_action(self.spaces.action, infos[0], observation)
                infos.append(copied(self.env.step(action)[-1]))
        self.set_random(random)
        return infos

    def observer(self, arrays: Arrays) -> Callable[[Any], None]:
        return self.spaces.writer(arrays)

    def get_random(self) -> Any:
        return self.env.unwrapped.np_random.bit_generator.state

    def set_random(self, state: object) -> None:
        self.env.unwrapped.np_random.bit_generator.state = state

    def attribute(self, name: str) -> Any:
        return self.env.get_wrapper_attr(name)


class FrameSkip(gymnasium.Wrapper):
    """Repeats each action `count` times, or until the episode ends, and sums the rewards."""

    def __init__(self, env: gymnasium.Env, count: int) -> None:
        super().__init__(env)
        self._count = count

    def step(self, action: object) -> tuple[Any, Any, bool, bool, dict[str, object]]:
        total: Any = 0.0
        for _ in range(self._count):
            observation, reward, terminated, truncated, info = self.env.step(action)
            total = total + reward
            if terminated or truncated:
                break
        return observation, total, terminated, truncated, info
