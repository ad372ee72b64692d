"""Typed settings, and reading them from text."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self

import pydantic
import yaml
from pydantic import BeforeValidator, Field

from canter._errors import UsageError, nearest
from canter.trainers._code import UNNAMED, Reference, reference_of


class SettingError(UsageError):
    """A mistake in one setting. `text` has a {} where the key goes."""

    def __init__(self, path: tuple[str, ...], text: str) -> None:
        super().__init__(text.replace("{}", ".".join(path), 1))
        self.path, self.text = path, text


def _whole(value: Any) -> Any:
    """Counts may be written as 1e6 or 1_000_000."""
    if isinstance(value, bool):
        raise ValueError("must be a number")
    if isinstance(value, str):
        try:
            return int(value)
        except ValueError:
            try:
                return float(value)
            except ValueError:
                return value
    return value


def _sizes(value: Any) -> Any:
    if isinstance(value, str):
        return [size for size in value.strip("[]() ").split(",") if size.strip()]
    return [value] if isinstance(value, int) else value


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
Number = Annotated[float, BeforeValidator(_whole), Field(allow_inf_nan=False)]
Sizes = Annotated[tuple[Annotated[Count, Field(ge=1, le=16_384)], ...], BeforeValidator(_sizes)]
# The user's own code, or None. `_code.load` gives the class or function.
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


def plain(value: Any) -> Any:
    """Settings as YAML holds them, with references in place of code."""
    if isinstance(value, Group | Mapping):
        return {key: plain(item) for key, item in dict(value).items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, Reference) or callable(value):
        return reference_of(value) or UNNAMED
    return value


class Config(Group):
    """The settings that every recipe has."""

    seed: Count = Field(0, ge=0, lt=2**32)
    """Decides the first weights, the envs' randomness and every random draw."""
    total_frames: Count = Field(100_000, ge=1, le=10**13)
    """Env steps to train for, rounded up to whole batches."""
    num_envs: Count = Field(16, ge=1, le=65_536)
    """Envs that are stepped together."""
    num_workers: Count = Field(0, ge=0, le=1024)
    """Processes that share the envs out among them. With 0, all run in this one."""
    env_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Arguments for the env, as in `env_kwargs.g=9.81`."""
    hidden: Sizes = Field((64, 64), max_length=64)
    """The sizes of the networks' hidden layers."""
    lr: Number = Field(1e-3, gt=0, le=10)
    """The learning rate."""
    gamma: Number = Field(0.99, ge=0, le=1)
    """The discount."""
    device: str = "cpu"
    """Where the networks live."""
    compile: Annotated[Literal["auto", True, False], BeforeValidator(_switch)] = "auto"
    """Whether to capture the policy and the update. "auto" does when the run is long enough."""
    num_threads: Count = Field(1, ge=1, le=1024)
    """Torch's threads. Small networks are quickest on one."""
    eval_every: Count = Field(0, ge=0)
    """Frames between evaluations, of which the best policy is kept. 0 turns them off."""
    eval_episodes: Count = Field(10, ge=1, le=1_000_000)
    """Episodes in each evaluation."""
    checkpoint_every: Count = Field(100_000, ge=0)
    """Frames between saves of the policy. With 0, it is saved only at the end."""


def _explained(problem: Any, kind: type[Group]) -> UsageError:
    path = tuple(map(str, problem["loc"][:1]))
    inner = problem.get("ctx", {}).get("error")
    if isinstance(inner, SettingError):
        return SettingError((*path, *inner.path), inner.text)
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it must")
    if not path:  # from a check of several fields
        return UsageError(reason)
    if problem["type"] == "extra_forbidden":
        return SettingError(path, f'unknown key "{{}}"{nearest(path[0], _keys(kind))}')
    if problem["type"] == "missing":
        return SettingError(path, "{} must be given")
    return SettingError(path, f"{{}} cannot be {problem['input']!r:.80}: {reason}")


def _keys(kind: type[Group]) -> Iterator[str]:
    for key, field in kind.model_fields.items():
        yield key
        if isinstance(field.annotation, type) and issubclass(field.annotation, Group):
            yield from (f"{key}.{inner}" for inner in _keys(field.annotation))


def parse_settings(words: list[str]) -> dict[str, Any]:
    """Settings from `key=value` words. Dots in a key reach into `env_kwargs`."""
    settings: dict[str, Any] = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not equals or not key:
            raise UsageError(f'"{word}" is no setting: write it as key=value')
        *parents, name = key.split(".")
        group = settings
        for parent in parents:
            group = group.setdefault(parent, {})
            if not isinstance(group, dict):
                raise UsageError(f'"{parent}" is given twice')
        if name in group:
            raise UsageError(f'"{key}" is given twice')
        # A config's own fields know their types. An env's arguments are read as YAML.
        group[name] = _as_yaml(key, text) if parents or key == "env_kwargs" else text
    return settings


def _as_yaml(key: str, text: str) -> Any:
    try:
        value = yaml.safe_load(text)
    except yaml.YAMLError:
        raise UsageError(f"cannot read the value of {key}: {text!r}") from None
    is_bare_number = value == text and any(character.isdigit() for character in text)
    return _whole(value) if is_bare_number else value  # YAML takes 1e-3 for a string
