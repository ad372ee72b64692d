"""Gives kernels their threads, their order, and memory for what passes between them.

A schedule changes the speed, and never a result: kernels that touch the same memory keep their
order, and a kernel is split only among elements that do not depend on each other.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from canter._capture.cpu.fusion import Order
from canter._capture.cpu.statements import Access

_SIGNAL = 500  # nanoseconds for one thread to see that another has finished something
_BYTES_A_NANOSECOND = 8  # from one core's cache into another's, which may be on another chip
_SPLIT_FROM = 4000  # nanoseconds of work
_STAGGER = 192  # bytes between buffers, which would otherwise compete for the same cache sets


class Costed(Protocol):
    @property
    def accesses(self) -> Sequence[Access]: ...
    @property
    def parts(self) -> int: ...
    @property
    def nanoseconds(self) -> float: ...


class Step(NamedTuple):
    """Some parts of one task, on one thread."""

    task: int
    start: int
    stop: int
    after: tuple[int, ...]  # for each thread, how many of its steps must be done by then


class Wait(NamedTuple):
    """Until another thread has come so far in its list."""

    thread: int
    steps: int


@dataclass
class Schedule:
    threads: list[list[Step]]
    nanoseconds: float = 0.0
    places: dict[int, list[tuple[int, int]]] = field(default_factory=dict)  # task: thread, step


def dependencies(tasks: Sequence[Costed], barriers: Collection[int]) -> list[set[int]]:
    """A barrier comes after all the tasks before it, and before all the others."""
    order, out, last = Order(), [], -1
    for index, task in enumerate(tasks):
        needs = set(range(last, index)) if index in barriers else order.before(task.accesses)
        out.append((needs | {last}) - {-1})
        order.add(task.accesses, index)
        last = index if index in barriers else last
    return out


def in_turn(tasks: Sequence[Costed]) -> Schedule:
    steps = [Step(i, 0, task.parts, (i,)) for i, task in enumerate(tasks)]
    places = {i: [(0, i)] for i in range(len(tasks))}
    return Schedule([steps], sum(task.nanoseconds for task in tasks), places)


def shared(tasks: Sequence[Costed], needs: Sequence[set[int]], threads: int) -> Schedule:
    """The quicker of two list schedules: one splits no task, and one those on the longest path."""
    ahead = [task.nanoseconds for task in tasks]  # the longest chain of work that each begins
    for i in reversed(range(len(tasks))):
        for need in needs[i]:
            ahead[need] = max(ahead[need], tasks[need].nanoseconds + ahead[i])
    order = sorted(range(len(tasks)), key=lambda i: -ahead[i])
    left, total = {}, 0.0
    for i in reversed(order):
        left[i] = total = total + tasks[i].nanoseconds
    rules: list[Callable[[int], bool]] = [
        lambda i: False,
        lambda i: ahead[i] > 1.15 * left[i] / threads,  # its chain would end after all the rest
    ]
    found = [_listed(tasks, needs, order, threads, rule) for rule in rules]
    return min(found, key=lambda schedule: schedule.nanoseconds)


def _listed(
    tasks: Sequence[Costed],
    needs: Sequence[set[int]],
    order: Sequence[int],
    threads: int,
    splits: Callable[[int], bool],
) -> Schedule:
    """Each task in turn goes to the thread that would finish it first."""
    out = Schedule([[] for _ in range(threads)])
    ends: list[list[float]] = [[0.0] for _ in range(threads)]  # after 0, 1, ... steps
    homes: dict[int, set[int]] = {}  # by buffer, the threads whose caches have all of it

    def end_on(thread: int, index: int, share: float) -> float:
        ready = (
            ends[other][step + 1] + _SIGNAL * (other != thread)
            for need in needs[index]
            for other, step in out.places[need]
        )
        moved = sum(
            (x.stop - x.start) * (share if homes[x.buffer] else share / 2)
            for x in set(tasks[index].accesses)
            if thread not in homes.get(x.buffer, (thread,))
        )
        begin = max([ends[thread][-1], *ready])
        return begin + moved / _BYTES_A_NANOSECOND + tasks[index].nanoseconds * share

    for index in order:
        task, chosen = tasks[index], list(range(threads))
        if not (task.nanoseconds >= _SPLIT_FROM and task.parts >= threads and splits(index)):
            chosen = [min(chosen, key=lambda thread: end_on(thread, index, 1))]
        out.places[index] = []
        for n, thread in enumerate(chosen):
            own = out.threads[thread]
            after = list(own[-1].after if own else [0] * threads)
            for need in needs[index]:
                for other, step in out.places[need]:
                    after = list(map(max, after, out.threads[other][step].after))
                    after[other] = max(after[other], step + 1)
            after[thread] = len(own)
            start, stop = (task.parts * k // len(chosen) for k in (n, n + 1))
            ends[thread].append(end_on(thread, index, (stop - start) / task.parts))
            out.places[index].append((thread, len(own)))
            own.append(Step(index, start, stop, tuple(after)))
        for x in task.accesses:
            if x.writes:
                homes[x.buffer] = set(chosen if len(chosen) == 1 else ())
            else:  # a weight is at home where it is first read, in the following call too
                homes.setdefault(x.buffer, set()).update(chosen)
    out.nanoseconds = max(own[-1] for own in ends)
    return out


def with_waits(schedule: Schedule, tasks: range) -> list[list[Step | Wait]]:
    """Each thread's steps for `tasks`, which lie between two barriers."""
    firsts = tuple(sum(step.task < tasks.start for step in own) for own in schedule.threads)
    lists: list[list[Step | Wait]] = []
    for me, steps in enumerate(schedule.threads):
        own: list[Step | Wait] = []
        lists.append(own)
        known = firsts
        for step in (step for step in steps if step.task in tasks):
            own += [Wait(t, n) for t, n in enumerate(step.after) if t != me and n > known[t]]
            own.append(step)
            known = tuple(map(max, known, step.after))
    # Waits count too, so a thread's n-th step comes at a later place in its list.
    ends = [[i + 1 for i, x in enumerate(own) if isinstance(x, Step)] for own in lists]

    def placed(wait: Wait) -> Wait:
        return wait._replace(steps=ends[wait.thread][wait.steps - firsts[wait.thread] - 1])

    return [[placed(x) if isinstance(x, Wait) else x for x in own] for own in lists]


def lay_out(
    tasks: Sequence[Costed], schedule: Schedule, sizes: Mapping[int, int]
) -> tuple[dict[int, int], int]:
    """An offset for each of the buffers `sizes` that is used, and the bytes that they all take.

    A buffer takes over the memory of one that its threads are sure to have finished with. Memory
    that another core has cached is slow to write.
    """
    users: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for task, places in schedule.places.items():
        for buffer in {x.buffer for x in tasks[task].accesses} & sizes.keys():
            users[buffer] += places
    count = len(schedule.threads)
    offsets: dict[int, int] = {}
    # By size and by the threads that use them: an offset, and the steps after which it is free.
    blocks: dict[Hashable, list[tuple[int, list[int]]]] = defaultdict(list)
    end = 0
    for buffer, places in users.items():
        size = -(-sizes[buffer] // 64) * 64
        clocks = [schedule.threads[thread][step].after for thread, step in places]
        sure = [min(clock[thread] for clock in clocks) for thread in range(count)]
        thread, alike = places[0][0], blocks[size, *dict.fromkeys(t for t, _ in places)]
        free = (x for x in alike if all(map(int.__le__, x[1], sure)))
        # The one that this thread used last is the likeliest to be in its cache.
        if (block := max(free, key=lambda x: x[1][thread], default=None)) is None:
            alike.append(block := (end, [0] * count))
            end += size + _STAGGER * (size > 1024)
        for thread, step in places:
            block[1][thread] = max(block[1][thread], step + 1)
        offsets[buffer] = block[0]
    return offsets, end
