"""The spec of a TensorDict."""

import copy
import textwrap
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from canter._errors import nearest
from canter._keys import Key, Path, as_key, as_path, show
from canter._trees import State
from canter.data.specs.base import (
    Device,
    NonTensor,
    Shape,
    TensorSpec,
    as_device,
    as_size,
    combinations,
)


class Composite(TensorSpec):
    """Named specs, which may be nested. Each one's shape starts with the composite's.

    >>> from canter.data import Categorical, Composite, Unbounded
    >>> spec = Composite(position=Unbounded((2,)), cell=Composite(kind=Categorical(4)))
    >>> spec.expand(5).rand()["cell", "kind"].shape
    torch.Size([5])
    """

    def __init__(
        self,
        specs: "Mapping[Any, Any] | Composite | None" = None,
        /,
        *,
        shape: Shape | None = None,
        device: Device = None,
        **named: object,
    ) -> None:
        super().__init__(shape, device, None)
        self._specs: dict[str, TensorSpec] = {}
        self._locked = False
        self.update(specs or {}).update(named)

    def __setitem__(self, key: Key, spec: object) -> None:
        self._check_unlocked()
        name, *rest = as_path(key)
        if rest:
            group = self._specs.get(name, Composite(shape=self.shape, device=self.device))
            if not isinstance(group, Composite):
                raise KeyError(f'cannot put {show(key)} inside "{name}", which is not a group')
            group[tuple(rest)] = spec
            spec = group
        elif isinstance(spec, Mapping):
            spec = Composite(spec, shape=self.shape, device=self.device)
        elif not isinstance(spec, TensorSpec):
            raise TypeError(f'"{name}" must be a spec, not a {type(spec).__name__}')
        elif isinstance(spec, NonTensor):
            spec = NonTensor(self.shape, self.device, example_data=spec.example_data)
        elif isinstance(spec, Composite) and spec.ndim < self.ndim:
            spec = Composite(spec, shape=self.shape, device=spec.device)
        if spec.shape[: self.ndim] != self.shape:
            raise ValueError(
                f'the spec of "{name}" has shape {list(spec.shape)}, '
                f"which must start with the batch shape {list(self.shape)}"
            )
        moved = self.device is not None and spec.device != self.device
        self._specs[name] = spec.to(self.device) if moved else spec

    def __getitem__(self, index: Any) -> Any:
        if not _is_key(index):
            return self._index(index)
        if (spec := self.get(index)) is None:
            names = ["/".join(path) for path in self.leaves()]
            raise KeyError(f"no spec for {show(index)}{nearest('/'.join(as_path(index)), names)}")
        return spec

    def _index(self, index: object) -> Self:
        parts = index if isinstance(index, tuple) else (index,)
        if Ellipsis in [part for part in parts if not isinstance(part, Tensor)]:
            at = next(i for i, part in enumerate(parts) if part is Ellipsis)
            used = sum(part is not None for part in parts) - 1
            parts = (*parts[:at], *[slice(None)] * (self.ndim - used), *parts[at + 1 :])
        return self._map(lambda x: x[parts])

    def __delitem__(self, key: Key) -> None:
        self._check_unlocked()
        name, *rest = as_path(key)
        if rest:
            del self[name][tuple(rest)]
        if not rest or not self[name]:
            del self._specs[name]

    def __contains__(self, item: Any) -> bool:
        return self.get(item) is not None if _is_key(item) else self.is_in(item)

    def __iter__(self) -> Iterator[str]:
        return iter(self._specs)

    def __len__(self) -> int:
        return len(self._specs)

    def get(self, key: Key, default: object = None) -> Any:
        spec: Any = self
        for name in as_path(key):
            if not isinstance(spec, Composite) or name not in spec._specs:
                return default
            spec = spec._specs[name]
        return spec

    def set(self, name: Key, spec: TensorSpec) -> Self:
        self[name] = spec
        return self

    def pop(self, key: Key) -> Any:
        spec = self[key]
        del self[key]
        return spec

    def update(self, other: "Mapping[Any, Any] | Composite") -> Self:
        """Add the entries of `other`, merging groups that both have."""
        for key, spec in other.items():
            if isinstance(spec, Composite | Mapping) and isinstance(self.get(key), Composite):
                self[key].update(spec)
            else:
                self[key] = spec.clone() if isinstance(spec, Composite) else spec
        return self

    def items(
        self, include_nested: bool = False, leaves_only: bool = False
    ) -> list[tuple[Key, Any]]:
        out: list[tuple[Key, Any]] = []
        for name, spec in self._specs.items():
            if not (leaves_only and isinstance(spec, Composite)):
                out.append((name, spec))
            if include_nested and isinstance(spec, Composite):
                out += [(as_key((name, k)), s) for k, s in spec.items(True, leaves_only)]
        return out

    def keys(self, include_nested: bool = False, leaves_only: bool = False) -> list[Key]:
        return [key for key, _ in self.items(include_nested, leaves_only)]

    def values(self, include_nested: bool = False, leaves_only: bool = False) -> list[Any]:
        return [spec for _, spec in self.items(include_nested, leaves_only)]

    def leaves(self) -> dict[Path, Any]:
        """Every spec that is not a group, by its key as a tuple."""
        return {as_path(key): spec for key, spec in self.items(True, True)}

    def is_empty(self) -> bool:
        return not self.leaves()

    def empty(self) -> "Composite":
        """A composite of this shape and device, with no entries."""
        return Composite(shape=self.shape, device=self.device)

    def _lock(self) -> Self:
        for spec in (self, *self.values(True)):
            if isinstance(spec, Composite):
                spec._locked = True
        return self

    def _check_unlocked(self) -> None:
        if self._locked:
            raise RuntimeError(
                "an env is using this spec, and would miss the change: "
                "change a clone, and assign that to the env"
            )

    def __getstate__(self) -> State:
        return vars(self) | {"_locked": False}  # no env uses a copy

    def _groups(self) -> dict[Path, tuple[int, ...]]:
        """The dimensions that each nested group has beyond this one's."""
        return {
            as_path(key): tuple(spec.shape[self.ndim :])
            for key, spec in self.items(True)
            if isinstance(spec, Composite) and spec.ndim > self.ndim
        }

    def rand(self, shape: Shape = ()) -> TensorDict:
        return self._fill(shape, lambda spec: spec.rand(shape))

    def zero(self, shape: Shape = ()) -> TensorDict:
        return self._fill(shape, lambda spec: spec.zero(shape))

    def enumerate(self, use_mask: bool = False) -> TensorDict:
        """Each combination of the entries' values."""
        values = {name: spec.enumerate(use_mask) for name, spec in self._specs.items()}
        index = combinations([len(own) for own in values.values()])
        entries = {name: own[index[:, i]] for i, (name, own) in enumerate(values.items())}
        return TensorDict(entries, (len(index), *self.shape), device=self.device)

    def _fill(self, shape: Shape, make: Callable[[TensorSpec], object]) -> TensorDict:
        entries = {name: make(spec) for name, spec in self._specs.items()}
        return TensorDict(entries, as_size(shape) + self.shape, device=self.device)

    def encode(self, val: Mapping[str, object]) -> TensorDict:
        entries = {name: self[name].encode(value) for name, value in val.items()}
        return TensorDict(entries, self.shape, device=self.device)

    def project(self, val: TensorDictBase) -> TensorDictBase:
        return val.copy().update({n: spec.project(val.get(n)) for n, spec in self._specs.items()})

    def to(self, dest: Device | torch.dtype) -> Self:
        out = copy.copy(self)
        if dest is not None and not isinstance(dest, torch.dtype):
            out.device = as_device(dest)
        out._specs = {name: spec.to(dest) for name, spec in self._specs.items()}
        return out

    def _map(self, reshape: Callable[[Tensor], Tensor]) -> Self:
        out = super()._map(reshape)
        out._specs = {name: spec._map(reshape) for name, spec in self._specs.items()}
        return out

    def _problem(self, val: object) -> str | None:
        if not isinstance(val, TensorDictBase):
            return f"is a {type(val).__name__}, not a TensorDict"
        for path, spec in self.leaves().items():
            if (value := val.get(path, None)) is None:
                return f"has no {show(path)}"
            if (problem := spec._problem(value)) is not None:
                return f"at {show(path)} {problem}"
        return None

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Composite) and super().__eq__(other) and self._specs == other._specs
        )

    def __repr__(self) -> str:
        lines = [f"{name}: {spec!r}," for name, spec in self._specs.items()]
        body = textwrap.indent("\n".join([*lines, f"shape={list(self.shape)}"]), "    ")
        return f"Composite(\n{body})"


def _is_key(index: object) -> bool:
    return isinstance(index, str) or (
        isinstance(index, tuple) and len(index) > 0 and all(map(_is_key, index))
    )
