"""The Python state behind a step. A graph freezes it, so any change must be noticed."""

import dis
import functools
import sys
import types
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import chain
from operator import is_
from typing import Any

import numpy as np
from torch import Tensor

from canter._capture.tracing import CannotCapture

_PLAIN = (int, float, complex, str, bytes, np.generic, type(None))
_LIBRARIES = {*sys.stdlib_module_names, "torch", "tensordict", "numpy", "canter"} - {"__main__"}
_OPAQUE = (*_PLAIN, Tensor, types.ModuleType, types.BuiltinFunctionType)
_MAX_OBJECTS = 200_000
_UNSET = object()


class _Slots:
    """Chosen names of a namespace, as a live sequence of their values."""

    def __init__(self, names: Iterable[Any], space: Any, put: Callable[[Any, Any], Any]) -> None:
        self.names, self.get, self.put = list(names), space, put

    def __iter__(self) -> Iterator[Any]:
        return map(self.get, self.names)


class Watch:
    """A snapshot of what `roots` lead to: attributes, containers, closures and named globals."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self._views: list[Iterable[Any]] = []
        self._undo: list[Callable[[], Any]] = []
        self._arrays: list[tuple[np.ndarray, np.ndarray]] = []
        seen: dict[int, Any] = {}
        queue = deque(roots)
        while queue:
            thing = queue.popleft()
            if not isinstance(thing, _OPAQUE) and id(thing) not in seen:
                seen[id(thing)] = thing
                queue.extend(self._visit(thing))
            if len(seen) > _MAX_OBJECTS:
                raise CannotCapture(f"it refers to more than {_MAX_OBJECTS:,} Python objects")
        self._values = list(chain.from_iterable(self._views))

    def untouched(self) -> bool:
        """Whether every slot still holds the very same object. This is the quick check."""
        values = list(chain.from_iterable(self._views))
        return (
            len(values) == len(self._values)
            and all(map(is_, values, self._values))
            and all(now.tobytes() == then.tobytes() for now, then in self._arrays)
        )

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

    def restore(self) -> None:
        for undo in self._undo:
            undo()
        for now, then in self._arrays:
            if now.flags.writeable:
                now[...] = then

    def _visit(self, thing: Any) -> Iterable[Any]:
        """Watch `thing`, and return what it leads to."""
        if isinstance(thing, dict):
            saved = dict(thing)
            self._views.append(thing.values())
            self._undo.append(lambda: (thing.clear(), thing.update(saved)))  # type: ignore[func-returns-value]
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
        if isinstance(thing, np.ndarray):
            self._arrays.append((thing, thing.copy()))
            return ()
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

    def _visit_object(self, thing: Any) -> Iterable[Any]:
        space = getattr(thing, "__dict__", None)
        library = type(thing).__module__.partition(".")[0]
        if not isinstance(space, dict) or (
            library in sys.stdlib_module_names and library not in ("types", "argparse", "__main__")
        ):
            return ()
        if skipped := getattr(type(thing), "_unwatched", None):
            names = [name for name in space if name not in skipped]
            return (*self._add(_Slots(names, space.get, space.__setitem__)), type(thing))
        return space, type(thing)

    def _visit_function(self, function: types.FunctionType) -> Iterable[Any]:
        if _is_library(function):
            return (getattr(function, "__wrapped__", None),)
        space = function.__globals__
        named = _Slots(_globals_of(function.__code__), space.get, space.__setitem__)
        cells = _Slots(function.__closure__ or (), _content, _set_content)
        return (*self._add(named), *self._add(cells), function.__defaults__, vars(function))

    def _add(self, slots: _Slots) -> list[Any]:
        saved = list(slots)
        if saved:
            self._views.append(slots)

        def undo() -> None:
            for name, now, then in zip(slots.names, slots, saved, strict=True):
                if now is not then:
                    slots.put(name, then)

        self._undo.append(undo)
        return saved


def _identity(thing: Any, containers: tuple[type, ...]) -> Any:
    return (type(thing), len(thing)) if type(thing) in containers else id(thing)


def _is_library(thing: Any) -> bool:
    return (getattr(thing, "__module__", None) or "builtins").partition(".")[0] in _LIBRARIES


@functools.lru_cache(maxsize=1024)
def _globals_of(code: types.CodeType) -> tuple[str, ...]:
    names = {op.argval for op in dis.get_instructions(code) if op.opname.endswith("_GLOBAL")}
    inner = (_globals_of(x) for x in code.co_consts if isinstance(x, types.CodeType))
    return tuple(sorted(names.union(*inner)))


def _content(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNSET


def _set_content(cell: types.CellType, value: Any) -> None:
    cell.cell_contents = value
