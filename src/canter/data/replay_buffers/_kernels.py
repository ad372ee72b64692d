"""The loops over rows and tree nodes. See `_ring` for rows, slots and envs.

`age[row % len(age)]` counts the earlier rows of the same run: 0 where an episode begins.
"""

import numpy as np
from numpy import ndarray as Array

from canter._jit import kernel

FAN_OUT = 8  # children per tree node: one cache line of float64
_MAX_AGE = 2**31 - 2


@kernel
def link(
    age: Array, last: Array, is_open: Array, first: int, before: Array, after: Array, ended: Array
) -> int:
    """Set the ages of new rows, and count those that break a run which had not ended.

    A row continues its env's run if its `before` equals the `after` of the row before it.
    `last` [num_envs, bytes] and `is_open` [num_envs] carry that row from one call to the next.
    """
    num_envs, size, count = len(last), len(age), len(before)
    breaks = 0
    for i in range(count):
        previous = last[i] if i < num_envs else after[i - num_envs]
        continues = is_open[i] if i < num_envs else not ended[i - num_envs]
        if continues:
            current, difference = before[i], np.uint8(0)
            for j in range(len(current)):
                difference |= current[j] ^ previous[j]
            if difference:
                continues = False
                breaks += 1
        row = first + i
        age[row % size] = min(age[(row - num_envs) % size], _MAX_AGE) + 1 if continues else 0
    for env in range(num_envs):
        source, target = after[count - num_envs + env], last[env]
        for j in range(len(source)):
            target[j] = source[j]
        is_open[env] = not ended[count - num_envs + env]
    return breaks


@kernel
def window(
    age: Array, num_envs: int, written: int, rows: Array, back: int, ahead: int
) -> tuple[Array, Array]:
    """The slots of the steps from `back` before each row to `ahead` after it, and how many exist.

    A window never leaves its row's run or passes the newest row: it repeats the edge instead.
    """
    size = len(age)
    slots = np.empty((len(rows), back + 1 + ahead), np.int64)
    real = np.empty(len(rows), np.int64)
    for i, row in enumerate(rows):
        slot = row % size
        behind = min(back, age[slot])
        for step in range(back + 1):
            earlier = slot - min(step, behind) * num_envs
            slots[i, back - step] = earlier + size if earlier < 0 else earlier
        steps = 0
        for step in range(1, ahead + 1):
            later = slot + num_envs - size if slot + num_envs >= size else slot + num_envs
            if steps == step - 1 and row + step * num_envs < written and age[later] > 0:
                steps, slot = step, later
            slots[i, back + step] = slot
        real[i] = behind + 1 + steps
    return slots, real


@kernel
def places(real: Array, length: int) -> Array:
    """[3, slices, length]: each row's slice, its place there, and that slice's `real` steps."""
    out = np.empty((3, len(real), length), np.int64)
    for i in range(len(real)):
        for step in range(length):
            out[0, i, step], out[1, i, step], out[2, i, step] = i, step, real[i]
    return out


@kernel
def list_ends(
    ends: Array,
    span: Array,
    age: Array,
    num_envs: int,
    oldest: int,
    first: int,
    stop: int,
    need: int,
) -> None:
    """Keep a queue of the last rows of the finished runs that still have `need` rows stored.

    Runs lose rows in the order in which they ended, so they leave by the queue's front.
    """
    size, room, reach = len(age), len(age) // need + 1, (need - 1) * num_envs
    while span[0] < span[1] and ends[span[0] % room] - reach < oldest:
        span[0] += 1
    for row in range(max(first, oldest + reach + num_envs), stop):
        if age[row % size] == 0 and age[(row - num_envs) % size] + 1 >= need:
            ends[span[1] % room] = row - num_envs
            span[1] += 1


@kernel
def draw_starts(
    ends: Array,
    span: Array,
    age: Array,
    num_envs: int,
    oldest: int,
    written: int,
    need: int,
    length: int,
    noise: Array,
) -> Array:
    """First rows of slices: a run, then a place in it, uniformly. Empty if no run will do."""
    size, room, finished = len(age), len(age) // need + 1, span[1] - span[0]
    current = [
        row
        for row in range(max(written - num_envs, oldest + (need - 1) * num_envs), written)
        if age[row % size] + 1 >= need
    ]
    runs = finished + len(current)
    starts = np.empty(len(noise) // 2 if runs else 0, np.int64)
    for i in range(len(starts)):
        run = int(noise[2 * i] * runs)
        end = ends[(span[0] + run) % room] if run < finished else current[run - finished]
        stored = min(age[end % size], (end - oldest) // num_envs) + 1
        offset = int(noise[2 * i + 1] * max(stored - length + 1, 1))
        starts[i] = end - (stored - 1 - offset) * num_envs
    return starts


@kernel
def can_start(
    age: Array, num_envs: int, oldest: int, written: int, rows: Array, length: int, strict: bool
) -> Array:
    """Whether a whole slice begins at each row, or, unless `strict`, a run that is too short."""
    size = len(age)
    allowed = np.empty(len(rows), np.bool_)
    for i, row in enumerate(rows):
        end = row + (length - 1) * num_envs
        whole = end < written and age[end % size] + 1 >= length
        allowed[i] = whole or (not strict and (age[row % size] == 0 or row - num_envs < oldest))
    return allowed


@kernel
def shuffle(order: Array, start: int, size: int, noise: Array) -> None:
    """Continue a Fisher-Yates shuffle of `order[:size]` from `start`, for `len(noise)` places."""
    for i in range(start, start + len(noise)):
        j = i + int(noise[i - start] * (size - i))
        order[i], order[j] = order[j], order[i]


@kernel
def set_leaves(sums: Array, least: Array, levels: Array, slots: Array, values: Array) -> None:
    """Set leaves, then recompute the nodes above from their children, so no error builds up.

    `levels` says where each level begins in `sums`. `least` has the smallest positive leaf under
    each node, or 0, and leaves out the level of the leaves.
    """
    for i, slot in enumerate(slots):
        sums[slot] = values[i]
    nodes = slots.copy()
    count = len(nodes)
    for level in range(1, len(levels)):
        below, here, skipped = levels[level - 1], levels[level], levels[1]
        minima = sums if level == 1 else least[below - skipped :]
        width = (here - below) // FAN_OUT
        if count >= width:  # near the root it is less work to do the whole level once
            count = width
            for i in range(count):
                nodes[i] = i * FAN_OUT
        kept = 0
        for i in range(count):
            node = nodes[i] // FAN_OUT
            if kept and node == nodes[kept - 1]:
                continue
            nodes[kept] = node
            kept += 1
            total, smallest = 0.0, np.inf
            for child in range(np.uint64(node * FAN_OUT), np.uint64((node + 1) * FAN_OUT)):
                total += sums[np.uint64(below) + child]
                smallest = min(smallest, minima[child] if minima[child] > 0 else np.inf)
            sums[here + node] = total
            least[here - skipped + node] = smallest if total > 0 else 0.0
        count = kept


@kernel
def draw_leaves(sums: Array, levels: Array, noise: Array) -> Array:
    """Leaves in proportion to their values.

    All draws descend together, a level at a time, so that their cache misses overlap. Each
    bisects a node's 8 children without a branch, which the processor could not predict.
    """
    one, two, three, four = np.uint64(1), np.uint64(2), np.uint64(3), np.uint64(4)
    factors = np.arange(2.0)  # looked up: LLVM would turn a product with a bool into a branch
    targets = noise * sums[-1]
    nodes = np.zeros(len(noise), np.int64)
    for level in range(len(levels) - 2, -1, -1):
        start = levels[level]
        for i in range(len(nodes)):
            at, target = np.uint64(start + nodes[i] * FAN_OUT), targets[i]
            left = (sums[at] + sums[at + one]) + (sums[at + two] + sums[at + three])
            right = np.uint64(target >= left)
            at, target = at + four * right, target - left * factors[right]
            left = sums[at] + sums[at + one]
            right = np.uint64(target >= left)
            at, target = at + two * right, target - left * factors[right]
            left = sums[at]
            right = np.uint64(target >= left)
            at, target = at + right, target - left * factors[right]
            while sums[at] == 0:  # rounding passed the last child that has mass
                at -= one
                target = sums[at]
            nodes[i], targets[i] = np.int64(at) - start, target
    return nodes
