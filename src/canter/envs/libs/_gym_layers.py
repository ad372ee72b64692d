"""A Gymnasium env as the stack of its wrappers."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import gymnasium
import numpy as np
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper

from canter._storage.generators import forked
from canter.envs._core import derive_seed
from canter.envs._plain_data import PlainData

Layer: TypeAlias = gymnasium.Env | VectorEnv

OBSERVATION_NORMALIZERS = (wrappers.NormalizeObservation, wrappers.vector.NormalizeObservation)
REWARD_NORMALIZERS = (wrappers.NormalizeReward, wrappers.vector.NormalizeReward)
_SPACES = ("observation_space", "action_space", "_observation_space", "_action_space")


def layers_of(env: Layer) -> list[Any]:
    """`env` and each that it wraps, from the outside in."""
    layers = [env]
    while isinstance(layers[-1], gymnasium.Wrapper | VectorWrapper):
        layers.append(layers[-1].env)
    return layers


def members_of(env: Layer) -> list[gymnasium.Env]:
    """The envs of a vector env that steps them in this process."""
    base = layers_of(env)[-1]
    return list(base.envs) if isinstance(base, SyncVectorEnv) else []


def is_stock(layer: Layer) -> bool:
    """Whether it is a library's own, and keeps only a generator from one episode to the next."""
    packages = ("gymnasium.", "ale_py.", "canter.")
    return type(layer).__module__.startswith(packages) and not isinstance(
        layer, OBSERVATION_NORMALIZERS + REWARD_NORMALIZERS
    )


def users_layers(env: AsyncVectorEnv) -> list[Layer]:
    """The layers that are not stock, in a new and closed env like those in the processes."""
    with forked(0), contextlib.closing(env.env_fns[0]()) as member:
        return [layer for layer in layers_of(member) if not is_stock(layer)]


def data_of(env: Layer) -> PlainData | None:
    """The data in all the layers that this process has. None if they are all stock."""
    layers = [layer for own in (env, *members_of(env)) for layer in layers_of(own)]
    if all(map(is_stock, layers)):
        return None
    # canter's own come and go, and the two vector envs hold nothing that outlasts a reset.
    kept = [
        layer
        for layer in layers
        if not isinstance(layer, SyncVectorEnv | AsyncVectorEnv)
        and not type(layer).__module__.startswith("canter.")
    ]
    return PlainData(kept)


@contextlib.contextmanager
def without_trace(data: PlainData | None) -> Iterator[None]:
    """A seeded block, after which the global generators and the env's data are as they were.

    Data that goes with other objects, such as the bodies in a simulator, has to stay as it is.
    """
    before = None if data is None else data.sketch(data.roots, with_own=False)
    with forked(0):
        if data is not None:
            seed_spaces(data, 0)
        yield
    if data is not None and before is not None:
        is_whole = data.sketch(data.roots, with_own=False)["whole"]
        if not is_whole:
            pairs = zip(data.roots, before["roots"], strict=True)
            normalizers = OBSERVATION_NORMALIZERS + REWARD_NORMALIZERS
            before["roots"] = [x if isinstance(root, normalizers) else None for root, x in pairs]
        data.load(before)


def copied(info: Mapping[str, object]) -> dict[str, Any]:
    """An `info` that stays as it is when the env writes over its dicts and arrays."""
    return {
        name: copied(x) if isinstance(x, dict) else x.copy() if isinstance(x, np.ndarray) else x
        for name, x in info.items()
    }


def seed_spaces(data: PlainData, seed: int) -> None:
    """An env may draw from its spaces, whose generators Gymnasium's `reset` leaves alone."""
    found = [vars(layer).get(name) for layer in data.roots for name in _SPACES]
    own = {id(space): space for space in found if isinstance(space, gymnasium.Space)}
    for index, space in enumerate(own.values()):
        space.seed(derive_seed(seed, 2**34 + index))
