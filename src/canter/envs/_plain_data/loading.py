"""Putting saved trees back into objects."""

import copy
import enum
import random
from collections import Counter, OrderedDict, deque
from collections.abc import Mapping, MutableMapping
from pathlib import Path
from types import MemberDescriptorType
from typing import Any

import gymnasium
import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor, nn

from canter.envs._plain_data.objects import (
    Node,
    Objects,
    as_array,
    checksum_of,
    digest_of,
    item_route,
)

_GENERATORS = {"MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"}


class LostError(Exception):
    """A value cannot be put back. The message is its route, or empty if that does not matter."""


_ABSENT: Any = object()
_CONTAINERS: dict[str, type] = {
    x.__name__: x for x in (list, tuple, set, frozenset, deque, bytearray, dict)
}
_CONTAINERS |= {x.__name__: x for x in (OrderedDict, Counter)}


class Loader:
    def __init__(self, data: Objects) -> None:
        self.data, self.classes = data, data.classes()
        self.made = dict(zip(data.routes, data.roots, strict=True))
        self.lost: list[str] = []

    def fill(self, thing: object, node: Node, route: str) -> None:
        present = self.data.attributes(thing)
        for name, saved in node["attributes"].items():
            place = f"{route}.{name}"
            first = self.data.first.get(place, _ABSENT)
            # A path, a switch or a class's constant that never changed is the new env's to choose.
            is_setting = _is_setting(saved) or _is_setting(first) or name.startswith("type.")
            if name in node["unchanged"] and (is_setting or not self.data.keeps_unchanged_numbers):
                if first is not _ABSENT:
                    _set(thing, name, first)
                continue
            try:
                value = self.value(saved, present.get(name, _ABSENT), place)
            except LostError as error:
                self.lost += [str(error)] if str(error) else []
                continue
            if value is not present.get(name, _ABSENT):
                _set(thing, name, value)
        for name in present.keys() - node["attributes"].keys():
            if f"{route}.{name}" not in self.data.first:  # a newer version of the class may add one
                getattr(thing, "__dict__", {}).pop(name, None)

    def value(self, node: Node, present: Any, route: str) -> Any:
        """The saved value, in place of `present`."""
        if not isinstance(node, Mapping):
            return node
        first = self.data.first.get(route) if node.get("first") else None
        match node["kind"]:
            case "same" if node["route"] in self.made:
                return self.made[node["route"]]
            case "method" if callable(
                method := getattr(self.made.get(node["route"]), node["name"], None)
            ) and not node["name"].startswith("__"):
                return method
            case "code" if getattr(present, "__qualname__", None) == node["name"]:
                return present
            case "idle":
                if present is _ABSENT or present is None:
                    raise LostError
                return present
            case "other" if node["digest"] is not None and node["digest"] == digest_of(present):
                return present
            case "unchanged" if (
                isinstance(first, np.ndarray | Tensor)
                and checksum_of(as_array(first)) == node["checksum"]
            ):
                out = first
            case "scalar":
                return np.array(node["value"], node["dtype"])[()]
            case "path":
                return Path(node["value"])
            case "bytes":
                return bytes.fromhex(node["value"])
            case "complex":
                return complex(*node["value"])
            case "enum" if issubclass(kind := self._class(node, present, route), enum.Enum):
                return kind[node["name"]]
            case "array" | "tensor":
                out = _array(node, first)
            case "numpy" | "legacy" | "torch" | "python":
                out = _generator(node, first, route)
            case "items":
                out = self._items(node, present, first, route)
            case "dict":
                out = self._dict(node, present, first, route)
            case "object":
                out = self._object(node, present, first, route)
            case _:
                raise LostError(route)
        self.made[route] = out
        return out

    def _class(self, node: Node, present: object, route: str) -> Any:
        if type(present).__name__ == node["class"]:
            return type(present)
        if (kind := (self.classes | _CONTAINERS).get(node["class"])) is None:
            raise LostError(route)
        return kind

    def _items(self, node: Node, present: object, first: Any, route: str) -> Any:
        kind = self._class(node, present if first is None else first, route)
        old = list(present) if isinstance(present, list | tuple | deque) else []
        items = [
            self.value(item, old[index] if index < len(old) else _ABSENT, f"{route}[{index}]")
            for index, item in enumerate(node["items"])
        ]
        if type(first) is kind:
            first.clear()
            (first.update if isinstance(first, set) else first.extend)(items)
            return first
        if kind is deque:
            return deque(items, node["maxlen"])
        if kind in _CONTAINERS.values():
            return kind(items)
        if not issubclass(kind, tuple):
            raise LostError(route)
        return tuple.__new__(kind, items)

    def _dict(self, node: Node, present: Any, first: object, route: str) -> Any:
        old, items = dict(present.items()) if isinstance(present, Mapping) else {}, {}
        for index, (key, item) in enumerate(node["items"]):
            key = self.value(key, _ABSENT, f"{route}.keys()[{index}]")
            items[key] = self.value(item, old.get(key, _ABSENT), item_route(route, key, index))
        if node["size"] is not None:
            return TensorDict(items, node["size"])
        out: MutableMapping[Any, Any]
        if isinstance(first, dict):
            out = first
        elif type(present).__name__ == node["class"]:
            out = copy.copy(present)  # which keeps a defaultdict's factory
        elif node["class"] in _CONTAINERS:
            out = _CONTAINERS[node["class"]]()
        else:
            raise LostError(route)
        out.clear()
        for key, item in items.items():
            out[key] = item
        return out

    def _object(self, node: Node, present: object, first: Any, route: str) -> Any:
        out = first if type(first).__name__ == node["class"] else None
        if out is None:
            kind = self._class(node, present, route)
            if not self.data.opens(kind):
                raise LostError(route)
            # What an episode that was played again has made may hold more than plain data.
            taken = [*self.made.values(), self.data.first.get(route)]
            if type(present) is kind and not any(present is x for x in taken):
                out = present
            elif issubclass(kind, nn.Module | gymnasium.Space):
                raise LostError(route)
            else:
                out = kind.__new__(kind)
        self.made[route] = out
        self.fill(out, node, route)
        return out


def _set(thing: object, name: str, value: object) -> None:
    if name.startswith("type."):
        name = name.removeprefix("type.")
        if owners := [kind for kind in type(thing).__mro__ if name in vars(kind)]:
            setattr(owners[0], name, value)
    elif isinstance(getattr(type(thing), name, None), MemberDescriptorType):
        object.__setattr__(thing, name, value)
    else:
        vars(thing)[name] = value


def _array(node: Node, first: object) -> np.ndarray | Tensor:
    if node["kind"] == "tensor":
        value = node["value"]
        if isinstance(first, Tensor) and (first.shape, first.dtype) == (value.shape, value.dtype):
            if not torch.equal(first.cpu(), value):
                first.detach().copy_(value)
            return first
        return value.to(node["device"], copy=True)
    array = node["bytes"].numpy(force=True).view(node["dtype"]).reshape(node["shape"]).copy()
    if isinstance(first, np.ndarray) and (first.shape, first.dtype) == (array.shape, array.dtype):
        if first.tobytes() == array.tobytes():
            return first
        if first.flags.writeable:
            first[...] = array
            return first
    return array


def _generator(node: Node, first: Any, route: str) -> Any:
    kind, state = node["kind"], node["state"]
    if kind == "torch":
        is_same = isinstance(first, torch.Generator)
        return (first if is_same else torch.Generator(node["device"])).set_state(state)
    if kind == "python":
        out = first if isinstance(first, random.Random) else random.Random(0)
        out.setstate((state[0], tuple(state[1]), state[2]))
        return out
    if state["bit_generator"] not in _GENERATORS:
        raise LostError(route)
    bits = getattr(np.random, state["bit_generator"])(0)
    if kind == "legacy":
        legacy = first if isinstance(first, np.random.RandomState) else np.random.RandomState(bits)
        legacy.set_state(state)
        return legacy
    is_same = isinstance(first, np.random.Generator) and type(first.bit_generator) is type(bits)
    modern = first if is_same else np.random.Generator(bits)
    modern.bit_generator.state = state
    return modern


def _is_setting(value: object) -> bool:
    return value is None or type(value) in (bool, str)
