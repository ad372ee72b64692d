"""The two ways in which running envs move between processes."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from canter._capture.guards import Guards, comparable
from canter._trees import State
from canter.envs._in_place import in_place
from canter.envs._spread.copies import (
    CODE,
    NotTransferableError,
    dumps,
    is_library_code,
    loads,
    reachable,
    shared_objects,
)
from canter.envs.base import EnvBase


class Transfer:
    """Saves envs and loads them elsewhere. Each worker gets a copy of this object."""

    guard_seconds = 0.0  # what the checks add to a step

    def prepare(self, envs: Sequence[EnvBase]) -> None:
        """Called with all the envs, before workers start."""

    def arrive(self, count: int) -> list[EnvBase]:
        """Called in a worker that is to step `count` envs. Returns those to load into."""
        return []

    def save(self, envs: Sequence[EnvBase]) -> Any:
        raise NotImplementedError

    def load(self, saved: object, envs: Sequence[EnvBase]) -> list[EnvBase]:
        """The envs that were saved. They take the place of `envs`, and may be the same objects."""
        raise NotImplementedError

    def is_unchanged(self) -> bool:
        """Whether the state outside the envs is as the workers know it."""
        return True

    def as_before(self) -> contextlib.AbstractContextManager[object]:
        """A block in which that state is as the workers know it."""
        return contextlib.nullcontext()


class ByReplay(Transfer):
    """For simulators whose `state_dict` is known to be complete: they play their episode again."""

    def __init__(self, make: Callable[[], EnvBase]) -> None:
        self.make = make

    def arrive(self, count: int) -> list[EnvBase]:
        return [in_place(self.make()) for _ in range(count)]

    def save(self, envs: Sequence[EnvBase]) -> Any:
        return [env.state_dict() for env in envs]

    def load(self, saved: Any, envs: Sequence[EnvBase]) -> list[EnvBase]:
        for env, state in zip(envs, saved, strict=True):
            env.load_state_dict(state)
            if not env._restored:
                raise NotTransferableError("its episode could not be played again")
        return list(envs)


class ByValue(Transfer):
    """For any other env: its objects are copied, apart from those that it shares.

    Shared are the user's classes and functions, and whatever several envs refer to. Each process
    keeps one copy of those, so they must not change. Make this object after the first env, and
    call `check_made` after the last.
    """

    guard_seconds = 40e-6
    _generators: list[Any] | None = None  # in a worker, their states when it started

    def __init__(self, factory: object, first: EnvBase) -> None:
        code = [x for x in reachable(first).values() if isinstance(x, type)]
        constructors = [vars(base).get("__init__") for kind in code for base in kind.__mro__]
        self._guards = _SharedState([factory, *code, *constructors])
        self.shared: list[object] = []

    def check_made(self) -> None:
        if not self._guards.untouched():  # other code may now hold a part of an env
            raise NotTransferableError("making an env changes state outside it")

    def prepare(self, envs: Sequence[EnvBase]) -> None:
        self.shared = shared_objects(envs)
        self._guards = _SharedState([self.shared])
        self.save(envs[-1:])

    def __getstate__(self) -> State:
        return {"shared": self.shared, "values": self._values_in_code()}

    def __setstate__(self, state: State) -> None:
        self.shared = state["shared"]
        self._guards = _SharedState([self.shared])
        if self._values_in_code() != state["values"]:
            raise NotTransferableError("a global or a class has other values in a new process")

    def _values_in_code(self) -> list[object]:
        """A worker imports modules anew, without what the script has since set in them."""
        return [_plain_values(_SharedState([x])) for x in self.shared if isinstance(x, CODE)]

    def arrive(self, count: int) -> list[EnvBase]:
        self._generators = self._random_states()
        return []

    def save(self, envs: Sequence[EnvBase]) -> Any:
        return dumps(list(envs), self.shared)

    def load(self, saved: Any, envs: Sequence[EnvBase]) -> list[EnvBase]:
        return loads(saved, self.shared)

    def is_unchanged(self) -> bool:
        # In the main process the policy and the first envs may draw numbers, in the usual order.
        before = self._generators
        return self._guards.untouched() and (before is None or before == self._random_states())

    @contextlib.contextmanager
    def as_before(self) -> Iterator[None]:
        if self._guards.untouched():
            yield
            return
        present = _SharedState([self.shared])
        self._guards.restore()
        try:
            yield
        finally:
            present.restore()

    def _random_states(self) -> list[object]:
        states = self._guards.random_states()
        return [torch.get_rng_state().numpy().tobytes(), *map(comparable, states)]


class _SharedState(Guards):
    """A snapshot of what envs share, and of all that it leads to outside the libraries."""

    def _visit(self, thing: object) -> Iterable[object]:
        if is_library_code(thing):
            return ()
        found = list(super()._visit(thing))
        if any(isinstance(x, torch.Tensor | torch.Generator) for x in found):
            raise NotTransferableError("the envs share a tensor, whose changes cannot be seen")
        return found


def _plain_values(guards: Guards) -> object:
    """The numbers and strings in a snapshot. Sorted, since a copied class has another order."""
    kinds = (int, float, complex, str, bytes, np.generic, type(None))
    values = [repr(x) for x in guards._values if isinstance(x, kinds)]
    return sorted(values), sorted(array.tobytes() for _, array in guards._arrays)
