"""One episode of a policy, as a video."""

import copy
import inspect
import os
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from canter._config.user_code import load
from canter._errors import UsageError, require
from canter._sources.env_source import EnvSource
from canter._sources.preprocessed import innermost
from canter._storage.generators import forked, seed_all
from canter.deploy._omissions import frames_per_step
from canter.envs import DMControlEnv, EnvBase, ExplorationType, native, set_exploration_type
from canter.envs._acting import Acting, device_of
from canter.envs._stream import Stream
from canter.record._video import write_video

_MAX_STEPS = 30_000


def film(policy: nn.Module, source: EnvSource, seed: int, target: Path) -> None:
    """Write the episode that an evaluation with this seed plays first."""
    with (
        forked(seed),
        torch.no_grad(),
        set_exploration_type(ExplorationType.DETERMINISTIC),
        source.freeze(_drawing(source).sample()) as env,
    ):
        seed_all(seed)
        env.eval().set_seed(seed)
        stream, acting = Stream(env), Acting(env, policy, device_of(policy))
        stream.restart()
        draw, fps = _camera(env, stream)

        def frames() -> Iterator[np.ndarray]:
            yield _frame(draw, source)
            for _ in range(_MAX_STEPS):
                stream.run(1, acting)  # an env that ends is reset only by the next step
                yield _frame(draw, source)
                if stream.ended.flatten()[0]:
                    return

        write_video(target, frames(), fps / frames_per_step(env))


def _drawing(source: EnvSource) -> EnvSource:
    """The source with a render mode, if its env takes one."""
    if (name := source.simulator) is not None:
        takes_mode = not name.startswith(("native/", "dmc/", "vmas/"))
    else:
        takes_mode = "render_mode" in inspect.signature(load(source.env)).parameters
    source = copy.copy(source)
    source.arguments = source.arguments | ({"render_mode": "rgb_array"} if takes_mode else {})
    return source


def _camera(env: EnvBase, stream: Stream) -> tuple[Callable[[], object], float]:
    """A function that draws the first env, and the simulator's steps in a second."""
    own: Any = innermost(env)
    if isinstance(own, native.CartPole | native.Pendulum):
        classic = require("gymnasium.envs.classic_control", "video")
        twin = getattr(classic, f"{type(own).__name__}Env")(render_mode="rgb_array")
        twin.reset()

        def draw_twin() -> object:
            twin.state = own.state.numpy(force=True).reshape(-1, own.state.shape[-1])[0]
            return twin.render()

        return draw_twin, twin.metadata["render_fps"]

    def draw() -> Any:
        try:
            image = own.render() if hasattr(own, "render") else None
        except NotImplementedError:
            image = None
        return stream.path.root().get(("pixels",)) if image is None else image

    if hasattr(own, "mujoco_renderer") and os.environ.get("MUJOCO_GL") == "disable":
        raise _no_opengl()  # before Gymnasium leaves a half-made viewer behind
    if isinstance(own, DMControlEnv):
        return draw, 1 / own._env.unwrapped._env.control_timestep()
    if hasattr(own, "ale"):
        return draw, 60 / np.mean(own.unwrapped._frameskip)
    return draw, getattr(own, "metadata", {}).get("render_fps") or 30


def _no_opengl() -> UsageError:
    return UsageError(
        f"MuJoCo cannot draw with MUJOCO_GL={os.environ.get('MUJOCO_GL', '')}: without a display, "
        "it needs EGL with a driver (on Debian, libegl1 and libgl1-mesa-dri)"
    )


def _frame(draw: Callable[[], object], source: EnvSource) -> np.ndarray:
    name = source.name or "the env"
    try:
        image = np.asarray(draw())
    except Exception as error:
        files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
        if any("mujoco" in file or "dm_control" in file for file in files):
            raise _no_opengl() from error
        if source.simulator is None:  # the user will want their own traceback
            raise
        raise UsageError(f"{name} cannot be drawn: {error}") from error
    image = image[0] if image.ndim == 4 else image
    if image.dtype != np.uint8 or image.ndim != 3 or image.shape[-1] not in (3, 4):
        raise UsageError(
            f'{name} cannot be drawn: an env must take render_mode="rgb_array", and its render() '
            "must then return a uint8 array of [height, width, 3]"
        )
    return np.array(image[..., :3])
