"""A view of one tree of a forest. Nothing here recurses, so a tree may have any depth."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, Literal

import torch
from tensordict import TensorDict

from canter._errors import UsageError
from canter._keys import as_key
from canter.data.forest._trie import NONE, Trie

_MAX_PATH_ENTRIES = 10**8  # in the paths of all vertices together


def _statistic(name: str, checked: Callable[[Any], object]) -> Any:
    def get(tree: "Tree") -> Any:
        return tree._trie.stats[name][tree._steps[0] if tree._steps else tree._end].item()

    def set_(tree: "Tree", value: object) -> None:
        # On all of its steps, so that both parts keep it if a later fork divides them.
        trie, nodes = tree._trie, tree._steps or [tree._end]
        if tree.parent is None and tree._steps:  # also on its root, unless that has its own
            root = trie.parents[nodes[0]]
            if trie.parents[root] == NONE or trie.stats[name][root] == get(tree):
                nodes = [root, *nodes]
        trie.stats[name][nodes] = checked(value)

    return property(get, set_)


def _count(value: Any) -> int:
    if (count := operator.index(value)) < 0:
        raise ValueError(f"a count of visits cannot be {count}")
    return count


def _finite(value: Any) -> float:
    if not math.isfinite(number := float(value)):
        raise ValueError(f"a vertex's value must be finite, not {number}")
    return number


class Tree:
    """A vertex, with all that lies below it. `MCTSForest.get_tree` makes one.

    Its shape is that of the forest at that moment. `visits`, `value` and `wins` are yours to set:
    they are kept in the forest, start at 0, and are saved with it.

    Attributes:
        subtree: the list of its children, oldest first. None for a leaf.
        rollout: the steps that lead to it from its parent, or for the top vertex from the root.
            None if the root itself forks.
        node_data: the observations at the end of those steps.
        is_terminal: whether the episode is done there.
        node_id: its number in the tree, from 0 at the top, depth first.

    >>> from canter.data import MCTSForest
    >>> from canter.envs.native import TicTacToe
    >>> forest, played = MCTSForest(), TicTacToe().rollout(4)
    >>> forest.extend(played)
    >>> forest.get_tree(played[0]).visits += 1
    >>> tree = forest.get_tree(played[0], compact=False)
    >>> tree.visits, tree.num_vertices(), list(tree.valid_paths())
    (1, 4, [(0, 0, 0)])
    """

    visits = count = _statistic("visits", _count)
    value = _statistic("value", _finite)
    wins = _statistic("wins", _finite)

    def __init__(
        self,
        _trie: Trie,
        _device: torch.device | None,
        _steps: list[int],
        _end: int,
        _parent: "Tree | None",
        _node_id: int,
    ) -> None:
        self._trie, self._device, self._steps, self._end = _trie, _device, _steps, _end
        self.parent, self.node_id, self.is_terminal = _parent, _node_id, _trie.ended[_end]
        self.subtree: list[Tree] | None = None

    @cached_property
    def rollout(self) -> TensorDict | None:
        return self._rollout(self._steps)

    @cached_property
    def node_data(self) -> TensorDict:
        return self._trie.format.observation(self._trie.rows[self._end], self._device)

    @property
    def num_children(self) -> int:
        return len(self.subtree or ())

    def vertices(self, *, key_type: Literal["id", "hash", "path"] = "id") -> dict[object, "Tree"]:
        """This vertex and all below it, by `node_id` or by path. "hash" means "id"."""
        if key_type == "path":
            return dict(self._with_paths())
        if key_type not in ("id", "hash"):
            raise ValueError(f'key_type must be "id", "hash" or "path", not {key_type!r}')
        return {vertex.node_id: vertex for _, vertex in self._walk()}

    def edges(self) -> list[tuple[int, int]]:
        """The `node_id`s of each parent and child."""
        return [(v.node_id, child.node_id) for _, v in self._walk() for child in v.subtree or ()]

    def num_vertices(self) -> int:
        return sum(1 for _ in self._walk())

    def max_length(self) -> int:
        """The length of the longest path, in vertices below this one."""
        return max(len(path) for path, _ in self._walk())

    def valid_paths(self) -> Iterator[tuple[int, ...]]:
        """The path to each leaf: the index into `subtree` to take at each vertex."""
        return (tuple(path) for path, vertex in self._walk() if not vertex.subtree)

    def rollout_from_path(self, path: Sequence[int]) -> TensorDict | None:
        """This vertex's `rollout`, joined to those of the vertices along `path`."""
        vertex, steps = self, list(self._steps)
        for depth, index in enumerate(path):
            if not vertex.subtree or not 0 <= index < len(vertex.subtree):
                raise IndexError(
                    f"entry {depth} of the path is {index}, "
                    f"but the vertex there has {vertex.num_children} children"
                )
            vertex = vertex.subtree[index]
            steps += vertex._steps
        return self._rollout(steps)

    def to_string(self, node_format_fn: Callable[["Tree"], object] | None = None) -> str:
        """A line for each vertex: its path, and `node_format_fn(vertex)` or its `node_data`."""
        describe = node_format_fn or (
            lambda vertex: " ".join(repr(vertex.node_data.to_dict()).split())
        )
        return "\n".join(
            f"{' ' * (len(path) - 1)}{path} {describe(vertex)}"
            for path, vertex in self._with_paths()
            if vertex._steps or not vertex.subtree
        )

    def plot(
        self, *, make_labels: Callable[["Tree"], object] | None = None, ax: object = None
    ) -> Any:
        """Draw the tree with matplotlib, in `ax` or in a new figure, and return the figure.

        A label is `make_labels(vertex)`; by default its actions, and its visits and value if set.
        """
        from canter.data.forest._plot import plot

        return plot([(len(path), v) for path, v in self._walk()], make_labels or Tree._label, ax)

    def __repr__(self) -> str:
        return (
            f"Tree(steps={len(self._steps)}, children={self.num_children}, "
            f"visits={self.visits}, value={self.value:.4g})"
        )

    def _label(self) -> str:
        label = "root"
        if (first := self._rollout(self._steps[:6])) is not None:
            actions = first.get(as_key(self._trie.format.keys["action"][0]))
            label = " ".join(_short(action.flatten().tolist()) for action in actions[:5])
            if len(self._steps) > 5 or len(label) > 30:
                label = f"{label[:30]}... ({len(self._steps)} steps)"
        return label + (
            f"  n={self.visits} v={self.value:.2f}" if self.visits or self.value else ""
        )

    def _rollout(self, steps: list[int]) -> TensorDict | None:
        return self._trie.format.unpack(self._trie.rows[steps], self._device) if steps else None

    def _walk(self) -> Iterator[tuple[list[int], "Tree"]]:
        """Each vertex with its path, depth first. The path is one list that keeps changing."""
        path: list[int] = []
        stack = [(0, 0, self)]
        while stack:
            depth, index, vertex = stack.pop()
            if depth:
                path[depth - 1 :] = [index]
            yield path, vertex
            stack += [(depth + 1, *child) for child in enumerate(vertex.subtree or ())][::-1]

    def _with_paths(self) -> Iterator[tuple[tuple[int, ...], "Tree"]]:
        if sum(len(path) for path, _ in self._walk()) > _MAX_PATH_ENTRIES:
            raise UsageError(
                f"the paths of this tree's vertices have over {_MAX_PATH_ENTRIES:,} entries in "
                "all, too many to list: get the tree with compact=True or a max_depth"
            )
        return ((tuple(path), vertex) for path, vertex in self._walk())


def _short(numbers: list[Any]) -> str:
    if (
        numbers
        and isinstance(numbers[0], int)
        and len(numbers) > 1
        and sorted(numbers)[-2:] == [0, 1]
    ):
        return str(numbers.index(1))  # one-hot
    text = ",".join(
        f"{number:.3g}" if isinstance(number, float) else str(number) for number in numbers
    )
    return text if len(numbers) == 1 else f"[{text}]"


def view(
    trie: Trie, root: int, max_depth: int | None, compact: bool, device: torch.device | None
) -> Tree:
    """The tree below the node `root`. The top vertex takes in the steps that all paths share."""
    children = trie.children
    made: list[Tree] = []
    lone = len(children[root]) == 1
    stack: list[tuple[int, Tree | None, int]] = [(children[root][0] if lone else root, None, 0)]
    while stack:
        node, parent, depth = stack.pop()
        steps = [] if node == root else [node]
        while compact and len(children[node]) == 1:
            steps.append(node := children[node][0])
        made.append(vertex := Tree(trie, device, steps, node, parent, len(made)))
        if parent is not None:
            assert parent.subtree is not None
            parent.subtree.append(vertex)
        if children[node] and depth != max_depth:
            vertex.subtree = []
            stack += [(child, vertex, depth + 1) for child in reversed(children[node])]
    return made[0]
