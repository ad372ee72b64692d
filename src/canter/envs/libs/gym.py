"""Gymnasium envs."""

import contextlib
import functools
import re
from collections.abc import Mapping, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any, Self, TypeAlias

import gymnasium
from gymnasium.vector import VectorEnv
from gymnasium.wrappers import AddRenderObservation
from tensordict import TensorDictBase

from canter._errors import MissingExtraError, UsageError, install_hint, nearest, require
from canter._keys import Key, Path, show
from canter.data import Composite
from canter.data.specs import TensorSpec
from canter.data.specs.base import Device
from canter.envs._core import checked_seed
from canter.envs.libs._adapter import RESERVED, Adapter, allow_headless
from canter.envs.libs._atari import AtariDriver, is_atari, preprocessed, silence_ale
from canter.envs.libs._gym_info import info_path, info_specs, mask_specs
from canter.envs.libs._gym_single import FrameSkip, GymDriver
from canter.envs.libs._gym_spaces import root_path
from canter.envs.libs._gym_vector import VectorDriver

__all__ = ["GymEnv", "GymWrapper", "set_gym_backend"]

InfoKeys: TypeAlias = Sequence[Key] | Mapping[Any, TensorSpec] | None

_ROBOTS = (
    "Adroit",
    "AntMaze_",
    "Fetch",
    "FrankaKitchen",
    "HandManipulate",
    "HandReach",
    "PointMaze_",
)


class GymWrapper(Adapter):
    """Wraps a Gymnasium env, or a vector env in any autoreset mode.

    The entries of a Dict space become root keys. Attributes that the wrapper lacks are looked up
    in the env.

    Args:
        categorical_action_encoding: discrete values are indices from 0, and not one-hot.
        from_pixels: observe the rendered frame, as `"pixels"`.
        pixels_only: with `from_pixels`, leave out the env's own observation.
        frame_skip: repeat each action this many times, and sum the rewards.
        info_keys: entries of `info` to observe. Their specs are found by one reset and one step,
            unless this is a dict that gives them. An entry is zero where the env leaves it out.

    >>> import gymnasium
    >>> from canter.envs import GymWrapper
    >>> env = GymWrapper(gymnasium.make("CartPole-v1"), categorical_action_encoding=True)
    >>> env.action_spec
    Categorical(n=2, shape=[], dtype=torch.int64)
    >>> GymWrapper(gymnasium.make_vec("Pendulum-v1", 4)).rollout(5).shape
    torch.Size([4, 5])
    """

    _driver: GymDriver | VectorDriver

    def __init__(
        self,
        env: gymnasium.Env | VectorEnv,
        categorical_action_encoding: bool = False,
        *,
        from_pixels: bool = False,
        pixels_only: bool = True,
        frame_skip: int = 1,
        info_keys: InfoKeys = None,
        device: Device = None,
    ) -> None:
        super().__init__(device=device)
        _checked_skip(frame_skip)
        if isinstance(env, VectorEnv):
            if from_pixels or frame_skip != 1:
                raise UsageError(
                    "from_pixels and frame_skip need a single env: batch such envs with SerialEnv"
                )
            self.batch_size = (env.num_envs,)
            self._driver = VectorDriver(env, categorical_action_encoding)
        elif isinstance(env, gymnasium.Env):
            env = FrameSkip(env, frame_skip) if frame_skip > 1 else env
            env = _with_pixels(env, pixels_only) if from_pixels else env
            self._driver = self._driver_for(env)(env, categorical_action_encoding)
        else:
            raise TypeError(f"GymWrapper takes a gymnasium.Env, not a {type(env).__name__}")
        self._driver.spaces.describe(self)
        if isinstance(info_keys, Mapping):
            self._observe_info(Composite(info_keys).leaves())
        elif info_keys:
            found = info_specs(self._driver.probe(), self._driver.spaces.actions)
            for key in [info_keys] if isinstance(info_keys, str) else info_keys:
                self._observe_info(_below(info_path(key), found))

    def _driver_for(self, env: gymnasium.Env) -> type[GymDriver]:
        return AtariDriver if hasattr(env.unwrapped, "ale") else GymDriver

    def auto_register_info_dict(self, ignore_private: bool = True) -> Self:
        """Observe every entry of `info` that one reset and one step show, and whose key is free.

        Call it before adding transforms, and reset the env afterwards.
        """
        found = info_specs(self._driver.probe(), self._driver.spaces.actions)
        self._observe_info(
            {
                path: spec
                for path, spec in found.items()
                if self._is_free(path) and not (ignore_private and path[-1].startswith("_"))
            }
        )
        return self

    def _observe_action_mask(self) -> None:
        """Observe the action masks in `info`, if there are any."""
        actions = self._driver.spaces.actions
        found = mask_specs(self._driver.probe(step=False), actions)
        if free := {path: spec for path, spec in found.items() if self._is_free(path)}:
            self._observe_info(free)

    def _is_free(self, path: Path) -> bool:
        spaces = self._driver.spaces
        return path[0] not in RESERVED | {p[0] for p in (*spaces.observations, *spaces.actions)}

    def _observe_info(self, specs: Mapping[Path, TensorSpec]) -> None:
        if taken := [path for path in specs if not self._is_free(path)]:
            raise UsageError(f"info's {show(taken[0])} has the key of another entry: rename it")
        self._driver.info_paths = list(dict.fromkeys([*self._driver.info_paths, *specs]))
        self.observation_spec_unbatched = self.observation_spec_unbatched.update(specs)

    def _reset(self, tensordict: TensorDictBase | None, **kwargs: object) -> TensorDictBase:
        if (seed := kwargs.pop("seed", None)) is not None:
            self._set_seed(checked_seed(seed))
        if "options" in kwargs and isinstance(self._driver, GymDriver):
            self._driver.pending["options"] = kwargs.pop("options")
        return super()._reset(tensordict, **kwargs)


class GymEnv(GymWrapper):
    """The Gymnasium env of that name. Keywords that `GymWrapper` lacks go to `gymnasium.make`.

    A step of an Atari game is `frame_skip` frames, whatever its id says: 1 by default, and 4 with
    `atari_preprocessing`. That keyword also adds up to 30 no-ops at reset and a maximum over each
    step's last two frames, and gives the last 4 of those, grey, as uint8 `"pixels"` of shape
    [4, 84, 84]. Rewards are not clipped.

    >>> from canter.envs import GymEnv
    >>> env = GymEnv("Pendulum-v1", g=9.81)
    >>> env.rollout(3)["next", "observation"].shape
    torch.Size([3, 3])
    """

    def __init__(
        self,
        env_name: str,
        *,
        categorical_action_encoding: bool = False,
        from_pixels: bool = False,
        pixels_only: bool = True,
        frame_skip: int | None = None,
        info_keys: InfoKeys = None,
        atari_preprocessing: bool = False,
        device: Device = None,
        **kwargs: object,
    ) -> None:
        if not isinstance(env_name, str):
            raise TypeError("GymEnv takes an id; for an env of your own, use GymWrapper(MyEnv())")
        skip = _checked_skip(
            (4 if atari_preprocessing else 1) if frame_skip is None else frame_skip
        )
        if atari := is_atari(env_name):
            silence_ale()
            if "frameskip" in kwargs and (atari_preprocessing or frame_skip is not None):
                raise TypeError("pass frame_skip alone, and not the game's own frameskip too")
            own = {"obs_type": "grayscale", "frameskip": 1}  # the preprocessing does the skipping
            kwargs = (own if atari_preprocessing else {"frameskip": skip}) | kwargs
        if from_pixels:
            allow_headless()
            kwargs.setdefault("render_mode", "rgb_array")
        env = make(env_name, **kwargs)
        if atari_preprocessing and not atari:
            raise UsageError(f'atari_preprocessing needs an Atari game, not "{env_name}"')
        super().__init__(
            preprocessed(env, skip) if atari_preprocessing else env,
            categorical_action_encoding,
            from_pixels=from_pixels,
            pixels_only=pixels_only,
            frame_skip=1 if atari else skip,
            info_keys=info_keys,
            device=device,
        )
        self.env_name = env_name


class set_gym_backend(contextlib.ContextDecorator):
    """A block or a decorator that names the backend. Gymnasium runs the envs of "gym" too.

    >>> from canter.envs import GymEnv, set_gym_backend
    >>> with set_gym_backend("gymnasium"):
    ...     env = GymEnv("CartPole-v1")
    """

    def __init__(self, backend: str | ModuleType) -> None:
        if (name := getattr(backend, "__name__", backend)) not in ("gymnasium", "gym"):
            raise UsageError(f'the backend is "gymnasium" or "gym", not {name!r}')
        self.backend = gymnasium

    def set(self) -> None:
        """Choose it for the rest of the program, as it is already."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        pass


def make(name: str, **kwargs: Any) -> gymnasium.Env:
    """`gymnasium.make`, with errors that say what to do."""
    if not re.fullmatch(r"([^:.][^:]*:)?[^:]*", name):
        raise UsageError(f'unknown env "{name}"; one from a module is named as module:Env-v0')
    _register(name)
    try:
        return gymnasium.make(name, **({"disable_env_checker": True} | kwargs))
    except gymnasium.error.DependencyNotInstalled as error:
        raise _missing(f'"{name}"', error) from error
    except ImportError as error:
        module = name.rpartition(":")[0]
        if not module:
            raise MissingExtraError(f'"{name}" cannot be imported: {error}') from error
        if f"{module}.".startswith(f"{getattr(error.__cause__ or error, 'name', None)}."):
            raise UsageError(f'unknown env "{name}"; there is no module "{module}"') from None
        raise
    except gymnasium.error.Error:
        if name.rpartition(":")[2] in gymnasium.registry:
            raise
        raise UsageError(f'unknown env "{name}"{nearest(name, gymnasium.registry)}') from None


def _register(name: str) -> None:
    """Some packages list their envs only when they are asked to."""
    spec = gymnasium.registry.get(name)
    if name.startswith("MinAtar/") and "MinAtar/Breakout-v1" not in gymnasium.registry:
        require("minatar.gym", "minatar").register_envs()
    elif name.startswith(_ROBOTS) and (spec is None or "_robotics" in str(spec.entry_point)):
        _import_robotics()


@functools.cache
def _import_robotics() -> None:
    """Version 1.4.2 compares MuJoCo's joint types with numpy integers, which they never equal."""
    known = dict(gymnasium.registry)
    utils: Any = require("gymnasium_robotics.utils.mujoco_utils", "robotics")
    gymnasium.registry.update(known)  # it would replace the old MuJoCo tasks by its own
    joints = {name: int(kind) for name, kind in utils.mujoco.mjtJoint.__members__.items()}
    utils.mujoco = SimpleNamespace(**vars(utils.mujoco) | {"mjtJoint": SimpleNamespace(**joints)})


def _missing(what: str, error: Exception) -> MissingExtraError:
    text = str(error).lower()
    extra = "mujoco" if "mujoco" in text else "pixels" if "classic" in text else None
    hint = str(error) if extra is None else install_hint(extra)
    return MissingExtraError(f"{what} needs a package that is missing; {hint}")


def _checked_skip(frame_skip: int) -> int:
    if not isinstance(frame_skip, int) or frame_skip < 1:
        raise UsageError(f"frame_skip must be a whole number, 1 or more, got {frame_skip!r}")
    return frame_skip


def _with_pixels(env: gymnasium.Env, only: bool) -> gymnasium.Env:
    space = env.observation_space
    if root_path(space, "observation") == ("pixels",) or "pixels" in getattr(space, "spaces", ()):
        return env
    if env.render_mode != "rgb_array":
        raise UsageError('from_pixels needs an env that was made with render_mode="rgb_array"')
    allow_headless()
    try:
        return AddRenderObservation(env, only, obs_key="observation")
    except gymnasium.error.DependencyNotInstalled as error:
        raise _missing("from_pixels", error) from error


def _below(path: Path, found: Mapping[Path, TensorSpec]) -> dict[Path, TensorSpec]:
    """The specs at `path`, or inside it if that entry of `info` is a dict."""
    if specs := {p: spec for p, spec in found.items() if p[: len(path)] == path}:
        return specs
    raise UsageError(
        f"the env's info had no {show(path)} after a reset or a step"
        f"{nearest('/'.join(path), map('/'.join, found))}; "
        "if it comes later, give info_keys as a dict of specs"
    )
