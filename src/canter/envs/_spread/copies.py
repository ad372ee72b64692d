"""Pickles of running envs that are exact, or refused. They pass only between live processes."""

import collections
import enum
import io
import pickle
import sys
import warnings
from collections.abc import Sequence
from types import CellType, FunctionType, ModuleType
from typing import Any

import numpy as np
from gymnasium.utils import EzPickle
from torch import Tensor, nn

from canter.data.specs import TensorSpec

CODE = (type, FunctionType, ModuleType)
# Their objects pickle whole, and their classes and functions hold no state that an env changes.
_LIBRARIES = {"canter", "gymnasium", "mujoco", "numpy", "tensordict", "torch"}
_LIBRARIES |= sys.stdlib_module_names - {"__main__"}
_IMMUTABLE = (int, float, complex, str, bytes, tuple, type(None), np.generic, np.dtype, enum.Enum)
_PICKLE_HOOKS = ("__getstate__", "__setstate__", "__reduce__", "__reduce_ex__", "__del__")


class NotTransferableError(Exception):
    """An env might not behave the same in another process."""


def is_library_code(thing: object) -> bool:
    if not isinstance(thing, CODE):
        return False
    name = thing.__name__ if isinstance(thing, ModuleType) else thing.__module__
    return (name or "builtins").partition(".")[0] in _LIBRARIES


def reachable(root: object) -> dict[int, Any]:
    """By id, the mutable objects that a pickle of `root` would hold, and the user's code in it."""
    survey = _Survey()
    survey.dump(root)
    return survey.found


def shared_objects(envs: Sequence[object]) -> list[Any]:
    """What is no one env's own: code, and whatever several of them refer to."""
    found = [reachable(env) for env in envs]
    counts = collections.Counter(key for own in found for key in own)
    shared: dict[int, object] = {}
    templates: dict[int, object] = {}
    for key, thing in {key: thing for own in found for key, thing in own.items()}.items():
        if not _is_local(thing):
            if counts[key] > 1 or isinstance(thing, CODE):
                shared[key] = thing
        elif counts[key] > 1 or any(counts[id(cell)] > 1 for cell in thing.__closure__ or ()):
            shared |= reachable(thing)
        else:
            empty = [CellType() for _ in thing.__closure__ or ()]
            templates[id(thing.__code__)] = _closure(thing, *empty)
    # A shared cell is reached through its function, and cannot be sent on its own.
    return [x for x in shared.values() if type(x) is not CellType] + list(templates.values())


def dumps(envs: object, shared: Sequence[object]) -> bytes:
    """A pickle that names the `shared` objects by their places."""
    pickler = _ExactPickler(file := io.BytesIO(), shared)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        pickler.dump(envs)
    pickler.check_overlap()
    return file.getvalue()


def loads(data: bytes, shared: Sequence[object]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: Any) -> object:
            return shared[place]

    return Unpickler(io.BytesIO(data)).load()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, 4)  # from protocol 5 on, a loaded array is a view

    def template(self, function: FunctionType) -> object:
        """A shared function with the same code and globals."""
        return None

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, EzPickle):  # it would make a new env, without the state of this one
            return _blank, (type(thing),), vars(thing), None, None, _set_attributes
        if type(thing) is CellType:
            return _cell, (), {"cell_contents": thing.cell_contents}, None, None, _set_slots
        if _is_local(thing):
            slots = {n: getattr(thing, n) for n in ("__defaults__", "__kwdefaults__", "__dict__")}
            parts = (self.template(thing), *(thing.__closure__ or ()))
            return _closure, parts, slots, None, None, _set_slots
        return NotImplemented


class _Survey(_Pickler):
    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.found: dict[int, Any] = {}

    def persistent_id(self, thing: object) -> object:
        is_code = isinstance(thing, CODE) and not _is_local(thing)
        if not isinstance(thing, _IMMUTABLE) and not (is_code and is_library_code(thing)):
            self.found[id(thing)] = thing
        return 0 if is_code or isinstance(thing, np.ndarray | Tensor) else None


class _ExactPickler(_Pickler):
    """Refuses the objects whose copy might behave otherwise."""

    def __init__(self, file: io.BytesIO, shared: Sequence[Any]) -> None:
        super().__init__(file)
        self.places = {id(thing): index for index, thing in enumerate(shared)}
        self.templates = {id(x.__code__): x for x in shared if _is_local(x)}
        self.seen: dict[int, Any] = {}
        self.spans: list[tuple[int, int]] = []  # the memory of each array and tensor

    def template(self, function: FunctionType) -> object:
        if id(function.__code__) not in self.templates:
            raise NotTransferableError(f"it has made a new function, {function.__qualname__}")
        return self.templates[id(function.__code__)]

    def persistent_id(self, thing: object) -> object:
        if (place := self.places.get(id(thing))) is not None:
            return place
        if not isinstance(thing, _IMMUTABLE + CODE) and id(thing) not in self.seen:
            self.seen[id(thing)] = thing
            self._check(thing)
        return None

    def _check(self, thing: object) -> None:
        if isinstance(thing, np.ndarray):
            owner = thing
            while isinstance(owner, np.ndarray) and owner.base is not None:
                owner = owner.base
            if not thing.flags.forc or not isinstance(owner, np.ndarray | bytes):
                raise NotTransferableError("it keeps a view of other memory")
            self.spans.append((thing.ctypes.data, thing.nbytes))
        elif isinstance(thing, Tensor):
            if not thing.is_cpu:
                raise NotTransferableError("it keeps a tensor on another device")
            storage = thing.untyped_storage()
            self.spans.append((storage.data_ptr(), storage.nbytes()))
        elif isinstance(thing, set):
            raise NotTransferableError("it keeps a set, whose order a copy loses")
        elif isinstance(thing, TensorSpec):  # their bounds are views, and nothing writes to them
            self.seen |= reachable(thing)
        elif isinstance(thing, nn.Module):  # torch's own set of names, whose order is of no use
            names = vars(thing).get("_non_persistent_buffers_set")
            self.seen[id(names)] = names
        for kind in type(thing).__mro__:
            if not is_library_code(kind) and any(hook in vars(kind) for hook in _PICKLE_HOOKS):
                raise NotTransferableError(f"a copy of a {kind.__name__} may be incomplete")

    def check_overlap(self) -> None:
        end = 0
        for start, size in sorted(span for span in self.spans if span[1]):
            if start < end:
                raise NotTransferableError("it keeps two views of the same memory")
            end = start + size


def _is_local(thing: object) -> bool:
    """Whether it is a function that no import leads to, such as a lambda."""
    return isinstance(thing, FunctionType) and "<" in thing.__qualname__


def _closure(template: FunctionType, *cells: CellType) -> FunctionType:
    function = FunctionType(template.__code__, template.__globals__, closure=cells)
    function.__qualname__, function.__module__ = template.__qualname__, template.__module__
    return function


def _blank(kind: type) -> object:
    return object.__new__(kind)


def _cell() -> CellType:
    return CellType()


def _set_attributes(thing: object, attributes: dict[str, object]) -> None:
    vars(thing).update(attributes)


def _set_slots(thing: object, slots: dict[str, object]) -> None:
    for name, value in slots.items():
        setattr(thing, name, value)
