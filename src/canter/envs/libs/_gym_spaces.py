"""Gymnasium spaces as specs, and their values as arrays."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces

from canter._errors import SpecError, UsageError
from canter._keys import Path, show
from canter.data import Binary, Bounded, Categorical, MultiCategorical, OneHot, Unbounded
from canter.data.specs import TensorSpec
from canter.data.specs.discrete import MultiOneHot
from canter.envs._frame import Arrays, writer


def root_path(space: Space, name: str) -> Path:
    """Where a space's values go: a Dict's entries lie at the root, and an image is "pixels"."""
    if isinstance(space, spaces.Dict):
        return ()
    image = isinstance(space, spaces.Box) and space.dtype == np.uint8 and len(space.shape) == 3
    return ("pixels",) if name == "observation" and image and space.shape[-1] == 3 else (name,)  # type: ignore[index]


def _children(space: Space) -> Iterator[tuple[Any, Space]] | None:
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
        wide = space.dtype in (np.uint16, np.uint32, np.uint64)
        low, high = (x.astype(np.int64 if wide else x.dtype) for x in (space.low, space.high))
        dtype = torch.from_numpy(low).dtype
        if np.isinf(low).all() and np.isinf(high).all():
            return Unbounded(shape, dtype=dtype)
        return Bounded(low, high, shape, dtype=dtype)
    raise UsageError(
        f"{show(path)} is a {type(space).__name__} space, which canter cannot hold; the supported "
        "spaces are Box, Discrete, MultiDiscrete, MultiBinary, Dict and Tuple"
    )


def observation_writer(
    space: Space, arrays: Arrays, path: Path, categorical: bool
) -> Callable[[Any], None]:
    """A function that copies one value of `space` into its arrays."""
    if (children := _children(space)) is not None:
        parts = [
            (name, observation_writer(child, arrays, (*path, str(name)), categorical))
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
        return writer(array, path)
    counts = np.asarray(space.n if isinstance(space, spaces.Discrete) else space.nvec, np.int64)
    offsets = counts.cumsum() - counts.ravel()
    index = np.zeros(counts.shape, np.int64)
    write_index = writer(index, path)

    def write_choice(value: Any) -> None:
        write_index(value)
        chosen = index - space.start
        if ((chosen < 0) | (chosen >= counts)).any():
            raise SpecError(f"the env returned {value} in {show(path)}, which is not in {space}")
        if categorical:
            array[...] = chosen
        else:
            array[...] = 0
            array[offsets + chosen.ravel()] = 1

    return write_choice


def action_reader(
    space: Space, arrays: Mapping[Path, np.ndarray], path: Path, categorical: bool
) -> Callable[[], Any]:
    """A function that makes a fresh value of `space` from its arrays."""
    if (children := _children(space)) is not None:
        parts = {
            name: action_reader(child, arrays, (*path, str(name)), categorical)
            for name, child in children
        }
        if isinstance(space, spaces.Dict):
            return lambda: {name: read() for name, read in parts.items()}
        return lambda: tuple(read() for read in parts.values())
    array = arrays[path]
    if isinstance(space, spaces.Discrete):
        start, n = int(space.start), int(space.n)

        def read_index() -> int:
            if not 0 <= (index := array.item()) < n:
                raise SpecError(f"{show(path)} is {index}, but must be from 0 to {n - 1}")
            return index + start

        def read_one_hot() -> int:
            values = array.tolist()
            if values.count(0) != n - 1 or 1 not in values:
                raise SpecError(f"{show(path)} must be one-hot, but is {values}")
            return values.index(1) + start

        return read_index if categorical else read_one_hot
    if isinstance(space, spaces.MultiDiscrete):
        cuts = space.nvec.cumsum()[:-1]

        def read_indices() -> np.ndarray:
            chosen = array if categorical else np.array([p.argmax() for p in np.split(array, cuts)])
            chosen = chosen.reshape(space.shape)
            if ((chosen < 0) | (chosen >= space.nvec)).any():
                raise SpecError(f"{show(path)} is {chosen}, but must lie below {space.nvec}")
            return (chosen + space.start).astype(space.dtype)

        return read_indices
    if array.shape == space.shape and array.dtype == space.dtype:
        return array.copy
    return lambda: array.reshape(space.shape or ()).astype(space.dtype)
