"""Action masks: which observations say what is legal, and in which of the usual forms."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from canter._errors import UsageError
from canter._keys import Leaves, Path, show
from canter.data import Binary, Bounded, NonTensor
from canter.data.specs import TensorSpec
from canter.data.specs.discrete import Choice, Choices
from canter.envs._layout import Layout


@dataclass(frozen=True)
class Mask:
    """Turns the observations at `paths` into the mask that an action's spec takes.

    In the form "options", an entry says whether one option of one choice is legal. The other two
    have an entry for each switch of a `Binary` action. In "switches" it says whether the switch may
    be on, and in "gymnasium" that it must be off (0), must be on (1) or is free (2).
    """

    paths: tuple[Path, ...]
    dims: tuple[int, ...] = ()  # each path's own dimensions; () for one that is a mask as it is
    start: int = 0  # of this action's part, where several share the paths
    shape: tuple[int, ...] = ()  # of one agent's mask
    form: Literal["options", "switches", "gymnasium"] = "options"

    def __call__(self, entries: Leaves) -> Tensor:
        return self.of([entries[path] for path in self.paths])

    def of(self, parts: Sequence[Tensor]) -> Tensor:
        if not self.dims:
            return parts[0]
        flat = [x.unsqueeze(-1).flatten(-1 - n) for x, n in zip(parts, self.dims, strict=True)]
        if self.form == "options":
            legal = torch.cat([x != 0 for x in flat], -1)
            return legal.narrow(-1, self.start, math.prod(self.shape)).unflatten(-1, self.shape)
        (given,) = flat
        off = given != 1 if self.form == "gymnasium" else torch.ones_like(given, dtype=torch.bool)
        return torch.stack([off, given != 0], -1).flatten(-2)

    def renamed(self, names: Mapping[Path, Path]) -> "Mask":
        return replace(self, paths=tuple(names.get(path, path) for path in self.paths))


def mask_paths(masks: Mapping[Path, Mask]) -> list[Path]:
    """The observations that `masks` read."""
    return list(dict.fromkeys(path for mask in masks.values() for path in mask.paths))


def named_masks(observations: Collection[Path], actions: Collection[Path]) -> dict[Path, Path]:
    """The entries or groups that are masks by their name, and where the actions of each lie.

    "move_mask" is for the action "move" beside it, and "action_mask" for the nearest actions.
    """
    found: dict[Path, Path] = {}
    for path in observations:
        for depth, name in enumerate(path):
            if not name.endswith("_mask"):
                continue
            places = [(*path[:depth], name.removesuffix("_mask"))]
            if name == "action_mask":
                for outer in (path[:n] for n in range(depth, -1, -1)):
                    places += [(*outer, "action"), outer]
            if (place := next((p for p in places if _under(actions, p)), None)) is not None:
                found[path[: depth + 1]] = place
                break
    return found


def match_masks(layout: Layout, place: Path, key: Path) -> dict[Path, Mask]:
    """The mask of each action at or under `place`, from the observations at or under `key`."""
    actions, given = _under(layout.actions, place), _under(layout.observations, key)
    if given == [key] or actions == [place]:
        return dict(_shares(layout, actions, given))
    masks: dict[Path, Mask] = {}
    for name in dict.fromkeys(path[len(key)] for path in given):
        if not _under(actions, (*place, name)):
            raise UsageError(
                f"the action mask {show((*key, name))} fits no action: "
                f"name its entries after the actions, which are {', '.join(map(show, actions))}"
            )
        masks |= match_masks(layout, (*place, name), (*key, name))
    return masks


def _under(paths: Collection[Path], place: Path) -> list[Path]:
    return [path for path in paths if path[: len(place)] == place]


def _shares(layout: Layout, actions: list[Path], given: list[Path]) -> Iterator[tuple[Path, Mask]]:
    """Share out one array among the discrete actions, or join an array for each choice of one."""
    masks = [layout.observations[path] for path in given]
    specs = {p: s for p in actions if isinstance(s := layout.actions[p], Choice | Choices)}
    if not specs or any(isinstance(mask, NonTensor) for mask in masks):
        raise UsageError(
            f"the action mask {show(given[0])} fits no action: a mask is an array of fixed shape, "
            f"for Discrete, MultiDiscrete or MultiBinary actions, but it is a {masks[0]} and "
            f"{show(actions[0])} is a {layout.actions[actions[0]]}; remove it, or rename it"
        )
    (first, spec), paths = next(iter(specs.items())), tuple(given)
    group = next((first[:n] for n in range(len(first)) if first[:n] in layout.groups), ())
    rows = (*layout.batch_size, *layout.groups.get(group, ()))
    lead, shapes = len(rows), [mask.shape[len(rows) :] for mask in masks]
    dims = tuple(map(len, shapes))
    if len(specs) == len(masks) == 1 and isinstance(spec, Choice) and _takes(spec, masks[0]):
        yield first, Mask(paths)
        return
    counts = {path: own._counts(lead) for path, own in specs.items()}
    every = [n for own in counts.values() for n in own]
    aligned = all(mask.shape[:lead] == rows for mask in masks)
    switches = len(specs) == len(masks) == 1 and isinstance(spec, Binary)
    if aligned and switches and shapes[0] == spec.shape[lead:]:
        yield first, Mask(paths, dims, form="gymnasium" if _holds_two(masks[0]) else "switches")
        return
    if not aligned or not _fits(shapes, every):
        has = " and ".join(str(list(shape)) for shape in shapes)
        raise UsageError(
            f"the action mask {show(given[0] if len(given) == 1 else given[0][:-1])} fits no "
            f"action: its shape is {has}, but the choices of {', '.join(map(show, specs))} have "
            f"{every} options; give an entry for each option, as one array of {sum(every)} or as "
            "a tuple with an array for each choice"
        )
    start = 0
    for path, own in specs.items():
        size = sum(counts[path])
        shape = (*own._choices_shape[lead:], own.n) if isinstance(own, Choice) else (size,)
        yield path, Mask(paths, dims, start, shape)
        start += size


def _takes(spec: Choice, mask: TensorSpec) -> bool:
    try:
        spec._fit(mask.zero())
    except (ValueError, RuntimeError):
        return False
    return True


def _fits(shapes: list[torch.Size], counts: list[int]) -> bool:
    """Whether these are one flat array, a table with a row for each choice, or an array each."""
    sizes = [shape.numel() for shape in shapes]
    if len(shapes) > 1:
        return sizes == counts
    width = shapes[0][-1] if shapes[0] else 1
    return sizes[0] == sum(counts) and (width == sizes[0] or set(counts) == {width})


def _holds_two(mask: TensorSpec) -> bool:
    """Without a 2, Gymnasium's form would never leave a choice, so it cannot be what is meant."""
    if isinstance(mask, Bounded):
        return bool((mask.high >= 2).any())
    return not isinstance(mask, Binary) and mask.dtype != torch.bool
