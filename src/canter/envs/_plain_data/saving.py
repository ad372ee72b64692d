"""Objects as trees of tensors and plain values."""

import enum
import random
from collections import deque
from collections.abc import Sequence
from pathlib import PurePath
from types import MethodType
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from canter.envs._plain_data.objects import (
    ATOMS,
    IDLE,
    SIMULATORS,
    Node,
    Objects,
    as_array,
    checksum_of,
    digest_of,
    item_route,
    package_of,
    plain_random,
)

_LARGE = 2**20  # bytes; of an array this large that never changes, only a checksum is saved
_MAX_ITEMS, _MAX_DEPTH = 2**20, 64


class Saver:
    def __init__(self, data: Objects, is_first: bool = False, with_digests: bool = False) -> None:
        self.data, self.is_first, self.with_digests = data, is_first, with_digests
        self.seen: dict[int, tuple[str, Any]] = {}  # each object is held, so that its id lasts
        self.is_whole, self.simulated, self.depth = True, False, 0

    def roots(self, chosen: Sequence[object]) -> list[Node]:
        """A node for each root, or None if it is not among the `chosen`."""
        pairs, ids = list(zip(self.data.routes, self.data.roots, strict=True)), set(map(id, chosen))
        self.seen |= {id(root): (route, root) for route, root in pairs}
        return [self._object(root, route) if id(root) in ids else None for route, root in pairs]

    def node(self, thing: object, route: str) -> Node:
        if type(thing) in ATOMS:
            return thing
        if isinstance(thing, np.generic) and thing.dtype.kind in "biufU":
            return {"kind": "scalar", "dtype": thing.dtype.str, "value": thing.item()}
        if isinstance(thing, MethodType) and id(thing.__self__) in self.seen:
            owner, name = self.seen[id(thing.__self__)][0], thing.__name__
            return {"kind": "method", "route": owner, "name": name}
        if isinstance(thing, IDLE) and hasattr(thing, "__qualname__"):
            return {"kind": "code", "name": thing.__qualname__}
        if self.data.is_idle(thing):
            return {"kind": "idle"}
        if id(thing) in self.seen:
            return {"kind": "same", "route": self.seen[id(thing)][0]}
        is_value = isinstance(thing, tuple | frozenset | bytes | complex | enum.Enum | PurePath)
        if not is_value:
            self.seen[id(thing)] = route, thing
        self.depth += 1
        node = self._mutable(thing, route) if not is_value else self._value(thing, route)
        self.depth -= 1
        if node is None:
            self.seen.pop(id(thing), None)
            return self._other(thing)
        if not is_value and self.is_first:
            self.data.first[route] = thing
        # A worker that has been lent an env has its own import of the env's class.
        return node | {"first": self.data.first.get(route) is thing or ".type." in route}

    def _value(self, thing: object, route: str) -> Node:
        if isinstance(thing, enum.Enum):
            return {"kind": "enum", "class": type(thing).__name__, "name": thing.name}
        if isinstance(thing, PurePath):
            return {"kind": "path", "value": str(thing)}
        if isinstance(thing, bytes):
            return {"kind": "bytes", "value": thing.hex()}
        if isinstance(thing, complex):
            return {"kind": "complex", "value": [thing.real, thing.imag]}
        return self._items(thing, route)

    def _mutable(self, thing: object, route: str) -> Node:
        if self.depth > _MAX_DEPTH:
            return None
        if isinstance(thing, np.ndarray | Tensor):
            return self._array(thing, route)
        if isinstance(thing, list | deque | set | bytearray):
            return self._items(thing, route)
        if isinstance(thing, dict | TensorDict):
            pairs = [
                [
                    self.node(key, f"{route}.keys()[{index}]"),
                    self.node(x, item_route(route, key, index)),
                ]
                for index, (key, x) in enumerate(thing.items())
            ]
            size = list(thing.batch_size) if isinstance(thing, TensorDict) else None
            return {"kind": "dict", "class": type(thing).__name__, "items": pairs, "size": size}
        if isinstance(thing, np.random.Generator):
            return {"kind": "numpy", "state": plain_random(thing.bit_generator.state)}
        if isinstance(thing, np.random.RandomState):
            return {"kind": "legacy", "state": plain_random(thing.get_state(legacy=False))}
        if isinstance(thing, torch.Generator):
            return {"kind": "torch", "state": thing.get_state(), "device": str(thing.device)}
        if type(thing) is random.Random:
            return {"kind": "python", "state": thing.getstate()}
        return self._object(thing, route) if self.data.opens(type(thing)) else None

    def _items(self, thing: Any, route: str) -> Node:
        if len(thing) > _MAX_ITEMS:
            return None
        items = list(thing)
        if not ATOMS.issuperset(map(type, items)):
            items = [self.node(item, f"{route}[{index}]") for index, item in enumerate(items)]
        limit = getattr(thing, "maxlen", None)
        return {"kind": "items", "class": type(thing).__name__, "items": items, "maxlen": limit}

    def _array(self, thing: np.ndarray | Tensor, route: str) -> Node:
        if isinstance(thing, np.ndarray) and (thing.dtype.hasobject or thing.dtype.names):
            return None
        if isinstance(thing, Tensor) and (thing.is_complex() or thing.layout != torch.strided):
            return None
        if thing.nbytes >= _LARGE and (self.is_first or self.data.first.get(route) is thing):
            checksum = checksum_of(as_array(thing))
            if self.data.checksums.setdefault(route, checksum) == checksum:
                return {"kind": "unchanged", "checksum": checksum}
        if isinstance(thing, Tensor):
            value = thing.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            return {"kind": "tensor", "value": value, "device": str(thing.device)}
        raw = torch.from_numpy(np.array(thing, order="C").reshape(-1).view(np.uint8))
        return {"kind": "array", "dtype": thing.dtype.str, "shape": thing.shape, "bytes": raw}

    def _object(self, thing: object, route: str) -> Node:
        nodes, unchanged, first = {}, [], self.data.first
        for name, value in self.data.attributes(thing).items():
            nodes[name] = self.node(value, place := f"{route}.{name}")
            if type(value) in ATOMS or isinstance(value, PurePath):
                if self.is_first:
                    first[place] = value
                elif type(first.get(place, ())) is type(value) and first[place] == value:
                    unchanged.append(name)
                    nodes[name] = None if isinstance(value, PurePath) else value
        kind = type(thing).__name__
        return {"kind": "object", "class": kind, "attributes": nodes, "unchanged": unchanged}

    def _other(self, thing: object) -> Node:
        self.is_whole = False
        if package_of(type(thing)) in SIMULATORS:
            self.simulated = True
            return {"kind": "idle"}
        digest = digest_of(thing) if self.with_digests else None
        return {"kind": "other", "class": type(thing).__name__, "digest": digest}
