"""The user's reward functions."""

import copy
import inspect
import numbers
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
import torch

from canter._errors import NonFiniteError, UsageError, nearest
from canter._llm.prompts import Message, Row


class RewardError(RuntimeError):
    """A reward function raised an error, which is this one's cause."""


def _name_of(function: object) -> str:
    function = getattr(function, "func", function)  # a `partial`
    return getattr(function, "__name__", type(function).__name__).strip("<>")


class Reward:
    """Takes the reply first. Its other arguments are `messages`, or fields of the row, by name."""

    def __init__(self, function: Callable[..., Any], rows: Sequence[Row]) -> None:
        if not callable(function):
            raise TypeError(f"a reward must be a function, not {function!r:.60}")
        self.function, self.name = function, _name_of(function)
        parameters = list(inspect.signature(function).parameters.values())
        if not parameters or parameters[0].kind > inspect.Parameter.VAR_POSITIONAL:
            raise UsageError(f"the reward {self.name} must take the reply as its first argument")
        self.first = parameters[0].name
        self.takes_all = parameters[-1].kind == inspect.Parameter.VAR_KEYWORD
        named = [p for p in parameters[1:] if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        self.names = {p.name for p in named}
        needed = {p.name for p in named if p.default is p.empty} - {"messages"}
        for row in rows:
            for name in sorted(needed - row.fields.keys()):
                raise UsageError(
                    f'{row.name}: the reward {self.name} takes "{name}", which the row does not '
                    f"have{nearest(name, map(str, row.fields))}"
                )

    def __call__(self, messages: list[Message], row: Row) -> float:
        reply = messages[-1]["content"]
        given = {
            name: value
            for name, value in {**row.fields, "messages": copy.deepcopy(messages)}.items()
            if name in self.names or (self.takes_all and name != self.first)
        }
        who, when = f"{row.name}: the reward {self.name}", f"for the reply {reply!r:.200}"
        try:
            value = self.function(reply, **given)
        except Exception as error:
            raise RewardError(f"{who} raised {error!r:.200} {when}") from error
        is_array = isinstance(value, torch.Tensor | np.ndarray | np.generic)
        if is_array and len(value.reshape(-1)) == 1:
            value = value.item()
        if not isinstance(value, numbers.Real):
            raise UsageError(f"{who} must return a number, but returned {value!r:.60} {when}")
        if not abs(cast(float, value)) <= 1e30:  # nor may a sum overflow float32
            raise NonFiniteError(f"{who} returned {value} {when}")
        return float(value)
