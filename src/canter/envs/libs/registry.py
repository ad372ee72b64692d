"""Envs by name, as the trainers and the command line know them."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import gymnasium
import torch

from canter._errors import MissingExtraError, UsageError, nearest
from canter._trees import Options, State
from canter.data.specs.base import Device
from canter.envs._frame import Arrays, Stepper
from canter.envs._in_place import InPlaceEnv
from canter.envs._specs import ROLES
from canter.envs.base import EnvBase
from canter.envs.libs._atari import is_atari
from canter.envs.libs.dm_control import DMControlEnv, task_names
from canter.envs.libs.envpool import MultiThreadedEnv, pool_names
from canter.envs.libs.gym import GymEnv
from canter.envs.libs.pettingzoo import PettingZooEnv, zoo_modules
from canter.envs.libs.vmas import VmasEnv, scenario_names
from canter.envs.native import CartPole, ConnectFour, Pendulum, TicTacToe
from canter.envs.transforms import RenameTransform

NATIVE = {
    "CartPole-v1": CartPole,
    "Pendulum-v1": Pendulum,
    "TicTacToe": TicTacToe,
    "ConnectFour": ConnectFour,
}


def make_env(name: str, **kwargs: Any) -> EnvBase:
    """One env, without a batch dimension. Keywords go to its class, or to its simulator.

    >>> from canter.envs.libs.registry import make_env
    >>> make_env("native/CartPole-v1").action_spec
    Categorical(n=2, shape=[], dtype=torch.int64)
    """
    family = name.partition("/")[0]
    if family == "native":
        return NATIVE[_known(name, NATIVE)](None, **kwargs)
    if family == "envpool":
        device = kwargs.pop("device", None)
        return _with_pixels(_Lone(_pool(name, 1, device, kwargs)))
    if family == "dmc":
        return DMControlEnv(*_known(name, task_names()).split("-"), **kwargs)
    if family == "pettingzoo":
        return PettingZooEnv(_known(name, zoo_modules()), **kwargs)
    if family == "vmas":
        return _vmas(name, 1, kwargs.pop("device", None), kwargs)
    return _gym(name, kwargs)


def make_batched(
    name: str, num_envs: int, device: Device = None, **kwargs: object
) -> EnvBase | None:
    """`num_envs` envs with the keys of `make_env`'s, or None unless the simulator batches them."""
    if name.startswith("native/"):
        return NATIVE[_known(name, NATIVE)](num_envs, device=device, **kwargs)
    if name.startswith("envpool/"):
        return _with_pixels(_pool(name, num_envs, device, kwargs))
    if name.startswith("vmas/"):
        return _vmas(name, num_envs, device, kwargs)
    return None


def _vmas(name: str, count: int, device: Device, kwargs: Options) -> EnvBase:
    """Many scenarios never end by themselves."""
    kwargs = {"max_steps": 100, "seed": 0} | kwargs
    return VmasEnv(_known(name, scenario_names()), num_envs=count, device=device, **kwargs)


def _known(name: str, choices: Iterable[str]) -> str:
    """What follows the slash in `name`, which must be one of `choices`."""
    family, _, rest = name.partition("/")
    if rest not in choices:
        raise UsageError(f'unknown env "{name}"{nearest(name, [f"{family}/{c}" for c in choices])}')
    return rest


def _gym(name: str, kwargs: Options) -> EnvBase:
    atari = is_atari(name)
    if "/" in name and not name.startswith("MinAtar/"):
        _refuse_misspelt_family(name)
    kwargs = {"categorical_action_encoding": True, "atari_preprocessing": atari} | kwargs
    env = GymEnv(name, **kwargs)
    if not atari:
        env._observe_action_mask()
    return env


def _refuse_misspelt_family(name: str) -> None:
    """Raise if what follows the slash is an env of ours, and Gymnasium knows no such namespace."""
    given, _, rest = name.partition("/")
    if ":" in given or any(spec.namespace == given for spec in gymnasium.registry.values()):
        return
    lists = {"dmc": task_names, "envpool": pool_names, "pettingzoo": zoo_modules}
    found = [f"native/{rest}"] if rest in NATIVE else []
    for family, names in lists.items():
        with suppress(MissingExtraError):
            found += [f"{family}/{rest}"] if rest in names() else []
    if found:
        raise UsageError(f'unknown env "{name}"{nearest(name, found)}')


def _pool(name: str, count: int, device: Device, kwargs: Options) -> EnvBase:
    own = _known(name, pool_names())
    return MultiThreadedEnv(count, own, create_env_kwargs=kwargs, device=device)


def _with_pixels(env: EnvBase) -> EnvBase:
    """An Atari game has the same key under EnvPool as under Gymnasium."""
    spec = env.observation_spec_unbatched.get("observation")
    if spec is None or spec.dtype != torch.uint8 or spec.ndim != 3:
        return env
    return env.append_transform(RenameTransform(["observation"], ["pixels"]))


class _Lone(InPlaceEnv):
    """A batch of one env, without its batch dimension."""

    def __init__(self, batch: EnvBase) -> None:
        super().__init__(device=batch.device)
        self.batch = batch
        for role in ROLES:
            self._set_role_spec(role, batch._role_spec(role)[0])

    def _bind(self, now: Arrays, next: Arrays) -> Stepper:
        return self.batch._bind(*({p: a[None] for p, a in own.items()} for own in (now, next)))

    def _set_seed(self, seed: int) -> None:
        self.batch.set_seed(seed)

    def close(self) -> None:
        self.batch.close()
        super().close()

    def state_dict(self) -> State:  # type: ignore[override]
        return self.batch.state_dict()

    def load_state_dict(self, state: State) -> None:  # type: ignore[override]
        self.batch.load_state_dict(state)

    @property
    def _restored(self) -> bool:
        return self.batch._restored
