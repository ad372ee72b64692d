"""The normalisers in the user's env, taken out of it and into the policy.

The policy then takes what the env gives without them. Wrappers further out may have stacked or
moved the normalised numbers, so the way of each is found by sending marked values along it. A
function of each number, such as a clip, must come after the normaliser, and so moves with it.
"""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces, wrappers
from gymnasium.vector import VectorObservationWrapper
from tensordict import TensorDictBase
from torch import Tensor, nn

from canter._devices import moved
from canter._errors import UsageError
from canter._keys import Leaves, Path, align, leaves
from canter._sources.normalizers import Normalizer, Statistics, normalizers_in
from canter._sources.preprocessed import beneath
from canter._sources.views import chain_of, parts_of
from canter._storage.generators import forked
from canter.data._moments import RunningMoments
from canter.envs import (
    ClipTransform,
    EnvBase,
    GymWrapper,
    ObservationNorm,
    ParallelEnv,
    RewardScaling,
    SignTransform,
    TransformedEnv,
    VecNorm,
)
from canter.envs.libs._gym_layers import OBSERVATION_NORMALIZERS, layers_of, members_of
from canter.envs.transforms._rewrite import Rewrite

Function = Callable[[Any], Any]

_BY_ELEMENT = (ClipTransform, ObservationNorm, RewardScaling, SignTransform)
_STEPS = 12
_MARK = 2**16  # the first; marks are whole numbers that float32 holds, and no wrapper adds


class Stage(nn.Module):
    """Applies a function of each number to the entries that those numbers ended up in.

    Its constants have the shape that the observation had where the function stood.
    """

    def __init__(self, origins: Leaves) -> None:
        """`origins` has the flat index of each number in that observation, or -1 for another."""
        super().__init__()
        self.paths = list(origins)
        self.sources = dict(zip(origins, origins, strict=True))
        for index, origin in enumerate(origins.values()):
            self.register_buffer(f"origin_{index}", origin, persistent=False)

    def function(self, x: Tensor, pick: Function) -> Tensor:
        raise NotImplementedError

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        for index, path in enumerate(self.paths):
            origin, x = getattr(self, f"origin_{index}"), data.get(self.sources[path])
            y = self.function(x, partial(_picked, origin.clamp(min=0)))
            data.set(path, y.where(origin >= 0, x.to(y.dtype)))
        return data


def _picked(origin: Tensor, constant: Tensor) -> Tensor:
    return constant.flatten()[origin]


class _Standardize(Stage):
    def __init__(self, origins: Leaves, like: Normalizer) -> None:
        super().__init__(origins)
        statistics = {name.rpartition(".")[2]: x for name, x in like.get().items()}
        self.moments = RunningMoments(statistics["mean"].shape)
        self.moments.load_state_dict(statistics)
        is_gyms = like.moments is None
        self.added: float = like.owner.epsilon if is_gyms else 0
        self.least: float = 0 if is_gyms else like.owner.eps

    def function(self, x: Tensor, pick: Function) -> Tensor:
        mean, var = (pick(moved(own, x.device)) for own in (self.moments.mean, self.moments.var))
        return (x.to(var.dtype) - mean) / (var + self.added).clamp(min=self.least).sqrt()


class _Line(Stage):
    """clip(slope x + offset, low, high)"""

    constants: Tensor

    def __init__(self, origins: Leaves, constants: np.ndarray) -> None:
        super().__init__(origins)
        self.register_buffer("constants", torch.from_numpy(constants), persistent=False)

    def function(self, x: Tensor, pick: Function) -> Tensor:
        slope, offset, low, high = (pick(self.constants[i]) for i in range(4))
        return (slope * x + offset).maximum(low).minimum(high)


class _Call(Stage):
    """Any other function, which only Python can run, on an entry that is as the function had it."""

    def __init__(self, origins: Leaves, site: "_Site") -> None:
        super().__init__(origins)
        self.call, self.shape, self.name = site.call, site.shape, site.name

    def function(self, x: Tensor, pick: Function) -> Tensor:
        if torch.compiler.is_exporting():
            raise UsageError(
                f"{self.name} changes normalised observations in a way that only Python can run: "
                "use load_policy, or clip and scale them alone"
            )
        rows = x.numpy(force=True).astype(np.float32).reshape(-1, *self.shape)
        return torch.from_numpy(np.stack([*map(self.call, rows)])).to(x).reshape(x.shape)


@dataclasses.dataclass
class _Site:
    """A place in the env at which an observation is normalised, or then changed by element."""

    name: str
    shape: tuple[int, ...]
    put: Callable[[Function], None]  # has the place apply that function in place of its own
    normalizer: Normalizer | None = None
    call: Any = None  # the function, on one observation as an array
    keys: tuple[Path, Path] | None = None  # what a transform reads and writes


class Normalization(nn.Module):
    """What has been taken out of an env, which from then on gives what the policy takes."""

    def __init__(self, env: EnvBase, statistics: Statistics) -> None:
        super().__init__()
        self.statistics = statistics
        env = beneath(env)
        *_, last = parts = list(parts_of(env))
        if isinstance(last, ParallelEnv):
            raise UsageError(
                "a normaliser cannot be taken out of a ParallelEnv: pass env= a function that "
                "makes one of its envs"
            )
        sites = [site for part in reversed(parts) for site in _sites(part, parts)]
        for site in sites:
            site.put(_unchanged)
        self.stages: list[Stage] = []
        self.normalizers, self.functions = nn.ModuleList(), nn.ModuleList()
        self.included = [site.name for site in sites]
        self.precise: set[Path] = set()  # entries that are float64 before they are normalised
        self.added: dict[Path, Path] = {}  # entries that the env no longer has, and their sources
        for site in sites:
            if origins := _origins(env, site):
                stage = _stage(site, origins)
            elif site.normalizer is not None:  # nothing reads it, but its statistics are saved
                stage = _Standardize({}, site.normalizer)
            else:
                continue
            if site.keys is not None and site.keys[0] != site.keys[1] and site.keys[1] in origins:
                stage.sources[site.keys[1]] = self.added[site.keys[1]] = site.keys[0]
            if site.normalizer is not None and site.normalizer.moments is None:
                inner = site.normalizer.owner.env
                space = getattr(inner, "single_observation_space", inner.observation_space)
                self.precise |= set(origins) if space.dtype == np.float64 else set()
            (self.functions if site.normalizer is None else self.normalizers).append(stage)
            self.stages.append(stage)
        observed = env._step_layout.observations
        self.dtypes = {path: observed[path].dtype for stage in self.stages for path in stage.paths}

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        data = data.copy()
        for stage in self.stages:
            data = stage(data)
        for path, dtype in self.dtypes.items():
            data.set(path, data.get(path).to(dtype))
        return data


def _unchanged(value: object) -> object:
    return value


def _sites(env: EnvBase, parts: list[EnvBase]) -> Iterator[_Site]:
    """From the inside out."""
    if isinstance(env, GymWrapper):
        yield from _gym_sites(env)
    elif isinstance(env, TransformedEnv):
        found = normalizers_in(env)
        inside = [part for part in parts[parts.index(env) + 1 :] if normalizers_in(part)]
        is_after = bool(inside)
        for transform in chain_of(env):
            own = {id(x.moments): x for x in found if x.owner is transform}
            is_after = is_after or bool(own)
            if own or (is_after and type(transform) in _BY_ELEMENT):
                yield from _transform_sites(transform, own)


def _transform_sites(transform: Any, own: dict[int, Normalizer]) -> Iterator[_Site]:
    layout, outputs = transform.parent._step_layout, transform._outputs
    functions: dict[Path, Function] = {}

    def replaced(entries: Leaves, rows: Tensor | None, reset: bool) -> Leaves:
        return outputs(entries, rows, reset) | {
            target: functions[target](entries[source].to(torch.result_type(entries[source], 1.0)))
            for source, target in transform._pairs
            if target in functions
        }

    vars(transform)["_outputs"] = replaced
    for index, (source, target) in enumerate(transform._pairs):
        if (spec := layout.observations.get(source)) is not None:
            shape = tuple(spec.shape[len(layout.batch_size) :])
            put = partial(functions.__setitem__, target)
            site = _Site(type(transform).__name__, shape, put, keys=(source, target))
            if isinstance(transform, VecNorm):
                site.normalizer = own[id(transform.moments[index])]
            else:
                site.call = partial(_on_array, transform.clone().cpu())
            yield site


def _on_array(transform: Rewrite, array: np.ndarray) -> np.ndarray:
    return transform._apply_transform(torch.as_tensor(array)).numpy()


def _gym_sites(env: GymWrapper) -> Iterator[_Site]:
    found = {id(own.owner): own for own in normalizers_in(env)}
    members = [layers_of(member)[::-1] for member in members_of(env._env)]
    places = [*zip(*members, strict=False), *((layer,) for layer in layers_of(env._env)[::-1])]
    is_after = False
    for twins in places:
        layer = twins[0]
        is_vector = isinstance(layer, VectorObservationWrapper)
        if not is_vector and not isinstance(layer, gymnasium.ObservationWrapper):
            continue
        method = "observations" if is_vector else "observation"
        inner, outer = (
            getattr(x, "single_observation_space" if is_vector else "observation_space")
            for x in (layer.env, layer)
        )
        site = _Site(type(layer).__name__, outer.shape, partial(_put, twins, method))
        if isinstance(layer, OBSERVATION_NORMALIZERS):
            if not getattr(type(layer), method).__module__.startswith("gymnasium."):
                raise _inseparable(f"{site.name} has an {method}() of its own")
            site.normalizer, is_after = found[id(layer)], True
            yield site
        elif is_after and isinstance(inner, spaces.Box) and inner.shape == outer.shape:
            site.call = getattr(layer, method)
            if is_vector:
                site.call = partial(_on_one, site.call, layer.num_envs)
            if not isinstance(layer, wrappers.DelayObservation) and not _only_moves(site):
                yield site


def _put(layers: tuple[object, ...], method: str, function: Function) -> None:
    for layer in layers:
        vars(layer)[method] = partial(_as_floats, function)


def _as_floats(function: Function, value: object) -> object:
    return function(np.array(value, np.float32))


def _on_one(call: Function, count: int, array: np.ndarray) -> np.ndarray:
    return call(np.stack([array] * count))[0]


def _marks(shape: tuple[int, ...], sign: int) -> np.ndarray:
    return (sign * (_MARK + np.arange(int(np.prod(shape))))).reshape(shape).astype(np.float32)


def _only_moves(site: _Site) -> bool:
    return all(
        np.isin(site.call(marks.copy()), marks).all()
        for marks in (_marks(site.shape, sign) for sign in (1, -1))
    )


def _origins(env: EnvBase, site: _Site) -> Leaves:
    """For each entry that the site's numbers reach, where each of its numbers comes from."""
    runs = []
    for sign in (1, -1):
        site.put(partial(_marked, _marks(site.shape, sign)))
        with forked(0):
            env.set_seed(0)
            data = leaves(env.rollout(_STEPS, break_when_any_done=False).cpu().reshape(-1))
        runs.append(data)
    site.put(_unchanged)
    found, size = {}, int(np.prod(site.shape))
    for path, spec in env._step_layout.observations.items():
        if spec.dtype is None or not spec.dtype.is_floating_point:
            continue
        up, down = (torch.cat([run[path], run["next", *path]])[: 2 * _STEPS] for run in runs)
        origin = up[0].double() - _MARK
        is_mark = (origin >= 0) & (origin < size) & (origin == origin.round())
        is_mark &= ((up == up[0]) & (down == -up)).all(0)
        # Any other number must not depend on the marks, whose change of sign it would show.
        is_other = ((up == down) | ((up - down).abs() < 1e-3) | _varies(up, down)).all(0)
        if not (is_mark | is_other).all():
            raise _inseparable(f"something after {site.name} mixes, pads or changes its numbers")
        if is_mark.any():
            found[path] = origin.long().where(is_mark, -1)
    return found


def _varies(up: Tensor, down: Tensor) -> Tensor:
    """Small numbers that are never twice the same, as from an env that ignores its seed."""
    is_small = (up.abs() < _MARK / 64).all(0) & (down.abs() < _MARK / 64).all(0)
    return is_small & (up[1:] != up[:-1]).all(0)


def _marked(marks: np.ndarray, value: Any) -> object:
    if isinstance(value, Tensor):
        return torch.from_numpy(marks).to(value).expand_as(value).clone()
    return np.broadcast_to(marks, np.shape(value)).copy()


def _stage(site: _Site, origins: Leaves) -> Stage:
    if site.normalizer is not None:
        return _Standardize(origins, site.normalizer)
    if (constants := _line_of(site)) is not None:
        return _Line(origins, constants)
    size = int(np.prod(site.shape))
    if not all(
        x.numel() % size == 0 and (x.reshape(-1, size) == torch.arange(size)).all()
        for x in origins.values()
    ):
        raise _inseparable(f"{site.name} neither clips nor scales, and its result is rearranged")
    return _Call(origins, site)


def _line_of(site: _Site) -> np.ndarray | None:
    """The slope, offset, low and high of each number, if the function is a clipped line."""

    def at(x: Any) -> np.ndarray:
        given = np.broadcast_to(x, site.shape).astype(np.float32)
        return np.array(site.call(given), np.float64).reshape(site.shape)

    with np.errstate(all="ignore"):
        offset, ends = at(0), np.stack([at(-1e30), at(1e30)])
        ends = np.where(np.abs(ends) > 1e20, np.copysign(np.inf, ends), ends)
        low, high = ends.min(0), ends.max(0)
        slope = np.zeros(site.shape)
        for x in (2.0**-10, -(2.0**-10), 0.125, -0.125, 1, -1, 64, -64):  # the widest is best
            y = at(x)
            slope = np.where((low < y) & (y < high), (y - offset) / x, slope)
        draws = np.random.default_rng(0).normal(size=(64, *site.shape))
        for x in draws * align(torch.logspace(-2, 3, 64), torch.from_numpy(draws)).numpy():
            if not np.allclose(np.clip(slope * x + offset, low, high), at(x), 1e-5, 1e-5):
                return None
    return np.stack([slope, offset, low, high])


def _inseparable(reason: str) -> UsageError:
    return UsageError(
        f"the env's normaliser cannot be taken into the policy, because {reason}. `canter eval` "
        "still works; to deploy, let the normaliser be the last to change the observation"
    )
