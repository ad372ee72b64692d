"""From a trainer's arguments to a run that is ready to start."""

import contextlib
import os
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TypeAlias

import torch

from canter import _ranks
from canter._capture import using_cores
from canter._config.base import plain
from canter._errors import UsageError, require
from canter._runs.init_from import load_first_weights, with_its_networks
from canter._runs.opening import open_file
from canter._sources.env_source import Env
from canter._storage.generators import seed_all
from canter.algorithms._configs import AlgorithmConfig, RunConfig, allowed_cores
from canter.algorithms._data.acting import EnvData
from canter.algorithms._data.ranks import own_seed
from canter.algorithms._registry import resolved_data
from canter.algorithms.base import Algorithm, DataSource, name_of

Place: TypeAlias = str | os.PathLike[str]

# These may name a machine's own devices, files and ports.
_OWN_TO_A_RANK = {"device", "num_threads", "env_kwargs", "transforms", "network", "encoder", "loss"}
_OWN_TO_A_RANK |= {"loss_kwargs", "init_from"}


def config_from(
    kind: type[Algorithm],
    env: Env,
    config: RunConfig | Place | None,
    settings: Mapping[str, object],
    trust_code: bool,
) -> RunConfig:
    """`settings` over a config, a file or the defaults."""
    if isinstance(config, str | os.PathLike):
        *_, config, seeds = open_file(Path(config), kind, env, settings, trust_code)
        if seeds and "seed" not in settings:
            raise UsageError("a trainer runs one of the file's seeds: choose it, as seed=0")
        return config
    if isinstance(config, kind.Config):
        return config._updated(settings)
    if config is not None:
        name = kind.Config.__qualname__
        raise TypeError(f"config must be a {name} or a file's path, not {config!r:.60}")
    return kind.Config(**settings)


def check_machine(kind: type[Algorithm], config: RunConfig, is_saved: bool) -> None:
    """Refuse ranks, loggers and a device that cannot serve the run."""
    if _ranks.join() > 1:
        if not kind.data.takes_ranks:
            raise UsageError(f"{name_of(kind)} runs in one process, so not under torchrun")
        shared = {key: x for key, x in plain(config).items() if key not in _OWN_TO_A_RANK}
        if not _ranks.same(zlib.crc32(repr((name_of(kind), shared, is_saved)).encode())):
            raise UsageError("the ranks share one run, so each must be given the same settings")
    for name in set(config.loggers) - {"csv"}:
        require(name, name)
    try:
        torch.zeros(1, device=config.device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise UsageError(f"device cannot be {config.device!r}: {reason:.120}") from None


def data_for(kind: type[Algorithm], env: Env, config: RunConfig) -> DataSource:
    """The run's data source, whose `config` has nothing left to decide."""
    if isinstance(config, AlgorithmConfig):
        config = with_its_networks(config)
    return resolved_data(kind, env, config)


def start(data: DataSource) -> None:
    """Make the algorithm and its collector. It seeds the global generators."""
    seed_all(data.config.seed)
    with threads(data.config):
        data.build()
        if isinstance(data, EnvData):
            load_first_weights(data)
        data.start()
    if _ranks.rank():
        seed_all(own_seed(data.config.seed))


@contextlib.contextmanager
def threads(config: RunConfig) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(config._torch_threads)
    try:
        with using_cores(allowed_cores(config)):
            yield
    finally:
        torch.set_num_threads(before)
