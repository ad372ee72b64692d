"""Joins statements into loops, so that values pass between them in registers."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from canter._capture.cpu.statements import (
    IOTA,
    REDUCTIONS,
    Access,
    InTorch,
    Product,
    Statement,
    Work,
    common_shape,
    reshaped,
)
from canter._capture.graph import View

_MOST_STATEMENTS = 96  # in one loop: LLVM's time grows faster than a function does


@dataclass
class Fused:
    """Statements of one shape, which run one after the other at each index."""

    statements: list[Statement]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.statements[0].shape

    @property
    def accesses(self) -> list[Access]:
        return [access for statement in self.statements for access in statement.accesses]

    def reduced(self) -> list[int] | None:
        """The dimensions that its reductions reduce. None if they do not agree."""
        outs = (s.out for s in self.statements if s.mode in REDUCTIONS and s.out is not None)
        masks = {tuple(dim for dim, step in enumerate(x.strides) if not step) for x in outs}
        return None if len(masks) > 1 else list(next(iter(masks), ()))


Task: TypeAlias = Fused | Product | InTorch


class Order:
    """Finds the earlier tasks that a task must wait for."""

    def __init__(self) -> None:
        self._reads: dict[int, list[tuple[Access, int]]] = defaultdict(list)
        self._writes: dict[int, list[tuple[Access, int]]] = defaultdict(list)

    def before(self, accesses: Iterable[Access]) -> set[int]:
        found = set()
        for access in accesses:
            others = self._writes[access.buffer]
            for other, task in others + self._reads[access.buffer] if access.writes else others:
                if access.start < other.stop and other.start < access.stop:
                    found.add(task)
        return found

    def add(self, accesses: Iterable[Access], task: int) -> None:
        for access in set(accesses):
            (self._writes if access.writes else self._reads)[access.buffer].append((access, task))


def fuse(work: Sequence[Work]) -> list[Task]:
    """A statement joins the last loop that it waits for, or the first that waits for it."""
    tasks: list[Task] = [Fused([x]) if isinstance(x, Statement) else x for x in work]
    for backwards in (False, True, False):
        tasks = _sweep(tasks[::-1], True)[::-1] if backwards else _sweep(tasks, False)
    return tasks


def _sweep(tasks: Sequence[Task], backwards: bool) -> list[Task]:
    out: list[Task] = []
    order = Order()
    for task in tasks:
        accesses = task.accesses
        place, joined = max(order.before(accesses), default=-1), None
        if place >= 0 and isinstance(task, Fused) and isinstance(other := out[place], Fused):
            joined = _joined(task, other) if backwards else _joined(other, task)
        if joined is None:
            place = len(out)
            out.append(task)
        else:
            out[place] = joined
        order.add(accesses, place)
    return out


def _joined(first: Fused, second: Fused) -> Fused | None:
    shape = common_shape(first.shape, second.shape)
    statements = [*first.statements, *second.statements]
    if shape is None or len(statements) > _MOST_STATEMENTS:
        return None
    if any(s.mode.startswith("scatter") for s in statements):
        return None
    statements = [
        s if s.shape == shape else s.with_views(lambda x: reshaped(x, shape)) for s in statements
    ]
    cut = len(first.statements)
    earlier: dict[int, list[tuple[Access, View | None]]] = defaultdict(list)
    for access, view in _touched(statements[:cut]):
        earlier[access.buffer].append((access, view))
    for access, view in _touched(statements[cut:]):
        for other, theirs in earlier.get(access.buffer, ()):
            if access.conflicts(other) and (view is None or view != theirs):
                return None
    out = Fused(statements)
    return None if out.reduced() is None else out


def _touched(statements: Iterable[Statement]) -> Iterable[tuple[Access, View | None]]:
    """Each access, with its view if each index touches the view's own element and no other."""
    for s in statements:
        for i, (access, view) in enumerate(zip(s.accesses, s.views, strict=True)):
            moves = (s.mode == "gather" and i == 0) or (s.mode in REDUCTIONS and access.writes)
            if view.buffer != IOTA:
                yield access, None if moves else view
