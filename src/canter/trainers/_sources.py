"""Where a recipe's envs come from: a name, a file of the user's, or a function."""

import hashlib
import importlib.util
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, cast

import gymnasium
import torch

from canter._errors import UsageError, nearest
from canter._keys import sibling
from canter.data.specs.discrete import Choice
from canter.envs import ActionMask, EnvBase, GymWrapper, SerialEnv, TransformedEnv
from canter.envs.libs import registry


class EnvSource:
    """Makes envs. It can be sent to a worker process."""

    def __init__(self, env: str | Callable[..., Any], arguments: Mapping[str, Any]) -> None:
        if isinstance(env, EnvBase | gymnasium.Env) or not (isinstance(env, str) or callable(env)):
            raise TypeError(
                "a recipe makes several envs, so it takes a name, a class or a function that "
                f"makes one, not a {type(env).__name__}"
            )
        if isinstance(env, str) and _is_file(env):
            file, _, name = env.rpartition(":")
            env = f"{Path(file).expanduser().resolve()}:{name}"
        self.env, self.arguments = env, dict(arguments)

    @property
    def name(self) -> str | None:
        """How a run's folder refers to the env. None for a function that only Python can pass."""
        if isinstance(self.env, str):
            return self.env
        name = getattr(self.env, "__qualname__", "<")
        module = sys.modules.get(getattr(self.env, "__module__", ""))
        file = getattr(module, "__file__", None)
        # Importing the main script again would run it again.
        if file is None or not name.isidentifier() or module.__name__ == "__main__":  # type: ignore[union-attr]
            return None
        return None if getattr(module, "__package__", "") else f"{Path(file).resolve()}:{name}"

    def one(self) -> EnvBase:
        try:
            if isinstance(self.env, str) and not _is_file(self.env):
                return _with_masks(registry.make_env(self.env, **self.arguments))
            env = (_load(self.env) if isinstance(self.env, str) else self.env)(**self.arguments)
        except TypeError as error:
            if self.arguments and "keyword argument" in str(error):
                raise UsageError(f"env_kwargs does not fit the env: {error}") from error
            raise
        if isinstance(env, gymnasium.Env | gymnasium.vector.VectorEnv):
            env = GymWrapper(cast(Any, env), categorical_action_encoding=True)
            if isinstance(env.action_spec, Choice) and "action_mask" not in env.observation_spec:
                env._observe_action_mask()
        if not isinstance(env, EnvBase):
            raise UsageError(
                f"{self.name or 'the env function'} made a {type(env).__name__}, "
                "which is neither a gymnasium.Env nor a canter.envs.EnvBase"
            )
        return _with_masks(env)

    def sample(self) -> EnvBase:
        """An env to read the specs from."""
        return self.batch(1, exactly=False)

    def batch(self, count: int, device: str = "cpu", *, exactly: bool = True) -> EnvBase:
        """`count` envs as one. Unless `exactly`, an env that batches itself keeps its own count."""
        if isinstance(self.env, str) and not _is_file(self.env):
            env = registry.make_batched(self.env, count, device=device, **self.arguments)
            if env is not None:
                return _with_masks(env)
        first = self.one()
        if first.batch_size == (count,) or (first.batch_size and not exactly):
            return first
        if first.batch_size:
            raise UsageError(
                f"the env has batch size {list(first.batch_size)}, but {count} envs are needed: "
                "set num_envs to match it, or make one unbatched env"
            )
        return SerialEnv(count, [lambda: first, *[self.one] * (count - 1)])


def _is_file(name: str) -> bool:
    return name.rpartition(":")[0].endswith(".py") or name.endswith(".py")


def code_named_by(name: str) -> str | None:
    """The file or module that making this env would import, if it is the user's own."""
    return name.rpartition(":")[0] or None


def _load(reference: str) -> Any:
    file, _, name = reference.rpartition(":")
    if not file.endswith(".py"):
        raise UsageError(f"name the env's class too, as in {name}:MyEnv")
    if not Path(file).is_file():
        raise UsageError(f"there is no file {file}")
    key = f"_canter_env_{hashlib.sha256(file.encode() + Path(file).read_bytes()).hexdigest()[:16]}"
    if key not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location(key, file)
        if (folder := str(Path(file).parent)) not in sys.path:
            sys.path.append(folder)  # so that it can import its neighbours
        sys.modules[key] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[key])
        except BaseException:
            del sys.modules[key]
            raise
    found = {k: value for k, value in vars(sys.modules[key]).items() if callable(value)}
    if name not in found:
        raise UsageError(f'{file} defines no "{name}"{nearest(name, found)}')
    return found[name]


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


def checked_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UsageError(f"device cannot be {name!r}: {str(error).splitlines()[0]:.120}") from None
    return device
