"""Typed settings, and reading them from text."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Annotated, Any, Literal, Self

import numpy as np
import pydantic
from pydantic import BeforeValidator, Field

from canter._errors import UsageError, nearest
from canter._workers.pool import DEFAULT_TIMEOUT
from canter.trainers._config.user_code import UNNAMED, Reference, reference_of
from canter.trainers._envs.preprocessing import Transforms


class SettingError(UsageError):
    """A mistake in one setting. `text` has a {} where the key goes."""

    def __init__(self, path: tuple[str, ...], text: str) -> None:
        super().__init__(text.replace("{}", ".".join(path), 1))
        self.path, self.text = path, text


class Dotted(float):
    """A number written as 100.000, which much of the world reads as a hundred thousand."""

    form = re.compile(r"[1-9]\d{0,2}\.000")


def _number(value: Any) -> Any:
    """Numbers may be written as 1e6 or 1_000_000."""
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    if not isinstance(value, str):
        return value
    if re.search(r"\d[,' ]\d", value):
        raise ValueError("write a number with a point and no commas, such as 0.5 or 10_000")
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(value)
    return value


def _whole(value: Any) -> Any:
    if isinstance(value, str) and Dotted.form.fullmatch(value.strip()):
        value = Dotted(value)
    if isinstance(value, Dotted):
        raise ValueError(f"write {value:.0f} or {value:.0f}_000, not {value:.3f}")
    return _number(value)


def _items(value: Any) -> Any:
    """A list may be written as 64,64, or as its one item."""
    if isinstance(value, str):
        items = [item.strip() for item in value.strip("[]() ").split(",") if item.strip()]
        if any(re.match(r"0\d", item) for item in items):
            raise ValueError("commas part its items, so write 1024 and not 1,024")
        return items
    return [] if value is None else [value] if isinstance(value, int) else value


def _or_auto(value: Any) -> Any:
    return value if value == "auto" else _FRAMES.validate_python(value)


def _threads_or_auto(value: Any) -> Any:
    return value if value == "auto" else _THREADS.validate_python(value)


def _switch(value: Any) -> Any:
    return (
        {"true": True, "false": False}.get(value.lower(), value)
        if isinstance(value, str)
        else value
    )


def _code(value: Any) -> Any:
    if isinstance(value, str):
        if value == UNNAMED:
            raise ValueError("pass that object again from Python, or name it as file.py:Name")
        return Reference(value)
    if value is not None and not callable(value):
        raise ValueError("it must be file.py:Name, package.module:Name, a class or a function")
    return value


Count = Annotated[int, BeforeValidator(_whole)]
Number = Annotated[float, BeforeValidator(_number), Field(allow_inf_nan=False)]
Sizes = Annotated[tuple[Annotated[Count, Field(ge=1, le=16_384)], ...], BeforeValidator(_items)]
Frames = Annotated[Literal["auto"] | int, BeforeValidator(_or_auto)]
Threads = Annotated[Literal["auto"] | int, BeforeValidator(_threads_or_auto)]
_THREADS: Any = pydantic.TypeAdapter(Annotated[Count, Field(ge=1, le=1024)])
_FRAMES: Any = pydantic.TypeAdapter(Annotated[Count, Field(ge=0)])
Loggers = Annotated[tuple[Literal["csv", "tensorboard", "wandb"], ...], BeforeValidator(_items)]
# The user's own code, or None. `user_code.load` gives the class or function.
Code = Annotated[Any, BeforeValidator(_code)]


class Group(pydantic.BaseModel):
    """Settings that belong together. One that is a field of another is reached with a dot.

    `model_fields_set` names the fields that were given, at each level.
    """

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    def __init__(self, /, **settings: Any) -> None:
        try:
            super().__init__(**{key: self._over_default(key, x) for key, x in settings.items()})
        except pydantic.ValidationError as error:
            raise _explained(error.errors()[0], type(self)) from None

    @classmethod
    def _over_default(cls, key: str, value: Any) -> Any:
        """A group that is given in part takes the rest from its field's default."""
        field = cls.model_fields.get(key)
        default = field and field.get_default(call_default_factory=True)
        if value is None and isinstance(default, Group | dict):  # a heading with nothing below it
            value = {}
        if not isinstance(default, Group):
            return value
        if not isinstance(value, Mapping | Group):
            example = f"{key}.{next(iter(type(default).model_fields))}"
            raise SettingError((key,), f"{{}} is a group: set its keys, such as {example}")
        given = {str(name): x for name, x in _given(value).items()}
        try:
            group = default._updated(given)
        except SettingError as error:
            raise SettingError((key, *error.path), error.text) from None
        group.model_fields_set.intersection_update(given)
        return group

    def _updated(self, settings: Mapping[str, Any]) -> Self:
        """A copy with `settings` in place. They reach into groups, and leave the rest of them."""
        return type(self)(**merged(self, settings))

    def _with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """A copy in which `defaults` stand, and count as given, wherever nothing was given."""
        return type(self)(**merged(defaults, self))


def _given(settings: Group | Mapping[str, Any]) -> Mapping[str, Any]:
    if isinstance(settings, Group):
        return {key: value for key, value in settings if key in settings.model_fields_set}
    return settings


def merged(under: Group | Mapping[str, Any], over: Group | Mapping[str, Any]) -> dict[str, Any]:
    """What is given in `over`, and in `under` where `over` is silent."""
    result = dict(_given(under))
    for key, value in _given(over).items():
        nested = all(isinstance(x, Group | Mapping) for x in (result.get(key), value))
        result[key] = merged(result[key], value) if nested else value
    return result


def plain(value: Any, is_code: bool = True) -> Any:
    """Settings as YAML holds them, with references in place of code.

    No reference would be followed among the arguments of an env or a loss, so none is made there.
    """
    if isinstance(value, Group):
        return {key: plain(item, not key.endswith("kwargs")) for key, item in value}
    if isinstance(value, Mapping):  # of a transform, the name is code
        return {key: plain(item, is_code and key == "name") for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, is_code) for item in value]
    if isinstance(value, Reference) or callable(value):
        return (is_code and reference_of(value)) or UNNAMED
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, PurePath):
        return str(value)
    return float(value) if isinstance(value, float) else value


class RunConfig(Group):
    """The settings that every run has."""

    seed: Count = Field(0, ge=0, lt=2**32)
    """Decides the first weights, the envs' randomness and every random draw."""
    total_frames: Count = Field(100_000, ge=1, le=10**13)
    """Env steps to train for, rounded up to whole batches."""
    lr: Number = Field(1e-3, gt=0, le=10)
    """The learning rate."""
    device: str = "cpu"
    """Where the networks live."""
    num_threads: Threads = "auto"
    """The most cores that the run uses. "auto" takes those that are idle, which changes no result.
    A number is also that of torch's own threads, which is otherwise 1."""
    eval_every: Count = Field(0, ge=0)
    """Frames between evaluations, of which the best policy is kept. 0 turns them off."""
    checkpoint_every: Frames = "auto"
    """Frames between checkpoints. "auto" saves as often as 1% of the time allows, and at most
    every 15 seconds. With 0, the run is saved only when it ends or is stopped."""
    keep_checkpoints: Count = Field(2, ge=1)
    """How many of the newest checkpoints are kept."""
    log_every: Frames = "auto"
    """Frames between rows of metrics. "auto" gives about 1,000 rows at most, and 0 one a batch."""
    loggers: Loggers = ()
    """Where metrics go besides metrics.csv: tensorboard, wandb, or both."""
    timeout: Number = Field(DEFAULT_TIMEOUT, gt=0, le=1e9)
    """Seconds after which an env's step or reset counts as hung, and ends the run."""

    @property
    def _torch_threads(self) -> int:
        """Unlike the cores of a compiled graph, their number can change a result's rounding."""
        return 1 if self.num_threads == "auto" else self.num_threads


class Config(RunConfig):
    """The settings of every recipe that acts in an env."""

    num_envs: Count = Field(16, ge=1, le=65_536)
    """Envs that are stepped together."""
    num_workers: Count = Field(0, ge=0, le=1024)
    """Processes that share the envs out among them. With 0, all run in this one."""
    env_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Arguments for the env, as in `env_kwargs.g=9.81`."""
    transforms: Transforms = ()
    """What is done to the env's data, in order, as in `[{name: CatFrames, N: 4, dim: -1}]`."""
    hidden: Sizes = Field((64, 64), max_length=64)
    """The sizes of the networks' hidden layers."""
    gamma: Number = Field(0.99, ge=0, le=1)
    """The discount."""
    compile: Annotated[Literal["auto", True, False], BeforeValidator(_switch)] = "auto"
    """Whether to capture the policy and the update. "auto" does, unless the run is too short to
    repay a second or two."""
    eval_episodes: Count = Field(10, ge=1, le=1_000_000)
    """Episodes in each evaluation."""


class Seeds(Group):
    """Beside a config, the command line takes several seeds, and makes a run of each."""

    seeds: Annotated[tuple[Annotated[Count, Field(ge=0, lt=2**32)], ...], BeforeValidator(_items)]

    @pydantic.field_validator("seeds")
    @classmethod
    def _distinct(cls, seeds: tuple[int, ...]) -> tuple[int, ...]:
        if not 1 <= len(set(seeds)) == len(seeds) <= 1000:
            raise ValueError("it must list from 1 to 1,000 seeds, each once")
        return seeds


def _explained(problem: Any, kind: type[Group]) -> UsageError:
    path = tuple(map(str, problem["loc"][:1]))
    inner = problem.get("ctx", {}).get("error")
    if isinstance(inner, SettingError):
        return SettingError((*path, *inner.path), inner.text)
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it must")
    if not path:  # from a check of several fields
        return UsageError(reason)
    if problem["type"] == "extra_forbidden":
        hint = nearest(path[0], _keys(kind), "`canter config ALGO` lists the keys")
        return SettingError(path, f'unknown key "{{}}"{hint}')
    given = problem["input"]
    if problem["type"] == "missing":
        return SettingError(path, "{} must be given")
    return SettingError(
        path, f"{{}} cannot be {'empty' if given is None else repr(given):.80}: {reason}"
    )


def _keys(kind: type[Group]) -> Iterator[str]:
    for key, field in kind.model_fields.items():
        yield key
        if isinstance(field.annotation, type) and issubclass(field.annotation, Group):
            yield from (f"{key}.{inner}" for inner in _keys(field.annotation))
