"""Opening a run's folder."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from canter._errors import UsageError, nearest
from canter.data.specs.base import Device
from canter.trainers import _run
from canter.trainers._sources import EnvSource, code_named_by
from canter.trainers.config import Config
from canter.trainers.ppo import PPOTrainer
from canter.trainers.recipe import Recipe

RECIPES: dict[str, type[Recipe]] = {"ppo": PPOTrainer}


def recipe_named(name: str) -> type[Recipe]:
    if name not in RECIPES:
        raise UsageError(f'unknown algorithm "{name}"{nearest(name, RECIPES)}')
    return RECIPES[name]


def load_policy(
    folder: str | os.PathLike[str],
    *,
    env: str | Callable[..., Any] | None = None,
    best: bool = False,
    trust_code: bool = False,
    device: Device = None,
) -> nn.Module:
    """The trained policy of a run. It takes a TensorDict of raw observations, and writes actions.

    The run's env is made once, to size the networks. If it is the user's own code, pass it again
    as `env`, or allow its import with `trust_code`. `best` takes the policy that evaluated best,
    not the latest.

    >>> import tempfile
    >>> import torch
    >>> from tensordict import TensorDict
    >>> from canter.trainers import PPOTrainer, load_policy
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = PPOTrainer("CartPole-v1", total_frames=1024, out=folder, progress=False).train()
    ...     policy = load_policy(folder)
    >>> policy(TensorDict(observation=torch.zeros(4)))["action"].shape
    torch.Size([])
    """
    return open_run(Path(folder), env, best, trust_code)[0].to(device)


def open_run(
    folder: Path, env: str | Callable[..., Any] | None, best: bool, trust_code: bool
) -> tuple[nn.Module, EnvSource, Config]:
    folder = folder.expanduser()
    saved = _run.read_config(folder)
    recipe, name = recipe_named(str(saved.pop("algorithm"))), saved.pop("env")
    config = recipe._config_class(**saved)
    if env is None:
        if not isinstance(name, str):
            raise UsageError(
                f"the env of {folder} was passed from Python: "
                "pass it again, as in load_policy(folder, env=MyEnv)"
            )
        if (code := code_named_by(name)) is not None and not trust_code:
            raise UsageError(
                f"opening {folder} would import {code}; "
                "if you trust that code, pass --trust-code (in Python, trust_code=True)"
            )
    source = EnvSource(name if env is None else env, config.env_kwargs)
    with torch.random.fork_rng(devices=[]), source.sample() as sample:
        policy = recipe._make_policy(config, sample)
    _run.load_weights(policy, folder, "best" if best else "policy")
    return policy.eval().requires_grad_(False), source, config
