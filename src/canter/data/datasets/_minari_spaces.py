"""From canter's encodings to the values of Gymnasium's spaces, which is what Minari keeps."""

import contextlib
from typing import Any, TypeAlias

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from canter._errors import UsageError

Values: TypeAlias = "np.ndarray | dict[str, Values] | tuple[Values, ...]"  # [steps, ...] each


def spaces_of(env_id: str) -> tuple[gym.Space, gym.Space]:
    """The observation and the action space of a Gymnasium env."""
    try:
        with contextlib.closing(gym.make(env_id)) as env:
            return env.observation_space, env.action_space
    except (gym.error.Error, ImportError, TypeError) as error:
        raise UsageError(
            f'cannot make "{env_id}" to read its spaces: {error}; '
            "give observation_space and action_space"
        ) from error


def widest_space(values: Values) -> gym.Space:
    if isinstance(values, dict):
        return spaces.Dict({key: widest_space(part) for key, part in values.items()})
    assert isinstance(values, np.ndarray)
    low, high = -np.inf, np.inf
    if values.dtype.kind != "f":
        limits = np.iinfo(values.dtype) if values.dtype.kind != "b" else None
        low, high = (limits.min, limits.max) if limits else (0, 1)
    return spaces.Box(low, high, values.shape[1:], values.dtype)


def fits(values: Values, space: gym.Space) -> bool:
    try:
        in_space(values, space, "")
    except UsageError:
        return False
    return True


def in_space(values: Values, space: gym.Space, label: str) -> Values:
    """`values` as an env with `space` gives or takes them."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        own: dict[Any, gym.Space] = dict(
            space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        )
        if isinstance(values, dict) and values.keys() == set(map(str, own)):
            parts = {key: in_space(values[str(key)], part, label) for key, part in own.items()}
            return parts if isinstance(space, spaces.Dict) else tuple(parts.values())
    elif isinstance(values, np.ndarray) and space.shape is not None:
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            if (indices := _indices(values, space, label)) is not None:
                return (indices + space.start).astype(space.dtype)
        elif values.shape[1:] in (space.shape, space.shape or (1,)):
            return _cast(values, space, label).reshape(len(values), *space.shape)
    raise UsageError(f"the {label} are like {widest_space(values)}, which does not fit {space}")


def _indices(
    values: np.ndarray, space: spaces.Discrete | spaces.MultiDiscrete, label: str
) -> np.ndarray | None:
    """Choices, counted from 0, from indices or from one-hot vectors. None if they are neither."""
    counts = np.asarray(space.n if isinstance(space, spaces.Discrete) else space.nvec, np.int64)
    is_index = values.shape[1:] in (counts.shape, counts.shape or (1,))
    # With one option for each choice the two have one shape, but an index is 0.
    if values.shape[1:] == (counts.sum(),) and (not is_index or values.any()):
        parts = np.split(values, counts.cumsum()[:-1], -1)
        if not np.isin(values, (0, 1)).all() or any((part.sum(-1) != 1).any() for part in parts):
            raise UsageError(f"the {label} have the shape of one-hot vectors, but are none")
        values = np.stack([part.argmax(-1) for part in parts], -1)
    elif not is_index:
        return None
    values = values.reshape(len(values), *counts.shape)
    if (odd := (values < 0) | (values >= counts) | (values != values.round())).any():
        raise UsageError(
            f"the {label} include {values[odd][0]}, which is no choice of {space}: "
            "count choices from 0, as canter's envs do, whatever the space's start"
        )
    return values.astype(np.int64)


def _cast(values: np.ndarray, space: gym.Space, label: str) -> np.ndarray:
    """An env gets actions in its space's dtype. Observations are never rounded."""
    with np.errstate(invalid="ignore"):
        cast = values.astype(space.dtype)
    if np.array_equal(cast, values, equal_nan=True):
        return cast
    if cast.dtype.kind != "f":
        raise UsageError(f"the {label} have values that {space} cannot hold")
    return cast if label == "actions" else values
