"""What Atari games need beyond other Gymnasium envs."""

import importlib
import importlib.util
from typing import Any

import gymnasium
import torch
from gymnasium import spaces, wrappers

from canter._errors import require
from canter.envs.libs._gym_single import GymDriver


def is_atari(name: str) -> bool:
    """Whether `name` is the id of a game. This registers the games if it may be one."""
    if name.startswith("ALE/") or "NoFrameskip" in name:
        require("ale_py", "atari")
    elif name not in gymnasium.registry and importlib.util.find_spec("ale_py"):
        importlib.import_module("ale_py")
    spec = gymnasium.registry.get(name.removeprefix("ale_py:"))
    return spec is not None and str(spec.entry_point).startswith("ale_py")


def silence_ale() -> None:
    """Every emulator would print a banner."""
    ale = require("ale_py", "atari")
    ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)


def preprocessed(env: gymnasium.Env, frame_skip: int) -> gymnasium.Env:
    """The preprocessing of Mnih et al. (2015) without its reward clipping. `env` must not skip."""
    require("cv2", "atari")
    env = wrappers.AtariPreprocessing(env, frame_skip=frame_skip)
    env = wrappers.FrameStackObservation(env, 4)
    return wrappers.TransformObservation(env, _as_pixels, spaces.Dict(pixels=env.observation_space))


def _as_pixels(observation: object) -> dict[str, object]:
    return {"pixels": observation}


class AtariDriver(GymDriver):
    """The emulator has a generator of its own, for sticky actions."""

    def get_random(self) -> object:
        emulator = bytearray(self.env.unwrapped.clone_state(include_rng=True).serialize())
        return {
            "numpy": super().get_random(),
            "emulator": torch.frombuffer(emulator, dtype=torch.uint8),
        }

    def set_random(self, state: Any) -> None:
        super().set_random(state["numpy"])
        saved = state["emulator"].numpy(force=True).tobytes()
        self.env.unwrapped.restore_state(require("ale_py", "atari").ALEState(saved))
