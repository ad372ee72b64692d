"""Where a run's envs come from: a name, a file of the user's, or a function."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, cast

import gymnasium
import torch
from torch import Tensor

from canter import _ranks
from canter._config.transforms import make_transform
from canter._config.user_code import Reference, load, reference_of
from canter._errors import MissingExtraError, UsageError
from canter._keys import show
from canter._sources.normalizers import (
    Normalizing,
    Statistics,
    freeze,
    own_part,
    start_at,
    statistics_of,
)
from canter._sources.preprocessed import Preprocessed, statistics_in
from canter._sources.rewards import through, with_raw_reward
from canter._sources.views import View, is_own, parts_of, remembering
from canter._storage.generators import forked
from canter._trees import GivenOptions
from canter.collectors.base import BaseCollector
from canter.envs import DoubleToFloat, EnvBase, GymWrapper, SerialEnv
from canter.envs._spread.env import SpreadEnv
from canter.envs._spread.transfer import ByReplay, ByValue, Transfer
from canter.envs.libs import registry
from canter.envs.transforms import ObservationNorm
from canter.envs.transforms.keys import with_masks

# Nothing but a generator carries over from one of their episodes to the next.
_REPLAYED = (
    "ale_py.",
    "gymnasium.envs.box2d.lunar_lander",
    "gymnasium.envs.classic_control.",
    "gymnasium.envs.mujoco.",
)

Env: TypeAlias = str | Callable[..., object]  # a name, or what makes an env


class EnvSource:
    """Makes envs, with a config's transforms on top. It can be sent to a worker process."""

    def __init__(
        self,
        env: Env,
        arguments: GivenOptions,
        transforms: Sequence[Mapping[str, object]] = (),
    ) -> None:
        if isinstance(env, EnvBase | gymnasium.Env) or not (isinstance(env, str) or callable(env)):
            raise TypeError(
                "several envs are needed, so give a name, a class or a function that "
                f"makes one, not a {type(env).__name__}"
            )
        if isinstance(env, str) and env.endswith(".py"):
            raise UsageError(f"name the env's class too, as in {env}:MyEnv")
        self.env = Reference(env) if isinstance(env, str) and _is_code(env) else env
        self.arguments, self.transforms = dict(arguments), tuple(transforms)
        if self.simulator is not None and "device" in arguments:
            raise UsageError("env_kwargs takes no device: set the key device instead")
        self._statistics: Statistics | None = None if transforms else {}
        self.normalizes = False  # whether the env has normalisers of its own; `sample` finds out
        self.float32 = False  # whether float64 entries are rounded, for a device that lacks them

    @property
    def name(self) -> str | None:
        """How a run's folder refers to the env. None for a function that only Python can pass."""
        return reference_of(self.env)

    @property
    def simulator(self) -> str | None:
        """The env's name in the registry, or None if it is the user's own code."""
        return self.env if isinstance(self.env, str) and not _is_code(self.env) else None

    @property
    def statistics(self) -> dict[str, Tensor]:
        """What the transforms and the env's normalisers have learned. A policy is saved with it."""
        if self._statistics is None:
            with forked(), self._bare(1, "cpu", False, False) as bare:
                env = self._preprocessed(bare)
                env.calibrate()
                self._statistics = env.statistics()
        return self._statistics

    @statistics.setter
    def statistics(self, saved: Mapping[str, Tensor]) -> None:
        self._statistics = dict(saved)

    def follow(self, collector: BaseCollector) -> None:
        """Take over the statistics of the training envs."""
        if (self.statistics or self.normalizes) and not collector.closed:
            self.statistics = statistics_in(collector.state_dict()) or self.statistics

    def freeze(self, env: EnvBase) -> EnvBase:
        """Give one of its envs those statistics. The env's own normalisers then keep them."""
        for part in parts_of(env):
            if isinstance(part, Preprocessed):
                part.load_statistics(self.statistics)
        if own := own_part(self.statistics):
            freeze(env, own)
        return env

    def one(self) -> EnvBase:
        return self._transformed(self._one())

    def sample(self) -> EnvBase:
        """An env to read the specs from."""
        bare = self._bare(1, "cpu", exactly=False, metered=False)
        self.normalizes = bool(statistics_of(bare))
        return self._rounded(self._transformed(bare))

    def batch(
        self,
        count: int,
        device: str = "cpu",
        *,
        exactly: bool = True,
        cores: int = 0,
        frames: int = 0,
    ) -> EnvBase:
        """`count` envs as one, which also report their own rewards.

        Unless `exactly`, an env that batches itself keeps its own count. The envs may use up to
        `cores` cores, for a run of `frames` frames.
        """
        env = self._bare(count, device, exactly, True, cores, frames)
        if self.normalizes and (own := own_part(self.statistics)):
            start_at(env, own)
        env = self._transformed(Normalizing(env) if self.normalizes else env)
        return self._rounded(through(env, env.base_env) if isinstance(env, Preprocessed) else env)

    def _rounded(self, env: EnvBase) -> EnvBase:
        layout = env._step_layout
        specs = (layout.observations | layout.actions | layout.rewards).values()
        is_needed = self.float32 and any(spec.dtype is torch.float64 for spec in specs)
        return View(env, DoubleToFloat()) if is_needed else env

    def _transformed(self, env: EnvBase) -> EnvBase:
        if not self.transforms:
            return env
        try:
            out = self._preprocessed(env)
            out.load_statistics(self.statistics)
        except BaseException:
            env.close()
            raise
        return out

    def _preprocessed(self, env: EnvBase) -> Preprocessed:
        chain = [*map(make_transform, self.transforms)]
        try:
            out = Preprocessed(env, chain)
            for norm in chain:  # a loc of another shape would show only at the first reset
                if isinstance(norm, ObservationNorm) and norm.initialized:
                    for key in norm.in_keys:
                        if key in norm.parent.observation_spec:
                            norm._apply_transform(norm.parent.observation_spec[key].zero().cpu())
            return out
        except (RuntimeError, ValueError, IndexError) as error:
            if isinstance(error, UsageError) or not all(map(is_own, chain)):
                raise
            names = ", ".join(type(transform).__name__ for transform in chain)
            specs = env.observation_spec_unbatched.leaves().items()
            shapes = ", ".join(f"{show(path)} {list(spec.shape)}" for path, spec in specs)
            raise UsageError(
                f"the transforms ({names}) do not fit an env that observes {shapes}: {error}"
            ) from error

    @contextlib.contextmanager
    def _blaming_arguments(self) -> Iterator[None]:
        """An error inside the user's own env keeps its traceback."""
        try:
            yield
        except (UsageError, MissingExtraError, OSError, MemoryError):
            raise
        except Exception as error:
            is_unknown = isinstance(error, TypeError) and "keyword argument" in str(error)
            is_installed = self.simulator is not None and ":" not in self.simulator
            if not self.arguments or not (is_unknown or is_installed):
                raise
            cause = error if is_unknown else f"{type(error).__name__}: {error}"
            raise UsageError(f"env_kwargs does not fit the env: {cause}") from error

    def _bare(
        self, count: int, device: str, exactly: bool, metered: bool, cores: int = 0, frames: int = 0
    ) -> EnvBase:
        one = self._metered_one if metered else self._one
        if (name := self.simulator) is not None:
            arguments = self.arguments
            if cores and name.startswith("envpool/"):  # it counts unusable cores too
                arguments = {"num_threads": min(cores, count)} | arguments
            with self._blaming_arguments():
                env = registry.make_batched(name, count, device=device, **arguments)
            if env is not None:
                return with_raw_reward(with_masks(env)) if metered else with_masks(env)
        first = one()
        if first.batch_size == (count,) or (first.batch_size and not exactly):
            return remembering(first)
        if first.batch_size:
            raise UsageError(
                f"the env has batch size {list(first.batch_size)}, but {count} envs are needed: "
                "set num_envs to match it, or make one unbatched env"
            )
        if min(count, cores) > 1 and _ranks.count() == 1:
            return SpreadEnv(first, one, count, self._transfer, cores=cores, frames=frames)
        return SerialEnv(count, [lambda: first, *[one] * (count - 1)])

    def _transfer(self, first: EnvBase) -> Transfer:
        """How envs like `first` move between processes."""
        if (name := self.simulator) is None:
            return ByValue((load(self.env), self.arguments), first)
        spec = gymnasium.registry.get(name)
        is_known = name.startswith("dmc/") or (
            spec is not None
            and str(spec.entry_point).startswith(_REPLAYED)
            and not spec.additional_wrappers
        )
        if is_known and all(
            isinstance(x, int | float | str | None) for x in self.arguments.values()
        ):
            return ByReplay(EnvSource(name, self.arguments)._metered_one)
        return ByValue((spec and spec.entry_point, self.arguments), first)

    def _metered_one(self) -> EnvBase:
        return with_raw_reward(self._one())

    def _one(self) -> EnvBase:
        with self._blaming_arguments():
            if (name := self.simulator) is not None:
                return with_masks(registry.make_env(name, **self.arguments))
            env = load(self.env)(**self.arguments)
        if isinstance(env, gymnasium.Env | gymnasium.vector.VectorEnv):
            env = GymWrapper(cast(Any, env), categorical_action_encoding=True)
            env._observe_action_mask()
        if not isinstance(env, EnvBase):
            raise UsageError(
                f"{self.name or 'the env function'} made a {type(env).__name__}, "
                "which is neither a gymnasium.Env nor a canter.envs.EnvBase"
            )
        return with_masks(env)


def _is_code(name: str) -> bool:
    """Gymnasium has the form `module:Env-v0`, of which the end is no name in Python."""
    place, _, last = name.rpartition(":")
    return place.endswith(".py") or (bool(place) and last.isidentifier())
