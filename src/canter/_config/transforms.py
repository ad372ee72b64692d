"""Transforms as a config names them: `[{name: CatFrames, N: 4, dim: -3}, ...]`."""

import inspect
import math
from collections.abc import Callable, Mapping
from types import GenericAlias
from typing import Annotated, Any, get_args

import pydantic
import torch
from torch import Tensor

from canter._config.text import parse_settings
from canter._config.user_code import UNNAMED, Reference, load, reference_of
from canter._errors import UsageError, nearest
from canter.envs import transforms
from canter.envs.transforms import Transform

_NEEDLESS = {
    "RewardSum": "a trainer logs returns itself, and a deployed policy sees no reward",
    "InitTracker": "a trainer follows the starts of episodes itself",
    "TensorDictPrimer": "a trainer carries a recurrent state itself",
    **dict.fromkeys(
        ("BurnInTransform", "DoneTransform", "RandomCropTensorDict", "Reward2GoTransform"),
        "it is for stored steps, not for an env",
    ),
    **dict.fromkeys(
        ("DTypeCastTransform", "EndOfLifeTransform", "SelectTransform"),
        "a config cannot hold it, so add it in a function that makes your env",
    ),
}
_OWN = {
    name: getattr(transforms, name)
    for name in transforms.__all__
    if name not in ("Compose", "Transform", "TransformedEnv", *_NEEDLESS)
}
_MOST = {"N": 256, "w": 4096, "h": 4096, "frame_skip": 1000, "noops": 10_000}
_MAX_TRANSFORMS = 64


def _checked(value: object) -> tuple[dict[str, object], ...]:
    """Nothing of the user's is imported here, so their classes' arguments are checked later."""
    if isinstance(value, str):
        value = parse_settings([f"transforms={value.strip() or '[]'}"])["transforms"]
    items = [] if value is None else value if isinstance(value, list | tuple) else [value]
    if len(items) > _MAX_TRANSFORMS:
        raise ValueError(f"there may be at most {_MAX_TRANSFORMS}")
    entries = tuple(map(_entry, items))
    if math.prod(entry["N"] for entry in entries if entry["name"] == "CatFrames") > _MOST["N"]:
        raise ValueError(f"at most {_MOST['N']} frames can be stacked in all")
    counting = None
    for name in (entry["name"] for entry in entries):
        if counting and name in ("FrameSkipTransform", "NoopResetEnv"):
            raise ValueError(
                f"put {name} before {counting}, which would otherwise see steps that the policy "
                "does not, and could not be deployed"
            )
        counting = name if name in ("CatFrames", "StepCounter") else counting
    return entries


Transforms = Annotated[tuple[dict[str, Any], ...], pydantic.BeforeValidator(_checked)]


def _entry(item: object) -> dict[str, Any]:
    if isinstance(item, Transform):
        raise ValueError("every env needs its own: give the class as name, beside its arguments")
    entry = dict(item) if isinstance(item, Mapping) else {"name": item}
    name = entry.pop("name", None)
    name = next((own for own in transforms.__all__ if getattr(transforms, own) is name), name)
    if name == UNNAMED:
        raise ValueError("pass that class again from Python, or name it as file.py:Name")
    if callable(name):
        return {"name": name, **entry}
    if not isinstance(name, str):
        raise ValueError("each transform needs a name, as in {name: CatFrames, N: 4, dim: -3}")
    if ":" in name or name.endswith(".py"):
        return {"name": Reference(name), **entry}
    if name in _NEEDLESS:
        raise ValueError(f"leave {name} out: {_NEEDLESS[name]}")
    if name not in _OWN:
        raise ValueError(f'there is no transform "{name}"{nearest(name, _OWN)}')
    known = inspect.signature(_OWN[name]).parameters
    for key in entry.keys() - known.keys():
        raise ValueError(f'{name} takes no "{key}"{nearest(str(key), known)}')
    if missing := [key for key, p in known.items() if p.default is p.empty and key not in entry]:
        raise ValueError(f"{name} needs {' and '.join(missing)}")
    entry = {"name": name} | {key: _argument(name, known[key], x) for key, x in entry.items()}
    make_transform(entry)  # it checks the rest itself
    return entry


def _argument(name: str, parameter: inspect.Parameter, value: Any) -> object:
    """`value` as the type that the parameter has, in a form that YAML can hold."""
    key, kind = parameter.name, parameter.annotation
    if value is None and parameter.default is None:
        return None
    if "key" in key:
        kind = str | list[str | list[str]]
    elif key == "dtype":
        kind, value = str, str(value).removeprefix("torch.")
        if value not in ("float32", "float64"):
            raise ValueError(f"{name}'s dtype must be float32 or float64")
    elif Tensor in get_args(kind):
        value = value.tolist() if hasattr(value, "tolist") else value
        kind = pydantic.FiniteFloat
        for _ in range(4):
            kind = kind | GenericAlias(list, kind)
    try:
        value = pydantic.TypeAdapter(kind).validate_python(value)
    except pydantic.ValidationError as error:
        reason = error.errors()[0]["msg"].removeprefix("Input should")
        raise ValueError(f"{name}'s {key} is {value!r:.40}, but must{reason}") from None
    if key in _MOST and value > _MOST[key]:
        raise ValueError(f"{name}'s {key} may be at most {_MOST[key]:,}")
    return value


def make_transform(entry: Mapping[str, object]) -> Transform:
    arguments = {key: _as_keys(key, value) for key, value in entry.items()}
    name, positional = arguments.pop("name"), []
    make: Callable[..., Any]
    if name in _OWN:
        make, positional = _OWN[name], arguments.pop("excluded_keys", [])
        if arguments.get("dtype"):
            arguments["dtype"] = getattr(torch, arguments["dtype"])
    else:
        make = load(name)
    try:
        made = make(*([positional] if isinstance(positional, str) else positional), **arguments)
    except (TypeError, ValueError) as error:
        raise UsageError(f"cannot make {reference_of(name) or name}: {error}") from error
    if not isinstance(made, Transform):
        raise UsageError(f"{name} made a {type(made).__name__}, not a canter.envs.Transform")
    return made


def _as_keys(name: str, value: object) -> Any:
    """YAML has no tuples, so a nested key is a list: alone, or inside a list of keys."""
    if name.endswith("_key") and isinstance(value, list):
        return tuple(value)
    if "_keys" in name and isinstance(value, list):
        return [tuple(key) if isinstance(key, list) else key for key in value]
    return value
