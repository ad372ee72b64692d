"""What a row looks like: taking data apart into flat entries, checking it, and rebuilding it."""

import math
import sys
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from tensordict import (
    LazyStackedTensorDict,
    NonTensorData,
    NonTensorStack,
    TensorDict,
    TensorDictBase,
    is_tensorclass,
)

from canter._errors import UsageError
from canter._keys import Leaves, Path, build, groups, is_group, show
from canter._storage.raw import dtype_name, named_dtype, to_numpy
from canter._trees import Saved
from canter.data.replay_buffers._objects import snapshot

# [rows, ...] of one entry. An array on the CPU, a tensor elsewhere, objects for non-tensor data.
Rows: TypeAlias = np.ndarray | torch.Tensor
# How entries nest, as JSON: None for a tensor, or [kind, ...] for a container.
Form: TypeAlias = Any

OBJECT: Form = ["object"]  # the row is one object that we do not look into
_CLASSES: dict[str, type] = {}  # of rows, by their names in a form


class Field(NamedTuple):
    """One entry of a row."""

    shape: tuple[int, ...]
    dtype: torch.dtype | None  # None for non-tensor data

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize if self.dtype else 0

    def __str__(self) -> str:
        return f"{dtype_name(self.dtype) if self.dtype else 'non-tensor data'} {list(self.shape)}"


def name(path: Path) -> str:
    return show(path) if path else "the row"


def flatten(data: object, path: Path = ()) -> Leaves:
    """Every tensor and non-tensor entry of `data` by its path."""
    if type(data) is TensorDict or isinstance(data, TensorDictBase):  # the second is slow
        return _collect(data, path, {})
    if isinstance(data, torch.Tensor):
        return {path: data}
    if is_tensorclass(data):
        return _collect(_fields_of(data), path, {})
    if isinstance(data, np.ndarray | np.generic | int | float):
        return {path: torch.tensor(data)}
    return {
        inner: value
        for key, part in _parts(data, path)
        for inner, value in flatten(part, (*path, key)).items()
    }


def _collect(td: TensorDictBase, path: Path, out: Leaves) -> Leaves:
    """Like `leaves`, but refuses lazy stacks that hide keys, which a write would lose."""
    if type(td) is not TensorDict and isinstance(td, LazyStackedTensorDict):
        keys = [set(member.keys(include_nested=True)) for member in td.tensordicts]
        if keys and (partial := set.union(*keys) - set.intersection(*keys)):
            raise UsageError(f"only some of the stacked rows have {show(min(partial, key=str))}")
    for key, value in td.items():
        if type(value) is not torch.Tensor and is_group(value):
            _collect(value, (*path, key), out)
        else:
            out[(*path, key)] = value
    return out


def _parts(data: object, path: Path) -> list[tuple[str, Any]]:
    if isinstance(data, dict):
        named = {str(key): part for key, part in data.items() if isinstance(key, str | int)}
        if len(named) == len(data):
            return list(named.items())
    if isinstance(data, tuple | list):
        return [(str(position), part) for position, part in enumerate(data)]
    raise TypeError(
        f"{name(path)} is a {type(data).__qualname__}, but this storage holds TensorDicts, "
        "tensorclasses, tensors, and tuples, lists or dicts of them; use a ListStorage"
    )


def _fields_of(data: Any) -> TensorDictBase:
    return TensorDict(
        {k: x for k, x in data.items() if x is not None},
        data.batch_size,
        names=data.names if any(data.names) else None,
    )


def _class_name(data: object) -> str:
    kind = type(data)
    _CLASSES[label := f"{kind.__module__}:{kind.__qualname__}"] = kind
    return label


def _named_class(label: str) -> Any:
    """Nothing is imported: a saved buffer may not run code."""
    if label not in _CLASSES:
        module, _, path = label.partition(":")
        found: object = sys.modules.get(module)
        for part in path.split("."):
            found = getattr(found, "__dict__", {}).get(part)
        if not isinstance(found, type) or not (is_tensorclass(found) or hasattr(found, "_make")):
            raise UsageError(f"the buffer's rows are of the class {label}: define or import it")
        _CLASSES[label] = found
    return _CLASSES[label]


def form_of(data: object, lead: int) -> Form:
    """How `data` nests. Its first `lead` dimensions count rows."""
    if isinstance(data, TensorDictBase):
        extra = [[list(path), list(dims)] for path, dims in sorted(groups(data).items())]
        return ["tensordict", list(data.batch_size[lead:]), extra, list(data.names[lead:])]
    if is_tensorclass(data):
        return ["tensorclass", form_of(_fields_of(data), lead), _class_name(data)]
    if isinstance(data, dict | tuple | list):
        kind = "dict" if isinstance(data, dict) else "tuple" if isinstance(data, tuple) else "list"
        children = {key: form_of(part, lead) for key, part in _parts(data, ())}
        if isinstance(data, tuple) and hasattr(data, "_make"):
            return ["namedtuple", children, _class_name(data)]
        has_numbers = isinstance(data, dict) and list(data) != list(children)
        return [kind, children, *[list(data)] * has_numbers]
    return None


def leading_shape(data: object, entries: Leaves, lead: int) -> tuple[int, ...]:
    if not entries:
        raise UsageError("the data has no entries, so there is nothing to store")
    if not lead:
        return ()
    shape = (data if isinstance(data, TensorDictBase) else next(iter(entries.values()))).shape
    if len(shape) < lead:
        wanted = "[rows]" if lead == 1 else "[envs, time]"
        raise UsageError(
            f"expected a batch whose shape begins with {wanted}, but its shape is {list(shape)}; "
            "give a TensorDict its batch_size, or write a single step with add()"
        )
    return tuple(shape[:lead])


class Layout:
    """The entries that every row of a buffer has."""

    def __init__(self, form: Form, fields: dict[Path, Field]) -> None:
        self.form = form
        self.fields = fields
        self.is_tensordict = form is not None and form[0] == "tensordict"
        self.is_object = form == OBJECT
        self.row_shape: tuple[int, ...] = tuple(form[1]) if self.is_tensordict else ()
        self._objects = [path for path, field in fields.items() if field.dtype is None]
        self._is_plain = self.is_tensordict and not any(form[1:]) and not self._objects

    @classmethod
    def of(cls, data: object, entries: Leaves, lead: int) -> "Layout":
        for path, value in entries.items():
            if isinstance(value, torch.Tensor) and value.layout is not torch.strided:
                raise TypeError(f"{name(path)} has layout {value.layout}; make it dense")
        return cls(form_of(data, lead), {path: _field(v, lead) for path, v in entries.items()})

    def check(
        self,
        entries: Leaves,
        batch: tuple[int, ...],
        optional: Collection[Path] = (),
        on_cpu: bool = False,
    ) -> dict[Path, Rows]:
        """`entries` as arrays [*batch, ...], or an error. Extra keys in `optional` are dropped.

        Tensors on other devices stay there, unless `on_cpu` is set.
        """
        if entries.keys() != self.fields.keys():
            missing = [name(path) for path in self.fields if path not in entries]
            extra = [name(p) for p in entries if p not in self.fields and p not in optional]
            faults = [f"lacks {', '.join(missing)}"] if missing else []
            faults += [f"has the extra key {', '.join(extra)}"] if extra else []
            if faults:
                raise UsageError(
                    f"the data {' and '.join(faults)}; every write must have the keys of the first"
                )
        rows: dict[Path, Rows] = {}
        for path, (shape, dtype) in self.fields.items():
            value = entries[path]
            is_tensor = isinstance(value, torch.Tensor)
            if (value.dtype if is_tensor else None) is not dtype or value.shape != batch + shape:
                found, wanted = _field(value, 0), Field(batch + shape, dtype)
                what = "dtype" if found.dtype is not dtype else "shape"
                raise UsageError(f"{name(path)} has the wrong {what}: {found}, expected {wanted}")
            if is_tensor:
                rows[path] = to_numpy(value) if on_cpu or value.is_cpu else value.detach()
            else:
                rows[path] = unwrap(value)
        return rows

    def build(
        self,
        entries: Leaves,
        batch: tuple[int, ...],
        device: torch.device | None,
        timed: bool = False,
    ) -> Any:
        """The inverse of `flatten`, for entries [*batch, ...] that were read from a storage.

        `timed` says that the last dimension of `batch` is time.
        """
        names = [*[None] * (len(batch) - 1), "time"] if timed else None
        if self._is_plain:
            return build(entries, batch, None, device, names)
        if self.is_object:
            return entries[()].tolist()
        for path in self._objects:
            entries[path] = wrap(entries[path], device)
        rows = assemble(self.form, entries, batch, device)
        if names and self.is_tensordict:
            rows.names = names + rows.names[len(batch) :]
        return rows

    def to_json(self) -> dict[str, object]:
        fields = [
            [list(path), list(shape), dtype and dtype_name(dtype)]
            for path, (shape, dtype) in self.fields.items()
        ]
        return {"form": self.form, "fields": fields}

    @classmethod
    def from_json(cls, saved: Saved) -> "Layout":
        fields = {
            tuple(path): Field(tuple(shape), dtype and named_dtype(dtype))
            for path, shape, dtype in saved["fields"]
        }
        return cls(saved["form"], fields)


def stack_rows(rows: Sequence[object]) -> Any:
    """A list of rows as one batch, or an error that says how they differ."""
    flat = [flatten(row) for row in rows]
    layout = Layout.of(rows[0], flat[0], 0)
    for entries in flat:
        layout.check(entries, ())
    entries = {path: torch.stack([row[path] for row in flat]) for path in flat[0]}
    return assemble(layout.form, entries, (len(rows),), None)


def _field(value: Any, lead: int) -> Field:
    dtype = value.dtype if isinstance(value, torch.Tensor) else None
    return Field(tuple(value.shape[lead:]), dtype)


def assemble(
    form: Form, entries: Leaves, batch: tuple[int, ...], device: torch.device | None
) -> Any:
    if form is None:
        return entries[()]
    if form[0] == "tensordict":
        _, row_shape, extra, names = form
        dims = {tuple(path): tuple(shape) for path, shape in extra}
        td = build(entries, (*batch, *row_shape), dims, device)
        if any(names):
            td.names = [None] * len(batch) + names
        return td
    kind, children, *more = form
    if kind == "tensorclass":
        return _named_class(more[0]).from_tensordict(assemble(children, entries, batch, device))
    parts = {
        key: assemble(child, {p[1:]: v for p, v in entries.items() if p[0] == key}, batch, device)
        for key, child in children.items()
    }
    if kind == "namedtuple":
        return _named_class(more[0])._make(parts.values())
    if more:  # some keys are numbers
        return dict(zip(more[0], parts.values(), strict=True))
    return parts if kind == "dict" else (tuple if kind == "tuple" else list)(parts.values())


def object_array(items: Collection[object]) -> np.ndarray:
    """One element per item, even where the items are sequences themselves."""
    return np.fromiter(items, object, len(items))


def unwrap(value: Any) -> np.ndarray:
    """A TensorDict's non-tensor entry as an array of objects."""
    return from_nested([value.tolist()], (), value.shape)


def from_nested(items: list[Any], batch: tuple[int, ...], shape: tuple[int, ...]) -> np.ndarray:
    """Objects [*batch, *shape], from a flat list of nested lists that each have that `shape`."""
    for _ in shape:
        items = [item for nested in items for item in nested]
    return object_array(items).reshape((*batch, *shape))


def wrap(items: np.ndarray, device: torch.device | None = None) -> Any:
    """The inverse of `unwrap`. It copies what `snapshot` copies."""
    if items.size == 0 or items.ndim == 0:
        item = snapshot(items.item()) if items.size else None
        return NonTensorData(item, batch_size=items.shape, device=device)
    if items.ndim == 1:
        return NonTensorStack(*(NonTensorData(snapshot(item), device=device) for item in items))
    return NonTensorStack(*(wrap(part, device) for part in items))
