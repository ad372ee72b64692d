"""A user's env and canter's view of it: names, dtypes and starts."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from canter._devices import held_as
from canter._errors import NonFiniteError, SpecError
from canter._keys import Path
from canter._sources.preprocessed import beneath, innermost
from canter.data.specs import TensorSpec
from canter.envs import EnvBase
from canter.envs._masks import mask_paths
from canter.envs.libs._gym_info import entry

Route = tuple[Any, ...]  # the keys and indices that lead to a leaf of a Dict or Tuple


@dataclasses.dataclass(frozen=True)
class Port:
    """One array that the env gives or takes, which canter keeps at `path` as `spec` says."""

    name: str
    route: Route
    shape: tuple[int, ...]
    dtype: np.dtype
    path: Path
    spec: TensorSpec  # without batch dimensions
    choices: spaces.Discrete | spaces.MultiDiscrete | None = None
    one_hot: bool = False
    in_info: bool = False

    def inward(self, x: Tensor) -> Tensor:
        """A batch of the env's values, as canter has them."""
        if self.choices is not None:
            x = x.long() - torch.tensor(self.choices.start, device=x.device)
            if self.one_hot:
                columns = zip(
                    x.reshape(-1, len(self._counts)).split(1, 1), self._counts, strict=True
                )
                x = torch.cat(
                    [(i == torch.arange(n, device=x.device)).long() for i, n in columns], 1
                )
        return x.to(held_as(self.spec.dtype, x.device)).reshape(-1, *self.spec.shape)

    def outward(self, x: Tensor) -> Tensor:
        if self.one_hot:
            x = torch.stack([part.float().argmax(1) for part in x.split(self._counts, 1)], 1)
        x = x.reshape(-1, *self.shape)
        if self.choices is not None:
            x = x + torch.tensor(self.choices.start, device=x.device)
        return x.to(held_as(getattr(torch, self.dtype.name), x.device))

    @property
    def _counts(self) -> list[int]:
        return np.ravel(getattr(self.choices, "nvec", getattr(self.choices, "n", 0))).tolist()

    def read(self, observation: Any, info: Any) -> np.ndarray:
        """A checked copy of this port's part of one observation, or of a batch of them."""
        value, where = (info, "info") if self.in_info else (observation, "the observation")
        try:
            if self.in_info and (value := entry(value, self.route)) is None:
                raise KeyError
            for key in () if self.in_info else self.route:
                value = value[key]
        except (LookupError, TypeError):
            hint = ": call act(observation, info)" if self.in_info else ""
            raise SpecError(f'{where} has no "{self.name}"{hint}') from None
        try:
            given = value.numpy(force=True) if isinstance(value, Tensor) else np.asarray(value)
        except ValueError:  # as for the pair that reset returns
            given = np.array(None)
        if given.dtype.kind not in "biuf":
            raise SpecError(f'"{self.name}" must be an array of numbers, not {value!r:.60}')
        if self.shape not in (given.shape, given.shape[1:]):
            raise SpecError(
                f'"{self.name}" has shape {list(given.shape)}, but must have {list(self.shape)}, '
                "perhaps after a batch dimension"
            )
        with np.errstate(all="ignore"):
            array = given.astype(self.dtype, order="C")
        if self.dtype.kind == "f" and not np.isfinite(array).all():
            raise NonFiniteError(f'"{self.name}" holds NaN or infinity')
        if self.dtype.kind != "f" and given.dtype != self.dtype and (array != given).any():
            raise SpecError(f'"{self.name}" has values that {self.dtype} cannot hold')
        if self.choices is not None:
            index = (array - self.choices.start).reshape(-1, len(self._counts))
            if ((index < 0) | (index >= self._counts)).any():
                raise SpecError(f'"{self.name}" is {given.tolist()}, not in {self.choices}')
        return array


class Ports:
    """The ports of an env. One that is not Gymnasium's has them as its specs say."""

    def __init__(self, env: EnvBase) -> None:
        bare = beneath(env)
        layout, first = bare._step_layout, (0,) * len(bare.batch_size)
        observed, acts = (
            {path: spec[first].to("cpu") for path, spec in specs.items() if spec.dtype is not None}
            for specs in (layout.observations, layout.actions)
        )
        self.groups = layout.groups
        driver: Any = getattr(innermost(env, past_transforms=False), "_driver", None)
        if (own := getattr(driver, "spaces", None)) is None:
            self.observations = _of_specs(observed, "observation")
            self.actions, self._action_space = _of_specs(acts, "action"), None
            return
        hot, self._action_space = not own.categorical, own.action
        self.observations = [
            *_of_space(own.observation, own._observed_at, "observation", observed, hot)
        ]
        self.actions = [*_of_space(own.action, own._acts_at, "action", acts, hot)]
        in_info = {
            path: observed[path] for path in getattr(driver, "info_paths", ()) if path in observed
        }
        for port in _of_specs(in_info, None):
            dtype = port.dtype
            if port.path in mask_paths(bare._action_masks):  # canter makes it boolean
                given = entry(driver.probe(step=False)[0], port.path)
                dtype = dtype if given is None else np.asarray(given).dtype
            self.observations.append(dataclasses.replace(port, dtype=dtype, in_info=True))

    def action_of(self, arrays: Mapping[Path, np.ndarray]) -> object:
        """What the env's `step` takes, from an array for each port."""
        tree: dict[object, Any] = {}
        for port in self.actions:
            array, (*groups, last), place = arrays[port.path], (None, *port.route), tree
            for key in groups:
                place = place.setdefault(key, {})
            place[last] = array.item() if not array.ndim and array.dtype.kind in "iu" else array
        return _with_tuples(tree[None], self._action_space)


def _of_specs(specs: Mapping[Path, TensorSpec], lone: str | None) -> list[Port]:
    """If there is just one entry, at the root, it is passed as a plain array."""
    plain = lone is not None and [len(path) for path in specs] == [1]
    return [
        Port(
            ".".join(path),
            () if plain else path,
            tuple(spec.shape),
            torch.zeros((), dtype=spec.dtype).numpy().dtype,
            path,
            spec,
        )
        for path, spec in specs.items()
    ]


def _of_space(
    space: Any, at: Path, root: str, specs: Mapping[Path, TensorSpec], hot: bool, route: Route = ()
) -> Iterator[Port]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _of_space(part, at, root, specs, hot, (*route, key))
        return
    path = (*at, *map(str, route))
    name = ".".join([root, *path[1:]] if at else path)
    choices = space if isinstance(space, spaces.Discrete | spaces.MultiDiscrete) else None
    one_hot = hot and choices is not None
    yield Port(name, route, space.shape, space.dtype, path, specs[path], choices, one_hot)


def _with_tuples(tree: Any, space: Space | None) -> object:
    if isinstance(space, spaces.Tuple):
        return tuple(_with_tuples(tree[index], part) for index, part in enumerate(space))
    if isinstance(space, spaces.Dict):
        return {key: _with_tuples(tree[key], part) for key, part in space.items()}
    return tree
