"""Typed settings, and reading them from text."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import pydantic
import yaml
from pydantic import BeforeValidator, Field

from canter._errors import UsageError, nearest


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


Count = Annotated[int, BeforeValidator(_whole)]
Number = Annotated[float, BeforeValidator(_whole), Field(allow_inf_nan=False)]
Sizes = Annotated[tuple[Annotated[Count, Field(ge=1, le=16_384)], ...], BeforeValidator(_sizes)]


class Config(pydantic.BaseModel):
    """The settings that every recipe has."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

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

    def __init__(self, /, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except pydantic.ValidationError as error:
            raise UsageError(_explained(error.errors()[0], type(self))) from None

    def _updated(self, settings: Mapping[str, Any]) -> Self:
        return type(self)(**(self.model_dump(exclude_unset=True) | dict(settings)))

    def _with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """A copy in which `defaults` stand wherever the user chose nothing."""
        return self._updated({k: v for k, v in defaults.items() if k not in self.model_fields_set})


def _explained(problem: Any, kind: type[Config]) -> str:
    key = str(problem["loc"][0])
    if problem["type"] == "extra_forbidden":
        return f'unknown key "{key}"{nearest(key, kind.model_fields)}'
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it must")
    return f"{key} cannot be {problem['input']!r:.80}: {reason}"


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
