"""What all adapters share. An adapter sets the specs, and a driver moves its simulator."""

import os
import sys
from ctypes.util import find_library
from typing import Any

from canter._trees import Saved, State
from canter.envs._frame import Arrays, Stepper
from canter.envs._in_place import InPlaceEnv
from canter.envs._layout import FLAGS, Layout

RESERVED = frozenset({*FLAGS, "reward", "next", "collector"})  # root keys that no entry may take


class Driver:
    """Steps, seeds, saves and closes the simulator `env`."""

    env: Any
    restored = False  # whether the last `load` put the simulator back in its saved episode

    def bind(self, layout: Layout, now: Arrays, next: Arrays) -> Stepper:
        raise NotImplementedError

    def seed(self, seed: int) -> None:
        raise NotImplementedError

    def save(self, layout: Layout) -> State:
        raise NotImplementedError

    def load(self, layout: Layout, state: Saved) -> None:
        raise NotImplementedError

    def attribute(self, name: str) -> Any:
        return getattr(self.env, name)


class Adapter(InPlaceEnv):
    """An outside simulator as an env. Attributes that it lacks are looked up in the simulator."""

    _driver: Driver

    @property
    def _env(self) -> Any:
        return self._driver.env

    def _bind(self, now: Arrays, next: Arrays) -> Stepper:
        return self._driver.bind(self._step_layout, now, next)

    def _set_seed(self, seed: int) -> None:
        self._driver.seed(seed)

    def close(self) -> None:
        if not self.is_closed:
            self._env.close()
        super().close()

    def state_dict(self) -> State:  # type: ignore[override]
        return self._driver.save(self._step_layout)

    def load_state_dict(self, state: Saved) -> None:  # type: ignore[override]
        """Go back to the saved episode, or warn that the env must be reset."""
        self._driver.load(self._step_layout, state)

    @property
    def _restored(self) -> bool:
        return self._driver.restored

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "_driver" not in self.__dict__:
            return super().__getattr__(name)
        return self._driver.attribute(name)


def allow_headless() -> None:
    """Let pygame and MuJoCo draw where there is no display, unless the user has chosen how."""
    # SDL would turn SIGTERM into an event that nobody reads, and the process would never end.
    os.environ.setdefault("SDL_NO_SIGNAL_HANDLERS", "1")
    if sys.platform != "linux" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"):
        return
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    if "MUJOCO_GL" not in os.environ:
        found = (name.lower() for name in ("EGL", "OSMesa") if find_library(name))
        os.environ["MUJOCO_GL"] = next(found, "disable")
