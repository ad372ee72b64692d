"""The algorithms, by the names that the command line and a run's folder use."""

from canter._config import user_code
from canter._errors import UsageError, nearest
from canter._sources.env_source import Env
from canter.algorithms._configs import RunConfig
from canter.algorithms._data.acting import EnvData, UnfitActionsError
from canter.algorithms._data.dataset import Dataset
from canter.algorithms._data.replay import Replay
from canter.algorithms._data.rollouts import Rollouts
from canter.algorithms.a2c import A2C
from canter.algorithms.alphazero import AlphaZero
from canter.algorithms.base import Algorithm, DataSource, name_of
from canter.algorithms.bc import BC
from canter.algorithms.cql import CQL
from canter.algorithms.crossq import CrossQ
from canter.algorithms.ddpg import DDPG
from canter.algorithms.dqn import DQN
from canter.algorithms.grpo import GRPO
from canter.algorithms.iql import IQL
from canter.algorithms.ppo import PPO
from canter.algorithms.pqn import PQN
from canter.algorithms.qmix import QMIX
from canter.algorithms.redq import REDQ
from canter.algorithms.reinforce import Reinforce
from canter.algorithms.sac import SAC
from canter.algorithms.td3 import TD3
from canter.algorithms.td3_bc import TD3BC
from canter.algorithms.tqc import TQC

ALGORITHMS: dict[str, type[Algorithm]] = {
    name_of(kind): kind
    for kind in (
        *(PPO, A2C, Reinforce, PQN, DQN, QMIX, SAC, CrossQ, TQC, TD3, DDPG, REDQ),
        *(BC, TD3BC, IQL, CQL, AlphaZero, GRPO),
    )
}


def is_code(name: object) -> bool:
    return isinstance(name, str) and (":" in name or name.endswith(".py"))


def algorithm_named(name: object) -> type[Algorithm]:
    """A built-in one, the class that `file.py:Name` leads to, or a class itself."""
    kind: object = name
    if isinstance(name, str) and not is_code(name):
        if name not in ALGORITHMS:
            hint = f"there are {', '.join(ALGORITHMS)}, or your own as file.py:Name"
            raise UsageError(f'unknown algorithm "{name}"{nearest(name, ALGORITHMS, hint)}')
        return ALGORITHMS[name]
    if isinstance(name, str):
        kind = user_code.load(name)
    if not (isinstance(kind, type) and issubclass(kind, Algorithm)):
        raise UsageError(f"{name!s:.200} is no subclass of canter.algorithms.Algorithm")
    data, config = getattr(kind, "data", None), getattr(kind, "Config", None)
    if not (isinstance(data, type) and issubclass(data, DataSource)):
        raise UsageError(
            f"{kind.__name__} must name its data, as in `data = Replay`: "
            "Rollouts, Replay, TeamReplay, Dataset or SelfPlay"
        )
    if not (isinstance(config, type) and issubclass(config, data.config_type)):
        raise UsageError(
            f"{kind.__name__} learns from {data.__name__}, so it needs a nested "
            f"`class Config({data.config_type.__qualname__})`"
        )
    return kind


def reference_of(kind: type[Algorithm]) -> str:
    """How a run's folder refers to it."""
    if ALGORITHMS.get(name_of(kind)) is kind:
        return name_of(kind)
    return user_code.reference_of(kind) or user_code.UNNAMED


def resolved_data(kind: type[Algorithm], env: Env, config: RunConfig) -> DataSource:
    """The algorithm's data source. One that refuses the env names the algorithms that take it."""
    data = kind.data(kind, env, config)
    try:
        data.resolve_config()
    except UnfitActionsError as error:
        assert isinstance(data, EnvData)
        able = [
            name
            for name, other in ALGORITHMS.items()
            if issubclass(other.data, Replay | Rollouts | Dataset)
            and issubclass(other.data, Dataset) == isinstance(data, Dataset)
            and other.data.accepts(other, data.groups)
        ]
        hint = f"; these can handle it: {', '.join(able)}" if able else ""
        raise UsageError(f"{error}{hint}") from None
    return data
