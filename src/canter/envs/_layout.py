"""An env's specs, flattened into the form that stepping needs."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from canter._errors import SpecError
from canter._keys import Leaves, Path, align, as_key, build, groups, leaves, show
from canter.data import Composite, NonTensor

FLAGS = ("done", "terminated", "truncated")
LOST = ("worker_lost",)  # true where a step never came back, because its process was replaced

_strict: ContextVar[bool] = ContextVar("strict", default=False)


@contextmanager
def strict(on: bool) -> Iterator[None]:
    """Refuse what `Layout.conform` would otherwise mend."""
    token = _strict.set(on)
    try:
        yield
    finally:
        _strict.reset(token)


class Layout:
    """Which entries a step has, by role."""

    def __init__(self, specs: Mapping[str, Composite], batch_size: torch.Size) -> None:
        self.batch_size = batch_size
        self.observations = specs["observation"].leaves()
        self.actions = specs["action"].leaves()
        self.rewards = specs["reward"].leaves()
        self.flags = specs["done"].leaves()
        self.states = specs["state"].leaves()
        self.carried = self.observations | self.flags  # from "next" to the following step's root
        self.groups: dict[Path, tuple[int, ...]] = {}
        for spec in specs.values():
            self.groups |= spec._lock()._groups()
        self.step_groups = self.groups | {("next", *p): dims for p, dims in self.groups.items()}
        self.flag_groups = [path[:-1] for path in self.flags if path[-1] == "done"]
        # An outer "done" speaks for the groups inside it.
        self.ends = [
            (*group, "done")
            for group in self.flag_groups
            if not any(group[:n] in self.flag_groups for n in range(len(group)))
        ]
        self.has_several_flags = (
            sum(s.shape.numel() for s in self.flags.values()) > len(FLAGS) * batch_size.numel()
        )
        self.not_carried = [as_key(path) for path in (*self.actions, *self.rewards)]

    def finished(self, entries: Mapping[Path, Tensor], ndim: int, prefix: Path = ()) -> Tensor:
        """Which rows, over the first `ndim` dimensions, have ended their episode."""
        return any_row([entries[prefix + path] for path in self.ends], ndim)

    def conform(
        self, out: Any, batch_size: torch.Size, device: torch.device | None, who: str, *, step: bool
    ) -> TensorDict:
        """A checked copy of what a user's `_step` or `_reset` returned, with all three flags."""
        if isinstance(out, dict):
            out = TensorDict(out)
        if not isinstance(out, TensorDictBase):
            raise SpecError(f"{who} must return a TensorDict, not a {type(out).__name__}")
        if out.batch_size != batch_size:
            out = out.copy()
            try:
                out.batch_size = batch_size
            except RuntimeError:
                raise SpecError(
                    f"{who} returned entries whose shapes do not all start with "
                    f"the batch size {list(batch_size)}"
                ) from None
        found = leaves(out)
        required = self.observations | self.rewards if step else self.observations
        if missing := [path for path in required if path not in found]:
            raise SpecError(f"{who} returned no {show(missing[0])}, which its specs list")
        specs = required | self.flags
        for path, value in found.items():
            if path in specs and not isinstance(specs[path], NonTensor):
                shape = batch_size + specs[path].shape[len(self.batch_size) :]
                value = self._fit(path, value, shape, specs[path].dtype, who)
            # Envs often write their next state over the tensor that they have just returned.
            found[path] = value.to(device, copy=True) if isinstance(value, Tensor) else value
        for group in self.flag_groups:
            self._complete_flags(found, group, batch_size, device, who)
        if step and self.has_several_flags:
            self._end_together(found, len(batch_size))
        return build(found, batch_size, groups(out) | self.groups, device)

    def _end_together(self, found: Leaves, ndim: int) -> None:
        """An env resets as a whole, so when it ends, so does each agent's episode that is open.

        That is a termination if the root's flag says so, and otherwise a truncation.
        """
        ended = self.finished(found, ndim)
        root = found.get(("terminated",))
        final = ended & False if root is None else any_row([root], ndim)
        for group in self.flag_groups:
            done, terminated, truncated = ((*group, name) for name in FLAGS)
            cut, for_good = align(ended, found[done]) & ~found[done], align(final, found[done])
            found[terminated] = found[terminated] | (cut & for_good)
            found[truncated] = found[truncated] | (cut & ~for_good)
            found[done] = found[done] | cut

    def _fit(
        self, path: Path, value: object, shape: torch.Size, dtype: torch.dtype, who: str
    ) -> object:
        if not isinstance(value, Tensor):
            raise SpecError(f"{who} returned no tensor for {show(path)}, but its spec asks for one")
        if value.shape != shape:
            if path in self.observations or (*value.shape, 1) != shape:
                raise SpecError(
                    f"{who} returned {show(path)} with shape {list(value.shape)}, "
                    f"but its spec says {list(shape)}"
                )
            value = value.unsqueeze(-1)
        if value.dtype != dtype:
            cast = value.to(dtype)
            if _strict.get() or not (dtype.is_floating_point or bool((cast == value).all())):
                raise SpecError(
                    f"{who} returned {show(path)} as {value.dtype}, but its spec says {dtype}"
                )
            value = cast
        return value

    def _complete_flags(
        self, found: Leaves, group: Path, size: torch.Size, device: torch.device | None, who: str
    ) -> None:
        flags: list[Any] = [found.get((*group, name)) for name in FLAGS]
        done, terminated, truncated = flags
        shape = size + self.flags[(*group, "done")].shape[len(self.batch_size) :]
        like = next((x for x in found.values() if isinstance(x, Tensor)), None)
        no = torch.zeros(shape, dtype=torch.bool, device=device if like is None else like.device)
        complete = not any(x is None for x in flags)
        if _strict.get() and complete and not torch.equal(done, terminated | truncated):
            raise SpecError(f'{who} returned a "done" that is not terminated | truncated')
        done = no if done is None else done
        truncated = no if truncated is None else truncated
        terminated = done & ~truncated if terminated is None else terminated
        found[(*group, "terminated")] = terminated
        found[(*group, "truncated")] = truncated | (done & ~terminated)
        found[(*group, "done")] = done | terminated | truncated


def any_row(masks: list[Tensor], ndim: int) -> Tensor:
    """Which rows, over the first `ndim` dimensions, have a true value in any of the masks."""
    rows = [mask.reshape(*mask.shape[:ndim], -1).any(-1) for mask in masks]
    return rows[0] if len(rows) == 1 else torch.stack(rows).any(0)


def chosen(td: TensorDictBase | None, name: str) -> Tensor | None:
    """The rows that a root `"_step"` or `"_reset"` entry picks, or None if there is none."""
    if td is None or (mask := td.get(name, None)) is None:
        return None
    if mask.dtype != torch.bool:
        raise SpecError(f'"{name}" must be a boolean tensor, not {mask.dtype}')
    return any_row([mask], td.ndim)


def select(rows: Tensor, new: Any, old: Any) -> Any:
    """`new` in the chosen rows, and `old` in the rest."""
    if isinstance(new, Tensor):
        return torch.where(align(rows.to(new.device), new), new, old.to(new.device))
    if not rows.ndim:
        return new if rows else old
    return torch.stack([select(row, new[i], old[i]) for i, row in enumerate(rows)])
