"""What a run keeps of a trainer's subclass: its name, its arguments and its attributes."""

import inspect
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from canter._config.user_code import UNNAMED, reference_of
from canter._errors import UsageError
from canter._trees import Saved, State
from canter.algorithms._state import is_stateful
from canter.algorithms.base import Algorithm

_USUAL = (
    "algorithm",
    "env",
    "config",
    "out",
    "progress",
    "trust_code",
)  # arguments of every trainer
T = TypeVar("T")
_DICTS = (dict, OrderedDict, defaultdict, Counter)


def is_users(kind: type) -> bool:
    return not kind.__module__.startswith("canter.")


def settings_of(
    kind: type,
    algorithm: type[Algorithm],
    arguments: Sequence[object],
    keywords: Mapping[str, object],
) -> dict[str, object]:
    """The keys of config.yaml for a trainer that is made as `kind(*arguments, **keywords)`.

    A class that cannot be imported has only its name there.
    """
    if not is_users(kind):
        return {}
    parameters = list(inspect.signature(kind.__init__).parameters.values())[1:]  # type: ignore[misc]
    positional = [x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD]
    given = dict(zip(positional, arguments, strict=False)) | dict(keywords)
    usual = {*_USUAL, *positional[:1], *algorithm.Config.model_fields}
    own = {k: x if _is_setting(x) else UNNAMED for k, x in given.items() if k not in usual}
    return {"trainer": reference_of(kind) or kind.__name__} | (
        {"trainer_kwargs": own} if own else {}
    )


def _is_setting(value: object) -> bool:
    if type(value) is list:
        return len(value) <= 100 and all(map(_is_setting, value))
    return value is None or type(value) in (bool, int, float, str)


def made_again(
    kind: type[T],
    algorithm: type[Algorithm],
    env: object,
    saved: object,
    given: object,
    **usual: object,
) -> T:
    """The trainer, with the `saved` arguments, and the `given` ones that could not be saved."""
    if not isinstance(saved, Mapping) or not isinstance(given, Mapping):
        raise UsageError("trainer_kwargs must map the names of arguments to their values")
    saved = saved if is_users(kind) else {}
    for name, value in saved.items():
        if value == UNNAMED and name not in given:
            raise UsageError(
                f"{kind.__name__} was made with an object as {name}: pass it again, as "
                f"trainer_kwargs={{{name!r}: ...}}"
            )
        if value != UNNAMED and given.get(name, value) != value:
            raise UsageError(f"{kind.__name__} was made with {name}={value}, which cannot change")
    keywords, signature = {**saved, **given, **usual}, inspect.signature(kind.__init__)
    constructors = (vars(base).get("__init__") for base in kind.__mro__)
    leading = (inspect.getfullargspec(init).args[1:2] for init in constructors if init)
    takes_algorithm = next(filter(None, leading)) in (["algorithm"], ["collector"])
    first = (algorithm, env) if takes_algorithm else (env,)
    try:
        signature.bind(None, *first, **keywords)
    except TypeError as error:
        raise UsageError(
            f"to be resumed, {kind.__name__} must take the env, and pass config and progress on to "
            f"its base class; trainer_kwargs may give it more: {error}"
        ) from None
    return kind(*first, **keywords)


def is_plain(value: Any, dicts: Collection[type] = _DICTS) -> bool:
    """Whether a checkpoint can hold it. Only a dict that is filled in place keeps its class."""
    if type(value) in dicts:
        inner = (dict, OrderedDict)
        return all(is_plain(key) and is_plain(item, inner) for key, item in value.items())
    if type(value) in (list, tuple):
        return all(is_plain(item, (dict, OrderedDict)) for item in value)
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return value is None or type(value) in (bool, int, float, str) or isinstance(value, Tensor)


def state_of(attributes: Mapping[str, Any]) -> State:
    """The `state_dict` of each value that has one, and the values that are plain data."""
    state = {name: x.state_dict() if is_stateful(x) else x for name, x in attributes.items()}
    return {name: value for name, value in state.items() if is_plain(value)}


@torch.no_grad()
def restore(trainer: object, state: Saved) -> None:
    """In place where that can be done, since a hook or an optimiser may hold the attribute too."""
    for name, saved in state.items():
        own = vars(trainer).get(name)
        if is_stateful(own):
            own.load_state_dict(saved)  # type: ignore[union-attr]
        elif isinstance(own, dict) and isinstance(saved, dict):
            own.clear()
            own.update(saved)
        elif isinstance(own, list) and isinstance(saved, list):
            own[:] = saved
        elif isinstance(own, Tensor) and isinstance(saved, Tensor) and own.shape == saved.shape:
            own.copy_(saved)
        else:
            setattr(trainer, name, saved)
