"""Gymnasium spaces as specs, and their values as arrays."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces

from canter._errors import SpecError, UsageError
from canter._keys import Path, show
from canter.data import Binary, Bounded, Categorical, Composite, MultiCategorical, OneHot, Unbounded
from canter.data.specs import TensorSpec
from canter.data.specs.discrete import MultiOneHot
from canter.envs._frame import Arrays, writer
from canter.envs.base import EnvBase
from canter.envs.libs._adapter import RESERVED

_MAX_SCALARS = 256  # of a Discrete space's values, how many are kept for reuse


def root_path(space: Space, name: str) -> Path:
    """Where a space's values go: a Dict's entries lie at the root, and an image is "pixels"."""
    if isinstance(space, spaces.Dict):
        return ()
    image = isinstance(space, spaces.Box) and space.dtype == np.uint8 and len(space.shape) == 3
    return ("pixels",) if name == "observation" and image and space.shape[-1] == 3 else (name,)  # type: ignore[index]


def _children(space: Space) -> Iterator[tuple[object, Space]] | None:
    if isinstance(space, spaces.Dict):
        return iter(space.spaces.items())
    return enumerate(space.spaces) if isinstance(space, spaces.Tuple) else None


def to_specs(space: Space, path: Path, categorical: bool) -> dict[Path, TensorSpec]:
    """A spec for each leaf of `space`. A Tuple's entries are named "0", "1" and so on."""
    if (children := _children(space)) is not None:
        return {
            key: spec
            for name, child in children
            for key, spec in to_specs(child, (*path, str(name)), categorical).items()
        }
    return {path: _leaf_spec(space, path, categorical)}


def _leaf_spec(space: Space, path: Path, categorical: bool) -> TensorSpec:
    if isinstance(space, spaces.Discrete):
        return (Categorical if categorical else OneHot)(int(space.n), dtype=torch.int64)
    if isinstance(space, spaces.MultiDiscrete):
        if categorical:
            return MultiCategorical(space.nvec.astype(np.int64))
        return MultiOneHot(space.nvec.ravel().tolist(), dtype=torch.int64)
    if isinstance(space, spaces.MultiBinary):
        return Binary(shape=space.shape)
    if isinstance(space, spaces.Box):
        shape = space.shape or (1,)
        if space.dtype == np.bool_:
            return Binary(shape=shape, dtype=torch.bool)
        # Torch has almost no operations for the wider unsigned types.
        low, high = space.low.copy(), space.high.copy()
        if space.dtype in (np.uint16, np.uint32, np.uint64):
            most = np.uint64(np.iinfo(np.int64).max)  # a value above it is refused when it comes
            if (low > most).any():
                raise UsageError(f"{show(path)} has values that int64 cannot hold: shift its Box")
            low, high = low.astype(np.int64), np.minimum(high, most).astype(np.int64)
        dtype = torch.from_numpy(low).dtype
        if np.isinf(low).all() and np.isinf(high).all():
            return Unbounded(shape, dtype=dtype)
        return Bounded(low, high, shape, dtype=dtype)
    raise UsageError(
        f"{show(path)} is a {type(space).__name__} space, which canter cannot hold; the supported "
        "spaces are Box, Discrete, MultiDiscrete, MultiBinary, Dict and Tuple"
    )


def observation_writer(
    space: Space, arrays: Arrays, path: Path, categorical: bool, batch: tuple[int, ...] = ()
) -> Callable[[Any], None]:
    """A function that copies one value of `space`, or a `batch` of them, into its arrays."""
    if (children := _children(space)) is not None:
        parts = [
            (name, observation_writer(child, arrays, (*path, str(name)), categorical, batch))
            for name, child in children
        ]

        def write_parts(value: Any) -> None:
            for name, write_part in parts:
                try:
                    part = value[name]
                except (LookupError, TypeError):
                    key = show((*path, str(name)))
                    raise SpecError(f"the env returned no {key}, which its space lists") from None
                write_part(part)

        return write_parts
    array = arrays[path]
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return writer(array[..., 0] if batch and not space.shape else array, path)
    counts, offsets = _choices(space)
    index = np.zeros(batch + counts.shape, np.int64)
    write_index, start = writer(index, path), np.asarray(space.start, np.int64)

    def write_choice(value: object) -> None:
        write_index(value)
        chosen = index - start
        if ((chosen < 0) | (chosen >= counts)).any():
            raise SpecError(f"the env returned {value} in {show(path)}, which is not in {space}")
        if categorical:
            array[...] = chosen
        else:
            array[...] = 0
            np.put_along_axis(array, offsets + chosen.reshape(*batch, -1), 1, -1)

    if batch or not categorical or counts.ndim:
        return write_choice
    first, n = int(start), int(counts)

    def write_one(value: object) -> None:
        if isinstance(value, int | np.integer) and 0 <= (chosen := int(value) - first) < n:
            array[()] = chosen
        else:
            write_choice(value)

    return write_one


def action_reader(
    space: Space, arrays: Arrays, path: Path, categorical: bool, batch: tuple[int, ...] = ()
) -> Callable[[], object]:
    """A function that makes a fresh value of `space`, or a `batch` of them, from its arrays."""
    if (children := _children(space)) is not None:
        parts = {
            name: action_reader(child, arrays, (*path, str(name)), categorical, batch)
            for name, child in children
        }
        if isinstance(space, spaces.Dict):
            return lambda: {name: read() for name, read in parts.items()}
        return lambda: tuple(read() for read in parts.values())
    array, shape = arrays[path], batch + (space.shape or ())
    if isinstance(space, spaces.Discrete) and not batch:
        return _index_reader(space, array, path, categorical)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        counts, offsets = _choices(space)
        limits = counts.astype(np.uint64)

        def read_indices() -> np.ndarray:
            chosen = array
            if not categorical:
                hot = array == 1
                if (array != hot).any() or (np.add.reduceat(array, offsets, -1) != 1).any():
                    raise SpecError(f"{show(path)} must be one-hot, but is {array.tolist()}")
                chosen = (hot.nonzero()[-1].reshape(*batch, -1) - offsets).reshape(shape)
            elif (chosen.view(np.uint64) >= limits).any():  # a negative one is huge here
                raise SpecError(f"{show(path)} is {chosen}, but must be from 0 to {counts - 1}")
            return (chosen + space.start).astype(space.dtype)

        return read_indices
    if array.shape == shape and array.dtype == space.dtype:
        return array.copy
    return lambda: array.reshape(shape).astype(space.dtype)


def _index_reader(
    space: spaces.Discrete, array: np.ndarray, path: Path, categorical: bool
) -> Callable[[], object]:
    """One choice, in plain Python: numpy's calls would cost as much as a simple env's step."""
    start, n = int(space.start), int(space.n)
    scalar = np.dtype(space.dtype).type  # as `sample` gives it; `contains` is slower on an int
    item = array.item
    made: dict[int, object] = {}

    def read_index() -> object:
        try:
            return made[item()]  # making a scalar takes ten times as long
        except KeyError:
            pass
        if not 0 <= (index := item()) < n:
            raise SpecError(f"{show(path)} is {index}, but must be from 0 to {n - 1}")
        value = scalar(index + start)
        if len(made) < _MAX_SCALARS:
            made[index] = value
        return value

    def read_one_hot() -> object:
        values = array.tolist()
        if values.count(0) != n - 1 or 1 not in values:
            raise SpecError(f"{show(path)} must be one-hot, but is {values}")
        return scalar(values.index(1) + start)

    return read_index if categorical else read_one_hot


def _choices(space: spaces.Discrete | spaces.MultiDiscrete) -> tuple[np.ndarray, np.ndarray]:
    """How many options each choice has, and where its part of a one-hot vector begins."""
    counts = np.asarray(space.n if isinstance(space, spaces.Discrete) else space.nvec, np.int64)
    return counts, counts.cumsum() - counts.ravel()


class Spaces:
    """An env's two spaces, with the keys and the encoding that their values get."""

    def __init__(self, observation: Space, action: Space, categorical: bool) -> None:
        self.observation, self.action, self.categorical = observation, action, categorical
        self._observed_at = root_path(observation, "observation")
        self._acts_at = root_path(action, "action")
        self.observations = to_specs(observation, self._observed_at, categorical)
        self.actions = to_specs(action, self._acts_at, categorical)
        for path in (*self.observations, *self.actions):
            if path[0] in RESERVED or (path in self.observations and path in self.actions):
                raise SpecError(f"{show(path)} already has a meaning: rename it in the env's space")

    def describe(self, env: EnvBase) -> None:
        """Give `env` the specs of these spaces."""
        env.observation_spec_unbatched = Composite(self.observations)
        env.action_spec_unbatched = Composite(self.actions)

    def writer(self, arrays: Arrays, *batch: int) -> Callable[[Any], None]:
        at = self._observed_at
        return observation_writer(self.observation, arrays, at, self.categorical, batch)

    def vector_view(self, arrays: Arrays) -> Any:
        """The memory of an observation that is one vector of floats. None for any other."""
        space = self.observation
        is_vector = isinstance(space, spaces.Box) and len(space.shape) == 1
        if is_vector and space.dtype in (np.float32, np.float64):
            return arrays[self._observed_at].data
        return None

    def reader(self, arrays: Arrays, *batch: int) -> Callable[[], Any]:
        return action_reader(self.action, arrays, self._acts_at, self.categorical, batch)
