"""Whether a row is the step after the row before it.

It is not after an episode's or a slice's end, before a start or padding, where the trajectory id
changes, or where its observation is not the one that the row before has under "next". Estimators
and recurrent modules ask `order_of` a batch. n-step returns follow the same `witnesses` from one
write into the next.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor

from canter._keys import MASK, SLICE_END, TRAJ_IDS, Key, Leaves, Path, as_path, leaves

IS_INIT: Path = ("is_init",)
STEPS: Path = ("steps_to_next_obs",)
ENDS: tuple[Path, ...] = ("next", "done"), ("next", "terminated"), ("next", "truncated")
_NO_STATE = ("reward", "done", "terminated", "truncated", "is_init")
_PROBES, _PROBED_ELEMENTS = 16, 8


class Order(NamedTuple):
    breaks: Tensor  # [*batch]: the following row is not the following step, end flags aside
    shuffled: Tensor  # []: that is so for most rows, and nothing marks it


def witnesses(
    paths: Iterable[Path], reads: Collection[Path] = (), ignored: Collection[Path] = ()
) -> list[Path]:
    """Of the entries that are both at the root and under "next", those that show the order.

    They are the observations: by name, or else what a network `reads`, or else all. What networks
    write shows nothing, since it changes with their weights and with rounding.
    """
    found = [
        path
        for path in paths
        if path not in ignored
        and path[0] != "collector"
        and path[-1] not in _NO_STATE
        and not path[-1].endswith("_value")
        and not path[-1].startswith("recurrent_state")
    ]
    named = [path for path in found if "observation" in path or "pixels" in path]
    chosen = named or [path for path in found if path in reads] or found
    return chosen + [path for path in found if path[-1] == "step_count" and path not in chosen]


def is_recorded(paths: Collection[Path]) -> bool:
    """Whether an env or a buffer gave the rows. In made-up ones, observations need not join up."""
    return (("done",) in paths and ("terminated",) in paths) or ("index",) in paths


def _paired(entries: Leaves) -> list[Path]:
    shapes = {path: x.shape for path, x in entries.items() if isinstance(x, Tensor) and x.numel()}
    return [p for p in shapes if ("next", *p) in shapes and shapes[p] == shapes[("next", *p)]]


def order_keys(batch: TensorDictBase, reads: Iterable[Key]) -> list[Path]:
    """What must be kept of a batch, beside the keys that a network `reads`, to know its order."""
    entries, own = leaves(batch), [as_path(key) for key in reads]
    both = [*witnesses(_paired(entries), own), *own]
    marks = [MASK, TRAJ_IDS, SLICE_END, STEPS, *ENDS, ("terminated",), ("index",)]
    return [p for p in (*marks, *both, *[("next", *path) for path in both]) if p in entries]


def differs(a: Tensor, b: Tensor, batch_dims: int) -> Tensor:
    """Which rows differ anywhere. NaN equals NaN."""
    unequal = a != b
    if a.is_floating_point():
        unequal = unequal & ((a == a) | (b == b))
    return unequal.flatten(batch_dims).any(-1) if unequal.ndim > batch_dims else unequal


def order_of(
    batch: TensorDictBase,
    time: int,
    *,
    reads: Collection[Path] = (),
    ignored: Collection[Path] = (),
    init: Path = IS_INIT,
    settled: Tensor | None = None,
    needs_proof: bool = False,
    trusted: bool = False,
) -> Order | None:
    """How the rows relate along the dimension `time`. None if there are no two to relate.

    Observations are not compared after the rows that are `settled` [*batch]. Made-up rows, whose
    observations join up nowhere, are taken to be in order unless that `needs_proof`. With
    `trusted`, so are any whose observations mostly do not. No branch depends on data.
    """
    entries, ndim, pairs = leaves(batch), batch.ndim, batch.shape[time] - 1
    if pairs < 1 or not batch.shape.numel():
        return None

    def earlier(x: Tensor) -> Tensor:
        return x.narrow(time, 0, pairs)

    def later(x: Tensor) -> Tensor:
        return x.narrow(time, 1, pairs)

    def flag(path: Path) -> Tensor:
        value = entries[path].bool()
        return value.flatten(ndim).all(-1) if value.ndim > ndim else value

    device = next(x.device for x in entries.values() if isinstance(x, Tensor))
    marked = earlier(torch.zeros(batch.shape, dtype=torch.bool, device=device))
    jumps = excused = marked
    if init in entries:
        marked = marked | later(flag(init))
    if SLICE_END in entries:
        marked = marked | earlier(flag(SLICE_END))
    if MASK in entries:
        marked = marked | ~later(flag(MASK))
        excused = excused | ~earlier(flag(MASK))
    for path in ENDS:
        excused = excused | earlier(flag(path)) if path in entries else excused
    if STEPS in entries:  # "next" is further on
        excused = excused | earlier(entries[STEPS].reshape(batch.shape) > 1)
    expected = ~(marked | excused)

    paths = witnesses(_paired(entries), reads, ignored)
    for path in paths:
        jumps = jumps | differs(later(entries[path]), earlier(entries[("next", *path)]), ndim)
    compared = expected if settled is None else expected & ~earlier(settled)
    broken = jumps = jumps & compared
    if TRAJ_IDS in entries:
        changes = differs(later(entries[TRAJ_IDS]), earlier(entries[TRAJ_IDS]), ndim)
        marked, broken = marked | changes, broken | (changes & compared)
    if needs_proof and not paths:
        broken = compared

    shuffled = mostly = 2 * broken.sum() > expected.sum()
    if trusted or not (needs_proof or paths or is_recorded(entries)):
        shuffled = torch.zeros_like(mostly)
    elif not (needs_proof or is_recorded(entries)):
        shuffled = mostly & _join_anywhere(entries[paths[0]], entries[("next", *paths[0])], ndim)
    breaks = marked | (jumps & (shuffled | ~mostly))
    return Order(torch.cat([breaks, torch.zeros_like(breaks.narrow(time, 0, 1))], time), shuffled)


def _join_anywhere(now: Tensor, after: Tensor, batch_dims: int) -> Tensor:
    """Whether one of the first rows leads to any other row, going by a few elements."""
    rows = now.shape[:batch_dims].numel()
    now, after = (x.reshape(rows, -1)[:, :_PROBED_ELEMENTS] for x in (now, after))
    index = torch.arange(rows, device=now.device)
    joined = (after[:_PROBES, None] == now).all(-1)  # [probes, rows]
    return (joined & (index[:_PROBES, None] != index)).any()
