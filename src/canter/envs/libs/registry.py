"""Envs by name, as the recipes and the command line know them."""

from typing import Any

from canter.data.specs.base import Device
from canter.envs.base import EnvBase
from canter.envs.libs.gym import GymEnv


def make_env(name: str, **kwargs: Any) -> EnvBase:
    return GymEnv(name, categorical_action_encoding=True, **kwargs)


def make_batched(name: str, num_envs: int, device: Device = None, **kwargs: Any) -> EnvBase | None:
    return None
