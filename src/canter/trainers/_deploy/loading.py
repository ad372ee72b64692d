"""Opening a run's folder."""

import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from canter._errors import UsageError
from canter._storage.generators import forked
from canter.data.specs.base import Device
from canter.trainers._config.base import Config
from canter.trainers._deploy import omissions
from canter.trainers._deploy.pipeline import Pipeline, check_pipeline
from canter.trainers._deploy.policy import Policy
from canter.trainers._deploy.ports import Border
from canter.trainers._envs.preprocessed import PREFIX, Preprocessed, is_own
from canter.trainers._envs.sources import EnvSource
from canter.trainers._runs import run_folder


def load_policy(
    folder: str | os.PathLike[str],
    *,
    env: str | Callable[..., Any] | None = None,
    best: bool = False,
    trust_code: bool = False,
    device: Device = None,
    **objects: Any,
) -> Policy:
    """The trained policy of a run, with its transforms. It maps raw observations to actions.

    Its `act` takes and gives what a Gymnasium env does, and its `reset` starts a new episode.
    Called itself, it reads and writes a TensorDict.

    The run's env is made once, to size the networks. If it is the user's own code, pass it again
    as `env`, or allow its import with `trust_code`. The same holds for other keys that name code,
    such as `transforms`. `best` takes the policy that evaluated best, not the latest.

    >>> import tempfile
    >>> import gymnasium
    >>> from canter.trainers import PPOTrainer, load_policy
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = PPOTrainer("CartPole-v1", total_frames=1024, out=folder, progress=False).train()
    ...     policy = load_policy(folder)
    >>> observation, info = gymnasium.make("CartPole-v1").reset()
    >>> policy.act(observation) in (0, 1)
    True
    """
    module, source, _ = open_run(Path(folder), env, best, trust_code, **objects)
    with forked(), source.sample() as sample:
        policy = Policy(pipeline_of(module, source, sample), Border(sample))
        for note in omissions.of_transforms(sample):
            warnings.warn(note, stacklevel=2)
    return policy.eval().requires_grad_(False).to(device)


def open_run(
    folder: Path, env: str | Callable[..., Any] | None, best: bool, trust_code: bool, **objects: Any
) -> tuple[nn.Module, EnvSource, Config]:
    """The recipe's policy, and a source of the envs that it acts in."""
    folder = folder.expanduser()
    recipe, env, config = run_folder.open_config(
        folder, trust_code=trust_code, env=env, unused=("loss", "ray"), **objects
    )
    if not isinstance(config, Config):
        raise UsageError(
            f"{folder} is a run of {recipe._algorithm}, which has no policy for an env"
        )
    file = folder / ("best.safetensors" if best else "policy.safetensors")
    weights = run_folder.read_policy(file)
    source = recipe._open_source(env, config)
    source.statistics = {name: weights.pop(name) for name in [*weights] if name.startswith(PREFIX)}
    with forked(), source.sample() as sample:
        policy = recipe._make_policy(config, sample)
    try:
        policy.load_state_dict(weights)
    except RuntimeError as error:
        detail = " ".join(str(error).split("\n")[1:2]).strip()
        raise UsageError(f"{file} does not fit this env and config: {detail:.200}") from None
    return policy.eval().requires_grad_(False), source, config


def pipeline_of(module: nn.Module, source: EnvSource, sample: Any) -> Pipeline:
    pipeline = Pipeline(module, sample).eval()
    if isinstance(sample, Preprocessed) and not all(map(is_own, sample.chain)):
        with source.sample() as other:
            check_pipeline(pipeline, other)  # type: ignore[arg-type]
    return pipeline
