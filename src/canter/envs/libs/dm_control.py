"""The DeepMind Control Suite."""

import os
from types import ModuleType
from typing import Any, ClassVar

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

from canter._errors import MissingExtraError, UsageError, nearest, require
from canter._trees import Options
from canter.data import Unbounded
from canter.data.specs.base import Device
from canter.envs.libs._adapter import allow_headless
from canter.envs.libs._gym_single import GymDriver
from canter.envs.libs.gym import GymWrapper

__all__ = ["DMControlEnv", "DMControlWrapper"]


class DMControlWrapper(GymWrapper):
    """Wraps an env that dm_control made. The keywords are those of `DMControlEnv`.

    >>> from canter.envs import DMControlEnv, DMControlWrapper
    >>> _ = DMControlEnv("cartpole", "balance")  # which lets dm_control load without a display
    >>> from dm_control import suite
    >>> DMControlWrapper(suite.load("cartpole", "balance")).observation_keys
    ['position', 'velocity']
    """

    def __init__(
        self,
        env: Any,
        *,
        from_pixels: bool = False,
        pixels_only: bool = False,
        frame_skip: int = 1,
        camera_id: int | str = 0,
        render_kwargs: Options | None = None,
        device: Device = None,
    ) -> None:
        if not all(hasattr(env, name) for name in ("physics", "task", "observation_spec")):
            raise TypeError(f"DMControlWrapper takes dm_control's envs, not a {type(env).__name__}")
        if from_pixels and os.environ.get("MUJOCO_GL") == "disable":
            raise UsageError(
                "from_pixels needs OpenGL, and MuJoCo has none: install EGL with a driver "
                "(on Debian, libegl1 and libgl1-mesa-dri), and leave MUJOCO_GL unset"
            )
        super().__init__(
            _AsGymnasium(env, {"camera_id": camera_id} | (render_kwargs or {})),
            from_pixels=from_pixels,
            pixels_only=pixels_only,
            frame_skip=frame_skip,
            device=device,
        )
        self.reward_spec = Unbounded((1,), dtype=torch.float64)

    def _driver_for(self, env: gymnasium.Env) -> type[GymDriver]:
        return _TaskDriver


class DMControlEnv(DMControlWrapper):
    """A task of dm_control's suite. Its observations are root keys, and all values are float64.

    `from_pixels` adds `"pixels"`, drawn with `camera_id` and `render_kwargs` (240 by 320 unless
    they say otherwise). `task_kwargs` and `environment_kwargs` go to `suite.load`.

    >>> from canter.envs import DMControlEnv
    >>> DMControlEnv("cheetah", "run").rollout(3)["next", "velocity"].shape
    torch.Size([3, 9])
    """

    def __init__(
        self,
        env_name: str,
        task_name: str,
        *,
        from_pixels: bool = False,
        pixels_only: bool = False,
        frame_skip: int = 1,
        camera_id: int | str = 0,
        render_kwargs: Options | None = None,
        task_kwargs: Options | None = None,
        environment_kwargs: Options | None = None,
        device: Device = None,
    ) -> None:
        if (name := f"{env_name}-{task_name}") not in task_names():
            raise UsageError(f'unknown dm_control task "{name}"{nearest(name, task_names())}')
        super().__init__(
            _suite().load(env_name, task_name, task_kwargs, environment_kwargs),
            from_pixels=from_pixels,
            pixels_only=pixels_only,
            frame_skip=frame_skip,
            camera_id=camera_id,
            render_kwargs=render_kwargs,
            device=device,
        )
        self.env_name, self.task_name = env_name, task_name


def _suite() -> ModuleType:
    """dm_control chooses how to draw when it is imported, and fails there if that cannot work."""
    allow_headless()
    try:
        return require("dm_control.suite", "dm-control")
    except ImportError as error:
        if isinstance(error, MissingExtraError) or os.environ.get("MUJOCO_GL") != "egl":
            raise
    os.environ["MUJOCO_GL"] = "disable"  # there is an OpenGL library, but no driver behind it
    return require("dm_control.suite", "dm-control")


def task_names() -> list[str]:
    return [f"{domain}-{task}" for domain, task in _suite().ALL_TASKS]


class _TaskDriver(GymDriver):
    def get_random(self) -> Any:
        return self.env.unwrapped.random.get_state(legacy=False)

    def set_random(self, state: object) -> None:
        self.env.unwrapped.random.set_state(state)


class _AsGymnasium(gymnasium.Env):
    metadata: ClassVar[dict[str, Any]] = {"render_modes": ["rgb_array"]}  # type: ignore[misc]
    render_mode = "rgb_array"

    def __init__(self, env: Any, camera: dict[str, object]) -> None:
        self._env, self._camera, self._running = env, camera, False
        self.task = env.task
        self.random = env.random_state if hasattr(env, "random_state") else env.task.random
        boxes = {name: _box(spec) for name, spec in env.observation_spec().items()}
        self.observation_space = spaces.Dict(list(boxes.items()))
        self.action_space = _box(env.action_spec())

    @property
    def physics(self) -> Any:
        return self._env.physics  # a composer env builds a new one at each reset

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if options is not None:
            raise TypeError("a dm_control task takes no options")
        if seed is not None:
            self.random.seed(seed if seed < 2**32 else divmod(seed, 2**32))
        self._running = True
        return self._env.reset().observation, {}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if not self._running:  # dm_control would reset, and pass that off as a step
            raise UsageError("the env has no running episode: reset it before it steps")
        step = self._env.step(action)
        last = step.last()
        self._running = not last
        terminated = last and step.discount == 0
        return step.observation, step.reward, terminated, last and not terminated, {}

    def render(self) -> np.ndarray:
        return self.physics.render(**self._camera)

    def close(self) -> None:
        self.physics.free()


def _box(spec: Any) -> spaces.Box:
    low, high = (
        np.broadcast_to(getattr(spec, name, default), spec.shape).astype(spec.dtype)
        for name, default in (("minimum", -np.inf), ("maximum", np.inf))
    )
    return spaces.Box(low, high, spec.shape, spec.dtype)
