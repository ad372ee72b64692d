"""Groups of typed settings, and the types of their values."""

import contextlib
import copy
import inspect
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Annotated, Any, Literal, Self

import numpy as np
import pydantic
from pydantic import BeforeValidator, Field
from pydantic_core import ErrorDetails

from canter._config.user_code import UNNAMED, Reference, reference_of
from canter._errors import UsageError, nearest
from canter._trees import GivenOptions


class SettingError(UsageError):
    """A mistake in one setting. `text` has a {} where the key goes."""

    def __init__(self, path: tuple[str, ...], text: str) -> None:
        super().__init__(text.replace("{}", ".".join(path), 1))
        self.path, self.text = path, text


class Dotted(float):
    """A number written as 100.000, which much of the world reads as a hundred thousand."""

    form = re.compile(r"[1-9]\d{0,2}\.000")


def _number(value: object) -> object:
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


def _whole(value: object) -> object:
    if isinstance(value, str) and Dotted.form.fullmatch(value.strip()):
        value = Dotted(value)
    if isinstance(value, Dotted):
        raise ValueError(f"write {value:.0f} or {value:.0f}_000, not {value:.3f}")
    return _number(value)


def _items(value: object) -> object:
    """A list may be written as 64,64, or as its one item."""
    if isinstance(value, str):
        items = [item.strip() for item in value.strip("[]() ").split(",") if item.strip()]
        if any(re.match(r"0\d", item) for item in items):
            raise ValueError("commas part its items, so write 1024 and not 1,024")
        return items
    return [] if value is None else [value] if isinstance(value, int) else value


def _ranges(value: object) -> object:
    """Among the items of a list, 0..9 stands for those ten numbers."""
    items = _items(value[:1001] if isinstance(value, range) else value)
    if not isinstance(items, list | tuple | range):
        return items
    found: list[object] = []
    for item in items[:1001]:
        ends = re.fullmatch(r"(\d{1,10}) ?\.\. ?(\d{1,10})", str(item))
        if ends and int(ends[1]) > int(ends[2]):
            raise ValueError("a range must rise, as in 0..9")
        found += range(int(ends[1]), int(ends[2]) + 1)[:1001] if ends else [item]
    return found


def _or_auto(value: object) -> object:
    return value if value == "auto" else _FRAMES.validate_python(value)


def _threads_or_auto(value: object) -> object:
    return value if value == "auto" else _THREADS.validate_python(value)


def _switch(value: object) -> object:
    return (
        {"true": True, "false": False}.get(value.lower(), value)
        if isinstance(value, str)
        else value
    )


def _code(value: object) -> object:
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
_THREADS: pydantic.TypeAdapter[int] = pydantic.TypeAdapter(Annotated[Count, Field(ge=1, le=1024)])
_FRAMES: pydantic.TypeAdapter[int] = pydantic.TypeAdapter(Annotated[Count, Field(ge=0)])
SwitchOrAuto = Annotated[Literal["auto", True, False], BeforeValidator(_switch)]
Loggers = Annotated[tuple[Literal["csv", "tensorboard", "wandb"], ...], BeforeValidator(_items)]
# The user's own code, or None. `user_code.load` gives the class or function.
Code = Annotated[Any, BeforeValidator(_code)]


class Group(pydantic.BaseModel):
    """Settings that belong together. One that is a field of another is reached with a dot.

    `model_fields_set` names the fields that were given, at each level.
    """

    model_config = pydantic.ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, defer_build=True
    )

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: object) -> None:
        """A key that is declared again with only a default keeps its limits and its description."""
        bases = [base for base in cls.__mro__[1:] if issubclass(base, Group)]
        for key in inspect.get_annotations(cls).keys() & cls.model_fields.keys():
            inherited = next((x.model_fields[key] for x in bases if key in x.model_fields), None)
            if inherited and not (own := cls.model_fields[key]).metadata and not own.is_required():
                cls.model_fields[key] = field = copy.copy(inherited)
                field.default, field.default_factory = own.default, own.default_factory
                field.description = own.description or inherited.description

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _read_numbers(cls, value: object, info: pydantic.ValidationInfo) -> object:
        """Every key of type int or float takes numbers as people write them."""
        field = cls.model_fields[str(info.field_name)]
        if field.annotation in (int, int | None):
            return _whole(value)
        if field.annotation not in (float, float | None):
            return value
        number = _number(value)
        if isinstance(number, float) and not math.isfinite(number) and number != field.default:
            raise ValueError("it must be a finite number")
        return number

    def __init__(self, /, **settings: object) -> None:
        try:
            super().__init__(**{key: self._over_default(key, x) for key, x in settings.items()})
        except pydantic.ValidationError as error:
            raise _explained(error.errors()[0], type(self)) from None

    @classmethod
    def _over_default(cls, key: str, value: object) -> object:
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

    def _updated(self, settings: GivenOptions) -> Self:
        """A copy with `settings` in place. They reach into groups, and leave the rest of them."""
        return type(self)(**merged(self, settings))

    def _with_defaults(self, defaults: GivenOptions) -> Self:
        """A copy in which `defaults` stand, and count as given, wherever nothing was given."""
        return type(self)(**merged(defaults, self))


def _given(settings: Group | Mapping[str, object]) -> Mapping[str, Any]:
    if isinstance(settings, Group):
        return {key: value for key, value in settings if key in settings.model_fields_set}
    return settings


def merged(
    under: Group | Mapping[str, object], over: Group | Mapping[str, Any]
) -> dict[str, object]:
    """What is given in `over`, and in `under` where `over` is silent."""
    result = dict(_given(under))
    for key, value in _given(over).items():
        nested = all(isinstance(x, Group | Mapping) for x in (result.get(key), value))
        result[key] = merged(result[key], value) if nested else value
    return result


def plain(value: object, is_code: bool = True) -> Any:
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


class Seeds(Group):
    """Beside a config, the command line takes several seeds, and makes a run of each."""

    seeds: Annotated[tuple[Annotated[Count, Field(ge=0, lt=2**32)], ...], BeforeValidator(_ranges)]

    @pydantic.field_validator("seeds")
    @classmethod
    def _distinct(cls, seeds: tuple[int, ...]) -> tuple[int, ...]:
        if not 1 <= len(set(seeds)) == len(seeds) <= 1000:
            raise ValueError("it must list from 1 to 1,000 seeds, each once")
        return seeds


def _explained(problem: ErrorDetails, kind: type[Group]) -> UsageError:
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
