"""Each row's following step in a flat stream, where the rows of several envs may take turns."""

import hashlib
from collections import OrderedDict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch

from canter._keys import MASK, Path
from canter._storage.memory import Block
from canter._storage.raw import to_numpy
from canter.data._order import IS_INIT
from canter.data.replay_buffers._columns import Commit, array_loader, check_saved
from canter.data.replay_buffers._layout import Field, Rows
from canter.data.replay_buffers._ring import Ring
from canter.data.replay_buffers._runs import EpisodeRule, joined_bytes

_DIGEST = 16  # bytes


class Joints(NamedTuple):
    """A row follows an earlier one that has not `ended`, if its `before` is that one's `after`."""

    before: np.ndarray  # [rows, bytes]
    after: np.ndarray  # [rows, bytes]
    ended: np.ndarray  # [rows]
    fresh: np.ndarray  # [rows]: it follows nothing


class Successors:
    """How many rows later each row's following step is. 0 means that it has none yet.

    The rows that wait for one are known only to the process that wrote them.
    """

    BYTES_PER_ROW = 8

    def __init__(self, ring: Ring, fields: Mapping[Path, Field], rule: EpisodeRule) -> None:
        self._ring, self._rule = ring, rule
        self.gaps = Block((ring.capacity,), np.int64)
        self._before = rule.ids + rule.carried
        self._after = rule.ids + [("next", *path) for path in rule.carried]
        self._marks = [path for path in (IS_INIT, MASK) if path in fields]
        self._waiting: OrderedDict[int, bytes] = OrderedDict()  # by stamp, oldest first
        self._by_digest: dict[bytes, dict[int, None]] = {}  # the same stamps, in the same order
        self._gap = 0  # that of the latest link
        self._is_steady = False  # whether the link before had the same
        self.is_writing = False  # left true by a write that was cut short

    @property
    def unfollowed(self) -> int:
        """How many rows have neither an end nor a following step."""
        return len(self._waiting)

    def joints(self, rows: Mapping[Path, Rows], count: int) -> Joints:
        ended, fresh = self._rule.ended(rows, count), np.zeros(count, np.bool_)
        for path in self._marks:
            flag = to_numpy(rows[path]).reshape(count, -1).all(1)
            if path == MASK:
                ended, fresh = ended | ~flag, fresh | ~flag
            else:
                fresh = fresh | flag
        before, after = (joined_bytes(rows, paths, count) for paths in (self._before, self._after))
        return Joints(before, after, ended, fresh)

    def extend(self, first: int, joints: Joints) -> None:
        """Link the rows from `first` on. The caller clears `is_writing` once they count."""
        if self.is_writing:
            self.forget()
        self.is_writing = True
        ring, gaps, (before, after, ended, fresh) = self._ring, self.gaps.array, joints
        count, origin = len(before), ring.first_stamp
        while self._waiting and next(iter(self._waiting)) < origin + ring.oldest:
            self._take(next(iter(self._waiting)))
        slots = ring.span(first, first + count)
        # Neighbours that join up need no search, unless two envs that take turns may be in one
        # state. Ids tell those apart, and a write that is one whole run has none.
        adjacent = ~ended[:-1] & ~fresh[1:] & (before[1:] == after[:-1]).all(1)
        is_one_run = self._gap <= 1 and (adjacent | ended[:-1] | fresh[1:]).all()
        if not (self._rule.ids or is_one_run):
            adjacent[:] = False
        has_previous, has_next = np.insert(adjacent, 0, False), np.append(adjacent, False)
        gaps[slots] = has_next
        for i in np.flatnonzero(~(has_previous & has_next)).tolist():
            stamp = origin + first + i
            if has_previous[i]:
                self._gap = 1
            elif not fresh[i] and self._waiting:
                self._link(stamp, _digest(before[i]))
            elif self._rule.ids and self._waiting:  # padding or a start closes what had its id
                for earlier in list(self._by_digest.get(_digest(before[i]), ())):
                    self._take(earlier)
            if not (has_next[i] or ended[i]):
                self._wait(stamp, _digest(after[i]))

    def _link(self, stamp: int, digest: bytes) -> None:
        """Of several rows that this one could follow, take the one that keeps up the rhythm."""
        if (waiting := self._by_digest.get(digest)) is None:
            return
        ring, gaps, gap = self._ring, self.gaps.array, self._gap
        earlier = stamp - gap
        if earlier not in waiting:
            takes_turns = gap > 1 and self._is_steady and not self._rule.ids
            slot = (earlier - ring.first_stamp) % ring.capacity
            if takes_turns and not gaps[slot] and earlier not in self._waiting:
                return  # its env's episode has ended, and the new one starts where another env is
            earlier = stamp - 1 if gap and stamp - 1 in waiting else next(iter(waiting))
        self._take(earlier)
        self._is_steady = stamp - earlier == gap
        gaps[(earlier - ring.first_stamp) % ring.capacity] = self._gap = stamp - earlier

    def _wait(self, stamp: int, digest: bytes) -> None:
        self._waiting[stamp] = digest
        self._by_digest.setdefault(digest, {})[stamp] = None

    def _take(self, stamp: int) -> None:
        digest = self._waiting.pop(stamp)
        del self._by_digest[digest][stamp]
        if not self._by_digest[digest]:
            del self._by_digest[digest]

    def forget(self) -> None:
        """Let no later row follow those that are there."""
        self._waiting.clear()
        self._by_digest.clear()
        self._gap, self.is_writing = 0, False

    def repair(self) -> None:
        """Drop the links to rows that were never written whole."""
        ring, gaps = self._ring, self.gaps.array[: self._ring.used]
        gaps[ring.rows(np.arange(len(gaps))) + gaps >= ring.written] = 0
        self.forget()

    def following(self, slots: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
        """Slots [rows, length] from each of `slots` on, the last one repeated, and their count."""
        gaps = self.gaps.array
        window, real = np.empty((len(slots), length), np.int64), np.ones(len(slots), np.int64)
        window[:, 0] = slots
        for step in range(1, length):
            gap = gaps.take(slots)
            window[:, step] = slots = (slots + gap) % len(gaps)
            real += gap > 0
        return window, real

    def walk(self, slots: np.ndarray, most: np.ndarray | int) -> tuple[np.ndarray, np.ndarray]:
        """The slots that lie up to `most` steps after `slots`, and how many steps that is."""
        gaps, steps = self.gaps.array, np.zeros_like(slots)
        while (gap := gaps.take(slots) * (steps < most)).any():
            slots, steps = (slots + gap) % len(gaps), steps + (gap > 0)
        return slots, steps

    def state(self) -> dict[str, torch.Tensor | int]:
        digests = np.frombuffer(b"".join(self._waiting.values()), np.uint8)
        return {
            "gaps": torch.from_numpy(self.gaps.array[: self._ring.used]),
            "waiting": torch.from_numpy(np.array(list(self._waiting), np.int64)),
            "digests": torch.from_numpy(digests.reshape(-1, _DIGEST).copy()),
            "gap": self._gap,
            "is_steady": self._is_steady,
        }

    def loaders(self, saved: Mapping[str, torch.Tensor], ring: Ring) -> list[Commit]:
        """`ring` has the saved counters."""
        load_gaps = array_loader(self.gaps.array[: ring.used], saved["gaps"])
        count, gap, is_steady = len(saved["waiting"]), int(saved["gap"]), bool(saved["is_steady"])
        stamps = check_saved(saved["waiting"], (count,), torch.int64).tolist()
        digests = check_saved(saved["digests"], (count, _DIGEST), torch.uint8).numpy()
        if (saved["gaps"] < 0).any():
            raise ValueError("the saved episode index is impossible")

        def commit() -> None:
            self.forget()
            for stamp, digest in zip(stamps, digests, strict=True):
                self._wait(stamp, digest.tobytes())
            self._gap, self._is_steady = gap, is_steady

        return [load_gaps, commit]

    def adopt(self, ages: np.ndarray, newest: Mapping[Path, Rows] | None) -> None:
        """Take the links between neighbours from `Runs`, for a save that has no others."""
        ring = self._ring
        self.gaps.array[:] = np.roll(ages, -1) > 0
        self.repair()
        if newest is not None and not (joints := self.joints(newest, 1)).ended[0]:
            self._wait(ring.first_stamp + ring.written - 1, _digest(joints.after[0]))


def _digest(row: np.ndarray) -> bytes:
    return hashlib.blake2b(row.tobytes(), digest_size=_DIGEST).digest()
