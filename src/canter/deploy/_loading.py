"""Opening a run's folder."""

import os
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn

from canter._devices import widest_float
from canter._errors import UsageError
from canter._runs import run_folder
from canter._runs.opening import open_config
from canter._sources.env_source import Env, EnvSource
from canter._sources.normalizers import NORMALIZERS, own_part
from canter._sources.preprocessed import PREFIX, Preprocessed
from canter._sources.views import is_own
from canter._storage.generators import forked
from canter.algorithms._configs import RunConfig
from canter.algorithms._data.acting import EnvData
from canter.algorithms.base import name_of
from canter.data.specs.base import Device
from canter.deploy import _omissions
from canter.deploy._normalizing import Normalization
from canter.deploy._pipeline import Pipeline, check_pipeline
from canter.deploy._policy import Policy, Step
from canter.deploy._ports import Ports
from canter.envs import EnvBase

_ONLY_TO_TRAIN = ("loss", "loss_kwargs", "ray", "device", "init_from")


def load_policy(
    folder: str | os.PathLike[str],
    *,
    env: Env | None = None,
    best: bool = False,
    trust_code: bool = False,
    device: Device = None,
    **objects: object,
) -> Policy:
    """The trained policy of a run, with its transforms and normalisers.

    It maps raw observations to actions. Its `act` takes and gives what a Gymnasium env does, and
    its `reset` starts a new episode. Called itself, it reads and writes a TensorDict.

    The run's env is made once, to size the networks. If it is the user's own code, pass it again
    as `env`, or allow its import with `trust_code`. The same holds for other keys that name code,
    such as `algorithm`. `best` takes the policy that evaluated best, not the latest.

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
        policy = Policy(step_of(module, source, sample))
        for note in _omissions.of_transforms(sample):
            warnings.warn(note, stacklevel=2)
    policy = policy if widest_float(device) is torch.float64 else policy.float()
    return policy.eval().requires_grad_(False).to(device)


def open_run(
    folder: Path, env: Env | None, best: bool, trust_code: bool, **objects: Any
) -> tuple[nn.Module, EnvSource, RunConfig]:
    """The algorithm's policy, and a source of the envs that it acts in."""
    folder = folder.expanduser()
    objects = {key: value for key, value in objects.items() if key not in _ONLY_TO_TRAIN}
    kind, env, config = open_config(
        folder, trust_code=trust_code, env=env, unused=_ONLY_TO_TRAIN, **objects
    )
    if not issubclass(kind.data, EnvData):
        raise UsageError(f"{folder} is a run of {name_of(kind)}, which has no policy for an env")
    file = folder / ("best.safetensors" if best else "policy.safetensors")
    weights = run_folder.read_policy(file)
    data = kind.data(kind, env, config)  # type: ignore[arg-type]
    source, learned = data.source, [x for x in weights if x.startswith((PREFIX, NORMALIZERS))]
    source.statistics = {name: weights.pop(name) for name in learned}
    with forked(), source.sample() as sample:
        data.read_specs(sample)
        data.build(to_train=False)
    if source.normalizes and not own_part(source.statistics):
        warnings.warn(
            f"{file} was saved without the statistics of the env's normaliser, so it takes "
            "normalised observations; extend the run to save them",
            stacklevel=3,
        )
    try:
        data.policy.load_state_dict(weights)
    except RuntimeError as error:
        detail = " ".join(str(error).split("\n")[1:2]).strip()
        raise UsageError(f"{file} does not fit this env and config: {detail:.200}") from None
    return data.policy.eval().requires_grad_(False), source, config


def step_of(module: nn.Module, source: EnvSource, sample: EnvBase) -> Step:
    """`module` behind all that lay between it and the simulator. `sample` loses its normalisers."""
    pipeline = Pipeline(module, sample).eval()
    if isinstance(sample, Preprocessed) and not all(map(is_own, sample.chain)):
        with source.freeze(source.sample()) as other:
            check_pipeline(pipeline, other)  # type: ignore[arg-type]
    ports, statistics = Ports(sample), own_part(source.statistics)
    normalization = Normalization(source.freeze(sample), statistics) if statistics else None
    return Step(pipeline, ports, normalization)
