"""Where a recipe's envs come from: a name, a file of the user's, or a function."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

import gymnasium
import torch
from torch import Tensor

from canter import _ranks
from canter._errors import MissingExtraError, UsageError
from canter._keys import show, sibling
from canter._storage.generators import forked
from canter._workers.pool import usable_cores
from canter.data.specs.discrete import Choice
from canter.envs import ActionMask, EnvBase, GymWrapper, SerialEnv, TransformedEnv, VecNorm
from canter.envs._spread.env import SpreadEnv
from canter.envs._spread.transfer import ByReplay, ByValue, Transfer
from canter.envs.libs import registry
from canter.envs.transforms import ObservationNorm
from canter.trainers._config.base import RunConfig
from canter.trainers._config.user_code import Reference, load, reference_of
from canter.trainers._envs.preprocessed import Preprocessed, is_own, statistics_in
from canter.trainers._envs.preprocessing import make_transform

# Nothing but a generator carries over from one of their episodes to the next.
_REPLAYED = (
    "ale_py.",
    "gymnasium.envs.box2d.lunar_lander",
    "gymnasium.envs.classic_control.",
    "gymnasium.envs.mujoco.",
)


class EnvSource:
    """Makes envs, with a config's transforms on top. It can be sent to a worker process."""

    def __init__(
        self,
        env: str | Callable[..., Any],
        arguments: Mapping[str, Any],
        transforms: Sequence[Mapping[str, Any]] = (),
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
        self._statistics: dict[str, Tensor] | None = None if transforms else {}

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
        """What the transforms have learned. Envs start with it, and policies are saved with it."""
        if self._statistics is None:
            with forked(), self._bare(1, "cpu", False) as bare:
                env = self._preprocessed(bare, False)
                env.calibrate()
                self._statistics = env.statistics()
            if env.changes_rewards:
                warnings.warn(
                    'the transforms change the reward, and with it the metric "return"; '
                    "evaluations report the env's own",
                    stacklevel=2,
                )
        return self._statistics

    @statistics.setter
    def statistics(self, saved: Mapping[str, Tensor]) -> None:
        self._statistics = dict(saved)

    def follow(self, collector: Any, env: EnvBase | None = None) -> None:
        """Take over the statistics of the training envs, and pass them on to `env`."""
        if self.statistics:
            self.statistics = statistics_in(collector.state_dict()) or self.statistics
            if isinstance(env, Preprocessed):
                env.load_statistics(self.statistics)

    def one(self) -> EnvBase:
        return self._transformed(self._one(), False)

    def sample(self) -> EnvBase:
        """An env to read the specs from."""
        return self.batch(1, exactly=False)

    def batch(
        self, count: int, device: str = "cpu", *, exactly: bool = True, raw_rewards: bool = False
    ) -> EnvBase:
        """`count` envs as one. Unless `exactly`, an env that batches itself keeps its own count."""
        return self._transformed(self._bare(count, device, exactly), raw_rewards)

    def training_batch(self, count: int, device: str, *, cores: int, frames: int) -> EnvBase:
        """`batch`, whose envs may use up to `cores` cores for a run of `frames` frames."""
        return self._transformed(self._bare(count, device, True, cores, frames), False)

    def _transformed(self, env: EnvBase, raw_rewards: bool) -> EnvBase:
        if not self.transforms:
            return env
        try:
            out = self._preprocessed(env, raw_rewards)
            out.load_statistics(self.statistics)
        except BaseException:
            env.close()
            raise
        return out

    def _preprocessed(self, env: EnvBase, raw_rewards: bool) -> Preprocessed:
        chain = [*map(make_transform, self.transforms)]
        try:
            out = Preprocessed(env, chain, raw_rewards)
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
        self, count: int, device: str, exactly: bool, cores: int | None = None, frames: int = 0
    ) -> EnvBase:
        if (name := self.simulator) is not None:
            arguments = self.arguments
            if cores is not None and name.startswith("envpool/"):  # it counts unusable cores too
                arguments = {"num_threads": min(cores, count)} | arguments
            with self._blaming_arguments():
                env = registry.make_batched(name, count, device=device, **arguments)
            if env is not None:
                return _with_masks(env)
        first = self._one()
        if first.batch_size == (count,) or (first.batch_size and not exactly):
            return first
        if first.batch_size:
            raise UsageError(
                f"the env has batch size {list(first.batch_size)}, but {count} envs are needed: "
                "set num_envs to match it, or make one unbatched env"
            )
        if cores is not None and min(count, cores) > 1 and _ranks.count() == 1:
            return SpreadEnv(first, self._one, count, self._transfer, cores=cores, frames=frames)
        return SerialEnv(count, [lambda: first, *[self._one] * (count - 1)])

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
            return ByReplay(EnvSource(name, self.arguments)._one)
        return ByValue((spec and spec.entry_point, self.arguments), first)

    def _one(self) -> EnvBase:
        with self._blaming_arguments():
            if (name := self.simulator) is not None:
                return _with_masks(registry.make_env(name, **self.arguments))
            env = load(self.env)(**self.arguments)
        if isinstance(env, gymnasium.Env | gymnasium.vector.VectorEnv):
            env = GymWrapper(cast(Any, env), categorical_action_encoding=True)
            if isinstance(env.action_spec, Choice) and "action_mask" not in env.observation_spec:
                env._observe_action_mask()
        if not isinstance(env, EnvBase):
            raise UsageError(
                f"{self.name or 'the env function'} made a {type(env).__name__}, "
                "which is neither a gymnasium.Env nor a canter.envs.EnvBase"
            )
        if any(isinstance(part, VecNorm) for part in env.modules()):
            warnings.warn(
                "the statistics of a VecNorm inside the env reach neither evaluations nor the "
                "saved policy: name it in the key transforms instead",
                stacklevel=2,
            )
        return _with_masks(env)


def _is_code(name: str) -> bool:
    """Gymnasium has the form `module:Env-v0`, of which the end is no name in Python."""
    place, _, last = name.rpartition(":")
    return place.endswith(".py") or (bool(place) and last.isidentifier())


def _with_masks(env: EnvBase) -> EnvBase:
    """An observation called "action_mask" masks the action beside it."""
    layout = env._step_layout
    for path, spec in layout.actions.items():
        names = [sibling(path, f"{path[-1]}_mask"), sibling(path, "action_mask")]
        mask = next(
            (key for key in names[: 1 + (len(layout.actions) == 1)] if key in env.observation_spec),
            None,
        )
        if mask is not None and path not in env._action_masks:
            if not isinstance(spec, Choice):
                raise UsageError(f"an action mask needs a Discrete action, but the env's is {spec}")
            env = TransformedEnv(env, ActionMask(path, mask))
    return env


def allowed_cores(config: RunConfig) -> int:
    """How many cores a run may use. Under torchrun, "auto" leaves the others to other ranks."""
    if config.num_threads == "auto":
        return usable_cores() if _ranks.count() == 1 else 1
    return min(config.num_threads, usable_cores())


def checked_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UsageError(f"device cannot be {name!r}: {str(error).splitlines()[0]:.120}") from None
    return device
