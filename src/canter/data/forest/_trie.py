"""The forest's nodes. Each is one step, and a root is a step from nowhere."""

from collections.abc import Sequence

import numpy as np

from canter.data.forest._format import Format

NONE = -1
STATS = np.dtype([("visits", "i8"), ("value", "f8"), ("wins", "f8")])


class Trie:
    """The dicts are keyed by whole values, which they compare: equal hashes merge nothing."""

    def __init__(self, format: Format) -> None:
        self.format = format
        self.rows = np.zeros((0, format.width), np.uint8)  # with room to grow, as has `stats`
        self.stats = np.zeros(0, STATS)
        self.parents: list[int] = []
        self.children: list[list[int]] = []
        self.ended: list[bool] = []
        self.state_of: list[int] = []  # each node's observation, by its number in `states`
        self.states: dict[bytes, int] = {}
        self.places: dict[int, list[int]] = {}  # each state's nodes, oldest first
        self.edges: dict[tuple[int, int, bytes], int] = {}  # by parent, next state and the rest

    def find(self, observation: bytes) -> int:
        """Its first node from which steps go on; or else one that is not done, or else any."""
        places = self.places.get(self.states.get(observation, NONE), [])
        return min(places, key=lambda n: (not self.children[n], self.ended[n]), default=NONE)

    def _starts(self, observation: bytes) -> list[int]:
        """Where a path from there may start: at its root, or else anywhere that is not done."""
        places = self.places.get(self.states.get(observation, NONE), [])
        found = (node for node in places if not self.ended[node])
        if (first := next(found, NONE)) == NONE:
            return []
        return [first] if self.parents[first] == NONE else [first, *found]

    def merge(self, rows: np.ndarray, follows: Sequence[int], start: int = NONE) -> list[int]:
        """The node of each step, which is added if it is new.

        Step `i` goes on from step `follows[i]`, or with NONE from the node `start`, if it can.
        Otherwise it starts where most of its path is known, or at a new root.
        """
        format, states = self.format, self.states
        before, after, rest = (
            format.identities(rows, paths) for paths in (format.before, format.after, format.edge)
        )

        def child(node: int, i: int) -> int | None:
            return self.edges.get((node, states.get(after[i], NONE), rest[i]))

        def best_start(i: int) -> int:
            tracks = [(node, node) for node in self._starts(before[i])]
            while len(tracks) > 1:
                if not (further := [(s, n) for s, at in tracks if (n := child(at, i))]):
                    break
                tracks, i = further, i + 1
                if i == len(rows) or follows[i] != i - 1 or before[i] != after[i - 1]:
                    break
            return tracks[0][0] if tracks else NONE

        nodes: list[int] = []
        for i, ended in enumerate(format.ended(rows)):
            at = start if follows[i] == NONE else nodes[follows[i]]
            lost = at == NONE or self.ended[at] or self.state_of[at] != states.get(before[i])
            if lost and (at := best_start(i)) == NONE:
                at = self._append(format.root(rows[i]), NONE, before[i], b"", False)
            node = child(at, i)
            nodes.append(node or self._append(rows[i], at, after[i], rest[i], ended))
        return nodes

    def restore(self, rows: np.ndarray, parents: Sequence[int]) -> None:
        format = self.format
        after, rest = format.identities(rows, format.after), format.identities(rows, format.edge)
        for node in zip(rows, parents, after, rest, format.ended(rows), strict=True):
            if not NONE <= node[1] < len(self.parents):
                raise ValueError("a node comes before its parent")
            self._append(*node)

    def _append(self, row: np.ndarray, parent: int, after: bytes, rest: bytes, ended: bool) -> int:
        node = len(self.parents)
        if node == len(self.rows):
            more = max(node // 2, 16)
            self.stats = np.concatenate([self.stats[:node], np.zeros(more, STATS)])
            self.rows = np.pad(self.rows, ((0, more), (0, 0)))
        self.rows[node] = row
        state = self.states.setdefault(after, len(self.states))
        self.parents.append(parent)
        self.children.append([])
        self.ended.append(ended)
        self.state_of.append(state)
        self.places.setdefault(state, []).append(node)
        if parent != NONE:
            self.children[parent].append(node)
            self.edges[parent, state, rest] = node
        return node
