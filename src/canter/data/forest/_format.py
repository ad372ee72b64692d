"""A step as one row of bytes, and the parts of it that say which step it is."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from canter._errors import SpecError
from canter._keys import Leaves, Path, build, show
from canter._storage.raw import dtype_name, named_dtype, numpy_dtype, to_bytes, to_tensor
from canter._trees import Saved, State

Field = tuple[torch.dtype, tuple[int, ...]]


class Format:
    """`keys` has the paths of each role, without "next". `fields` has all that a step holds."""

    def __init__(
        self,
        keys: Mapping[str, Sequence[Path]],
        fields: Mapping[Path, Field],
        groups: Mapping[Path, tuple[int, ...]],
    ) -> None:
        self.keys, self.fields, self.groups = keys, fields, groups
        self.spans: dict[Path, slice] = {}
        self.width = 0
        for path, (dtype, shape) in fields.items():
            start, self.width = self.width, self.width + math.prod(shape) * dtype.itemsize
            self.spans[path] = slice(start, self.width)
        self.before = list(keys["observation"])
        self.after = [("next", *path) for path in self.before]
        self.edge = [*keys["action"], *(("next", *p) for p in (*keys["reward"], *keys["done"]))]
        # An outer flag speaks for the groups inside it.
        outermost = min(map(len, keys["done"]), default=0)
        self.ends = [("next", *path) for path in keys["done"] if len(path) == outermost]
        for path in (*self.before, *self.after, *self.edge):
            if path not in fields:
                raise missing(path, fields)
        for before, after in zip(self.before, self.after, strict=True):
            if fields[before] != fields[after]:
                raise SpecError(f"{show(before)} and {show(after)} differ in shape or dtype")

    def pack(self, entries: Leaves, ndim: int, paths: Sequence[Path] | None = None) -> np.ndarray:
        """uint8 [rows, width] from entries with `ndim` batch dimensions. `paths` packs a part."""
        if paths is None and (extra := entries.keys() - self.fields.keys()):
            raise SpecError(
                f"the forest's steps have no {show(min(extra))}: leave it out, or name it in "
                "excluded_keys"
            )
        rows = None
        for path in self.fields if paths is None else paths:
            if not isinstance(value := entries.get(path), Tensor):
                raise missing(path, entries)
            if (value.dtype, value.shape[ndim:]) != self.fields[path]:
                dtype, shape = self.fields[path]
                raise SpecError(
                    f"{show(path)} is {value.dtype} of shape {list(value.shape[ndim:])} in one "
                    f"step, but the forest holds {dtype} of shape {list(shape)}"
                )
            if rows is None:
                rows = np.zeros((math.prod(value.shape[:ndim]), self.width), np.uint8)
            part = rows[:, self.spans[path]]
            part[...] = to_bytes(value).reshape(part.shape)
        assert rows is not None
        return rows

    def unpack(self, rows: np.ndarray, device: torch.device | None) -> TensorDict:
        entries = {path: self._column(rows, path).to(device) for path in self.fields}
        out = build(entries, (len(rows),), self.groups, device)
        out.names = ["time"]
        return out

    def observation(self, row: np.ndarray, device: torch.device | None) -> TensorDict:
        """Where the step `row` leads."""
        entries = {path[1:]: self._column(row[None], path)[0].to(device) for path in self.after}
        return build(entries, (), self.groups, device)

    def identities(self, rows: np.ndarray, paths: Sequence[Path]) -> list[bytes]:
        """For each row, bytes that are equal if and only if the entries `paths` are."""
        parts = []
        for path in paths:
            part = rows[:, self.spans[path]]
            if self.fields[path][0].is_floating_point:  # -0.0 + 0 is 0.0
                part = to_bytes(self._column(rows, path) + 0).reshape(part.shape)
            parts.append(part)
        return [row.tobytes() for row in np.concatenate(parts, 1)]

    def ended(self, rows: np.ndarray) -> list[bool]:
        flags = [rows[:, :0], *(rows[:, self.spans[path]] for path in self.ends)]
        return (np.concatenate(flags, 1).sum(1) > 0).tolist()

    def root(self, row: np.ndarray) -> np.ndarray:
        """The row of a root: it leads to where the step `row` starts, and holds nothing else."""
        out = np.zeros_like(row)
        for before, after in zip(self.before, self.after, strict=True):
            out[self.spans[after]] = row[self.spans[before]]
        return out

    def _column(self, rows: np.ndarray, path: Path) -> Tensor:
        dtype, shape = self.fields[path]
        data = rows[:, self.spans[path]].copy().reshape(-1).view(numpy_dtype(dtype))
        return to_tensor(data.reshape(len(rows), *shape), dtype)

    def state_dict(self) -> State:
        return {
            "keys": {role: [list(path) for path in own] for role, own in self.keys.items()},
            "fields": [[list(p), dtype_name(d), list(s)] for p, (d, s) in self.fields.items()],
            "groups": [[list(path), list(dims)] for path, dims in self.groups.items()],
        }

    @classmethod
    def from_state(cls, state: Saved) -> "Format":
        return cls(
            {role: [tuple(path) for path in own] for role, own in state["keys"].items()},
            {tuple(p): (named_dtype(dtype), tuple(shape)) for p, dtype, shape in state["fields"]},
            {tuple(path): tuple(dims) for path, dims in state["groups"]},
        )


def missing(path: Path, present: Any) -> SpecError:
    found = ", ".join(map(show, present)) or "nothing"
    return SpecError(f"the forest needs the tensor {show(path)}, but was given {found}")
