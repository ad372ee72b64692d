"""Opening a run's folder."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from canter.data.specs.base import Device
from canter.trainers import _run
from canter.trainers._registry import recipe_named as recipe_named
from canter.trainers._sources import EnvSource
from canter.trainers.config import Config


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
    recipe, env, config = _run.open_config(folder, trust_code=trust_code, env=env)
    source = EnvSource(env, config.env_kwargs)
    with torch.random.fork_rng(devices=[]), source.sample() as sample:
        policy = recipe._make_policy(config, sample)
    _run.load_weights(policy, folder, "best" if best else "policy")
    return policy.eval().requires_grad_(False), source, config
