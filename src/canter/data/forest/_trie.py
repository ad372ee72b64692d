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
        self.first: dict[int, int] = {}  # a state's earliest node; one that is not done if any
        self.edges: dict[tuple[int, int, bytes], int] = {}  # by parent, next state and the rest

    def find(self, observation: bytes) -> int:
        return self.first.get(self.states.get(observation, NONE), NONE)

    def merge(self, rows: np.ndarray, follows: Sequence[int], start: int = NONE) -> list[int]:
        """The node of each step, which is added if it is new.

        Step `i` goes on from step `follows[i]`, or with NONE from the node `start`, if it can.
        Otherwise it goes on from the first node that has its observation, or from a new root.
        """
        format, states = self.format, self.states
        before, after, rest = (
            format.identities(rows, paths) for paths in (format.before, format.after, format.edge)
        )
        nodes: list[int] = []
        for i, ended in enumerate(format.ended(rows)):
            at = start if follows[i] == NONE else nodes[follows[i]]
            if at == NONE or self.ended[at] or self.state_of[at] != states.get(before[i]):
                at = self.find(before[i])
                if at == NONE or self.ended[at]:
                    at = self._append(format.root(rows[i]), NONE, before[i], b"", False)
            node = self.edges.get((at, states.get(after[i], NONE), rest[i]))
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
        if self.ended[self.first.setdefault(state, node)] and not ended:
            self.first[state] = node
        if parent != NONE:
            self.children[parent].append(node)
            self.edges[parent, state, rest] = node
        return node
