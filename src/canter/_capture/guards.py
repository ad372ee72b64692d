"""The Python state behind a step. A graph freezes it, so any change must be noticed."""

import copyreg
import ctypes
import dis
import functools
import gc
import io
import os
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import chain
from multiprocessing.sharedctypes import SynchronizedBase
from operator import is_
from typing import Any

import numpy as np
from torch import Tensor, nn

from canter._capture.tracing import CannotCapture

_PLAIN = (int, float, complex, str, bytes, np.generic, type(None))
_LIBRARIES = {*sys.stdlib_module_names, "torch", "tensordict", "numpy", "canter"} - {"__main__"}
_OPAQUE = (*_PLAIN, Tensor, types.ModuleType, types.BuiltinFunctionType)
_MAX_OBJECTS = 200_000
_MAX_ARRAY_BYTES = 2**20  # they are compared at every call
_UNSET = object()


class _Slots:
    """Chosen names of a namespace, as a live sequence of their values."""

    def __init__(
        self, names: Iterable[object], space: Any, put: Callable[[Any, object], object]
    ) -> None:
        self.names, self.get, self.put = list(names), space, put

    def __iter__(self) -> Iterator[Any]:
        return map(self.get, self.names)


class _Values:
    """A dict as a live sequence of its values."""

    def __init__(self, owner: dict[object, Any]) -> None:
        self.owner = owner

    def __iter__(self) -> Iterator[Any]:
        return iter(self.owner.values())


class _Unchanged:
    """Tells whether every slot still holds the very same object. This is the quick check."""

    def __init__(
        self, views: list[Iterable[object]], arrays: list[tuple[np.ndarray, np.ndarray]]
    ) -> None:
        self._empty: list[Iterable[object]] = []
        self._filled: list[Iterable[object]] = []
        self._slots: list[Iterable[object]] = []
        for view in views:
            owner = view.owner if isinstance(view, _Values) else view
            if isinstance(owner, dict | list | set | deque) and not owner:
                self._empty.append(owner)
            # In some versions of Python, an instance's dict hides its values from the collector.
            elif isinstance(owner, dict | list) and len(gc.get_referents(owner)) == len(owner):
                self._filled.append(owner)
            elif not isinstance(owner, tuple | frozenset):
                self._slots.append(view)
        self._arrays, self._before = arrays, self._contents()

    def _contents(self) -> list[object]:
        """The garbage collector lists what containers hold several times as fast as Python can."""
        return [*gc.get_referents(*self._filled), *chain.from_iterable(self._slots)]

    def __call__(self) -> bool:
        now = self._contents()
        return (
            len(now) == len(self._before)
            and all(map(is_, now, self._before))
            and not any(self._empty)
            and all(array.tobytes() == then.tobytes() for array, then in self._arrays)
        )


class Guards:
    """A snapshot of what `roots` lead to: attributes, containers, closures and named globals."""

    def __init__(self, roots: Iterable[object]) -> None:
        self._views: list[Iterable[Any]] = []
        self._undo: list[Callable[[], object]] = []
        self._arrays: list[tuple[np.ndarray, np.ndarray]] = []
        self._generators: list[object] = [random, np.random]
        self._users_views: list[Iterable[object]] = []  # those that users' code leads to
        seen: dict[int, object] = {}
        queue = deque((root, False) for root in roots)
        while queue:
            thing, is_users = queue.popleft()
            if not isinstance(thing, _OPAQUE) and id(thing) not in seen:
                seen[id(thing)], known = thing, len(self._views)
                kind = thing if isinstance(thing, type | types.FunctionType) else type(thing)
                is_users = not _is_library(kind) or (is_users and not isinstance(thing, nn.Module))
                queue.extend((inner, is_users) for inner in self._visit(thing))
                self._users_views += self._views[known:] if is_users else ()
            if len(seen) > _MAX_OBJECTS:
                raise CannotCapture(f"it refers to more than {_MAX_OBJECTS:,} Python objects")
        self._values = list(chain.from_iterable(self._views))
        self.has_users_state = bool(self._users_views or self._arrays)
        self.untouched = _Unchanged(self._views, self._arrays)
        # The few slots in users' code, which their simulator may change between two steps.
        self.users_state_untouched = _Unchanged(self._users_views, self._arrays)

    def numbers(self) -> Hashable:
        """The plain values in the snapshot, apart from switches such as `training`."""
        plain = tuple(
            repr(x) for x in self._values if isinstance(x, _PLAIN) and type(x) is not bool
        )
        return plain, tuple(then.tobytes() for _, then in self._arrays)

    def fingerprint(self) -> Hashable:
        containers = (list, dict, set, tuple)  # known by their contents, which are in the snapshot
        others = (x for x in self._values if type(x) is bool or not isinstance(x, _PLAIN))
        return self.numbers(), tuple(_identity(x, containers) for x in others)

    def random_states(self) -> list[object]:
        """The states of Python's and numpy's generators, the global ones and those in reach."""
        return [_state_of(generator)[0]() for generator in self._generators]

    def has_random_states(self, states: list[object]) -> bool:
        return [*map(comparable, self.random_states())] == [*map(comparable, states)]

    def set_random_states(self, states: list[object]) -> None:
        for generator, state in zip(self._generators, states, strict=True):
            _state_of(generator)[1](state)

    def restore(self) -> None:
        for undo in self._undo:
            undo()
        for now, then in self._arrays:
            if now.flags.writeable:
                now[...] = then

    def _visit(self, thing: Any) -> Iterable[object]:
        """Guard `thing`, and return what it leads to."""
        if isinstance(thing, dict):
            saved = dict(thing)
            self._views.append(_Values(thing))
            self._undo.append(lambda: (thing.clear(), thing.update(saved)))
            return saved.values()
        if isinstance(thing, list | set | deque):
            items = list(thing)
            refill = thing.update if isinstance(thing, set) else thing.extend
            self._views.append(thing)
            self._undo.append(lambda: (thing.clear(), refill(items)))
            return items
        if isinstance(thing, tuple | frozenset):
            self._views.append(thing)
            return thing
        if isinstance(thing, SynchronizedBase):  # a multiprocessing.Value or Array
            return (thing.get_obj(),)
        if isinstance(thing, ctypes._SimpleCData | ctypes.Array | ctypes.Structure):
            thing = np.ctypeslib.as_array(
                (ctypes.c_uint8 * ctypes.sizeof(thing)).from_buffer(thing)
            )
        if isinstance(thing, np.ndarray):
            if thing.nbytes + sum(array.nbytes for array, _ in self._arrays) > _MAX_ARRAY_BYTES:
                raise CannotCapture("it refers to over 1 MiB of numpy arrays, too much to guards")
            self._arrays.append((thing, thing.copy()))
            return ()
        if type(thing) in (random.Random, np.random.RandomState, np.random.Generator):
            self._generators.append(thing)
            return ()
        if isinstance(thing, Iterator) and not isinstance(thing, io.IOBase):
            raise CannotCapture("it refers to an iterator, whose position cannot be watched")
        if isinstance(thing, types.MethodType):
            return thing.__self__, thing.__func__
        if isinstance(thing, functools.partial):
            return thing.func, thing.args, thing.keywords
        if isinstance(thing, property):
            return (thing.fget,)
        if isinstance(thing, types.FunctionType):
            return self._visit_function(thing)
        if isinstance(thing, type):
            if _is_library(thing):
                return ()
            names = [name for name in vars(thing) if name == "__call__" or name[:2] != "__"]
            slots = _Slots(names, vars(thing).get, functools.partial(setattr, thing))
            return (*self._add(slots), *thing.__bases__)
        return self._visit_object(thing)

    def _visit_object(self, thing: object) -> Iterable[Any]:
        space = getattr(thing, "__dict__", None)
        if not _is_library(type(thing)) and (slots := copyreg._slotnames(type(thing))):  # type: ignore[attr-defined]
            named = _Slots(
                slots,
                lambda name: getattr(thing, name, _UNSET),
                functools.partial(object.__setattr__, thing),
            )
            return (*self._add(named), space, type(thing))
        library = type(thing).__module__.partition(".")[0]
        if not isinstance(space, dict) or (
            library in sys.stdlib_module_names and library not in ("types", "argparse", "__main__")
        ):
            return ()
        if skipped := getattr(type(thing), "_unguarded", None):
            names = [name for name in space if name not in skipped]
            return (*self._add(_Slots(names, space.get, space.__setitem__)), type(thing))
        return space, type(thing)

    def _visit_function(self, function: types.FunctionType) -> Iterable[object]:
        if _is_library(function):
            return (getattr(function, "__wrapped__", None),)
        space = function.__globals__
        named = _Slots(
            _names_of(function.__code__, "LOAD_GLOBAL", "STORE_GLOBAL"),
            space.get,
            space.__setitem__,
        )
        cells = _Slots(function.__closure__ or (), _content, _set_content)
        found = [*self._add(named), *self._add(cells), function.__defaults__, vars(function)]
        # Of a user's module, such as one of settings, it can read only the names that it mentions.
        modules: list[Any] = []
        for thing in found:
            if (
                isinstance(thing, types.ModuleType)
                and thing not in modules
                and not _is_library_module(thing)
            ):
                modules.append(thing)
                own = vars(thing)
                names = [
                    name
                    for name in _names_of(
                        function.__code__, "LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"
                    )
                    if name in own
                ]
                found += self._add(_Slots(names, own.get, own.__setitem__))
        return found

    def _add(self, slots: _Slots) -> list[object]:
        saved = list(slots)
        if saved:
            self._views.append(slots)

        def undo() -> None:
            for name, now, then in zip(slots.names, slots, saved, strict=True):
                if now is not then:
                    slots.put(name, then)

        self._undo.append(undo)
        return saved


def environment() -> dict[object, Any]:
    """The environment variables as stored: decoding them takes longer than a small step."""
    return os.environ._data  # type: ignore[attr-defined]


def comparable(state: Any) -> Any:
    """A generator's state with bytes for its arrays."""
    if isinstance(state, np.ndarray):
        return state.tobytes()
    if isinstance(state, dict):
        return [comparable(part) for part in state.values()]
    is_long = not isinstance(state, tuple) or len(state) > 8  # Python's 625 words are plain
    return state if is_long else [comparable(part) for part in state]


def _identity(thing: Any, containers: tuple[type, ...]) -> object:
    return (type(thing), len(thing)) if type(thing) in containers else id(thing)


def _is_library(thing: object) -> bool:
    return (getattr(thing, "__module__", None) or "builtins").partition(".")[0] in _LIBRARIES


def _is_library_module(module: types.ModuleType) -> bool:
    return module.__name__.partition(".")[0] in _LIBRARIES


def _state_of(generator: Any) -> tuple[Callable[[], Any], Callable[[Any], object]]:
    """The functions that read and set a generator's state."""
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return lambda: bits.state, functools.partial(setattr, bits, "state")
    if hasattr(generator, "getstate"):
        return generator.getstate, generator.setstate
    return generator.get_state, generator.set_state


@functools.lru_cache(maxsize=1024)
def _names_of(code: types.CodeType, *operations: str) -> tuple[str, ...]:
    names = {op.argval for op in dis.get_instructions(code) if op.opname in operations}
    inner = (_names_of(x, *operations) for x in code.co_consts if isinstance(x, types.CodeType))
    return tuple(sorted(names.union(*inner)))


def _content(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNSET


def _set_content(cell: types.CellType, value: object) -> None:
    cell.cell_contents = value
