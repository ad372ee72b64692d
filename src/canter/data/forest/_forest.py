"""The forest: which keys it reads, and how rollouts get into it and out."""

import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path as FilePath
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from canter._errors import SpecError, UsageError
from canter._keys import MASK, Key, Path, as_keys, as_path, build, groups, leaves, show
from canter._storage.archive import read_archive, write_archive
from canter._trees import Saved, State
from canter.data.forest._format import Format
from canter.data.forest._tree import Tree, view
from canter.data.forest._trie import NONE, STATS, Trie
from canter.data.specs.base import Device, as_device

VERSION = 1
FILE_NAME = "forest.canter"
_ROLES = ("observation", "action", "reward", "done")
Keys = Key | Iterable[Key] | None


def _keys_property(role: str) -> object:
    def get(forest: "MCTSForest") -> list[Key]:
        return as_keys(forest._keys.get(role, [role]))

    def set_(forest: "MCTSForest", keys: Keys) -> None:
        if keys is None:
            return
        paths = [as_path(key) for key in as_keys(keys)]
        if not paths and role in _ROLES[:2]:
            raise ValueError(f"{role}_keys cannot be empty")
        if forest._trie is not None and paths != forest._keys[role]:
            raise UsageError(f"{role}_keys cannot change once the forest has steps")
        forest._keys[role] = paths

    return property(get, set_)


class MCTSForest:
    """Rollouts, merged into trees by observation and action. It grows as needed.

    The keys are given without "next". By default they are "observation", "action", "reward" and
    "done", with "terminated" and "truncated" if the first rollout has them. A step's other
    entries are kept as first seen, but for `excluded_keys` and the group "collector". Steps are
    stored on the CPU, and come back on `device`.

    >>> from canter.data import MCTSForest
    >>> from canter.envs.native import TicTacToe
    >>> game, forest = TicTacToe(), MCTSForest()
    >>> forest.get_keys_from_env(game)
    >>> forest.extend(TicTacToe(200).rollout(9, break_when_all_done=True))
    >>> len(forest.get_tree(game.reset()).subtree)
    9
    """

    observation_keys, action_keys, reward_keys, done_keys = map(_keys_property, _ROLES)

    def __init__(
        self,
        *,
        done_keys: Keys = None,
        reward_keys: Keys = None,
        observation_keys: Keys = None,
        action_keys: Keys = None,
        excluded_keys: Keys = None,
        device: Device = None,
    ) -> None:
        self._trie: Trie | None = None
        self._keys: dict[str, list[Path]] = {}  # those that have been chosen
        self._cursor = NONE  # where the last `add` ended
        self.observation_keys, self.action_keys = observation_keys, action_keys
        self.reward_keys, self.done_keys = reward_keys, done_keys
        self.excluded_keys, self.device = as_keys(excluded_keys), as_device(device)

    def get_keys_from_env(self, env: object) -> None:
        """Take from `env` the keys of each kind that has not been given."""
        for role in _ROLES:
            if role not in self._keys:
                setattr(self, f"{role}_keys", getattr(env, f"{role}_keys"))

    def __len__(self) -> int:
        """The number of distinct steps."""
        return 0 if self._trie is None else len(self._trie.edges)

    def extend(self, rollout: TensorDictBase) -> None:
        """Merge a rollout, or a batch of them with time last, into the trees.

        - A rollout from a new root starts a tree with one leaf.
        - One that leaves a known path adds a vertex at the fork, and a leaf at its own end.
        - A repeat of a known path, or of its beginning, changes nothing.
        - One that runs past a leaf lengthens that leaf.

        A step is known if, after the same path, it has the same action and the same outcome: next
        observation, reward and done flags. So paths that meet again stay apart, and a cycle is
        unrolled. A rollout that starts at an observation inside a tree goes on from there; of
        several such places, from the first where most of it is known. Each episode of a rollout is
        merged by itself, and padding is left out.

        >>> import torch
        >>> from tensordict import TensorDict
        >>> from canter.data import MCTSForest
        >>> def walk(*places):  # each action names the place that it leads to
        ...     x, n = torch.tensor(places), len(places) - 1
        ...     after = {"observation": x[1:], "reward": torch.zeros(n, 1)}
        ...     after["done"] = torch.zeros(n, 1, dtype=torch.bool)
        ...     return TensorDict(observation=x[:-1], action=x[1:], next=after, batch_size=[n])
        >>> forest, root = MCTSForest(), TensorDict(observation=torch.tensor(0))
        >>> def show():
        ...     print(forest.to_string(root, lambda vertex: vertex.rollout["action"].tolist()))
        >>> forest.extend(walk(0, 1, 2, 3))  # a new root
        >>> show()
        () [1, 2, 3]
        >>> forest.extend(walk(0, 1, 4, 5))  # a fork
        >>> forest.extend(walk(0, 1, 4, 5))  # a repeat
        >>> show()
        () [1]
        (0,) [2, 3]
        (1,) [4, 5]
        >>> forest.extend(walk(0, 1, 2, 3, 6))  # past a leaf
        >>> show()
        () [1]
        (0,) [2, 3, 6]
        (1,) [4, 5]
        """
        if not _checked(rollout).ndim:
            raise UsageError("extend takes a rollout, with time last; add takes a single step")
        if rollout.shape.numel():
            index = np.arange(rollout.shape.numel())
            self._merge(rollout, np.where(index % rollout.shape[-1], index - 1, NONE))

    def add(self, step: TensorDictBase) -> None:
        """Merge one step. It goes on from the last one added, if it starts where that ended."""
        if _checked(step).ndim:
            raise UsageError(f"add takes one step, not a batch of {list(step.shape)}: use extend")
        if nodes := self._merge(step, np.array([NONE]), self._cursor):
            self._cursor = nodes[0]

    def _merge(self, steps: TensorDictBase, follows: np.ndarray, start: int = NONE) -> list[int]:
        """`Trie.merge` for the real steps, flattened. Nothing changes if they are refused."""
        entries = leaves(steps)
        real = entries.get(MASK)
        excluded = [as_path(key) for key in self.excluded_keys]
        for prefix in (MASK[:1], ("_step",), *excluded, *(("next", *path) for path in excluded)):
            entries = {path: x for path, x in entries.items() if path[: len(prefix)] != prefix}
        trie = self._trie or Trie(self._format_of(entries, steps))
        rows = trie.format.pack(entries, steps.ndim)
        if real is not None:
            real = real.reshape(-1).bool().numpy(force=True)
            places = np.append(np.where(real, real.cumsum() - 1, NONE), NONE)
            rows, follows = rows[real], places[follows[real]]
        self._trie, self._keys = trie, {role: list(own) for role, own in trie.format.keys.items()}
        return trie.merge(rows, follows.tolist(), start)

    def _graft(self, steps: TensorDictBase, follows: np.ndarray, **numbers: np.ndarray) -> None:
        """Merge the steps of a search. `numbers` are its root's, and then those of each step."""
        start = NONE
        if (trie := self._trie) is not None:
            format, given = trie.format, leaves(steps)
            start = self._find(trie, steps[0])
            needed = {*format.before, *format.after, *format.edge}
            entries = {
                path: given.get(path, torch.zeros(len(steps), *shape, dtype=dtype))
                for path, (dtype, shape) in format.fields.items()
                if path in given or path not in needed
            }
            steps = build(entries, steps.shape)
        nodes = self._merge(steps, follows, start)
        trie = self._trie
        assert trie is not None
        root = trie.parents[nodes[0]]
        for name, values in numbers.items():
            trie.stats[name][nodes] = values[1:]
            if trie.parents[root] == NONE:  # any other has the numbers of the step that led there
                trie.stats[name][root] = values[0]

    @staticmethod
    def _find(trie: Trie, root: TensorDictBase) -> int:
        paths = trie.format.before
        row = trie.format.pack(leaves(root), root.ndim, paths)
        return trie.find(trie.format.identities(row, paths)[0])

    def _format_of(self, entries: Mapping[Path, Any], steps: TensorDictBase) -> Format:
        for path, value in entries.items():
            if not isinstance(value, Tensor):
                raise SpecError(f"a forest holds only tensors: name {show(path)} in excluded_keys")
        keys: dict[str, list[Path]] = {role: [(role,)] for role in _ROLES}
        keys["done"] += [
            (name,) for name in ("terminated", "truncated") if ("next", name) in entries
        ]
        fields = {path: (x.dtype, tuple(x.shape[steps.ndim :])) for path, x in entries.items()}
        return Format(keys | self._keys, fields, groups(steps))

    def get_tree(
        self, root: TensorDictBase, *, max_depth: int | None = None, compact: bool = True
    ) -> Tree:
        """The tree that starts at the observations in `root`, which may lie inside a larger one.

        With `compact`, steps between forks make one vertex; otherwise each step is one. Vertices
        more than `max_depth` below the top one are left out.
        """
        if max_depth is not None and operator.index(max_depth) < 0:
            raise ValueError(f"max_depth must be at least 0, got {max_depth}")
        if _checked(root).shape.numel() != 1:
            raise UsageError(f"a root is one step, not a batch of {list(root.shape)}")
        if (trie := self._trie) is None:
            raise UsageError("unknown root: the forest is empty")
        if (node := self._find(trie, root)) == NONE:
            keys = " and ".join(map(show, trie.format.before))
            raise UsageError(f"unknown root: no step of the forest has this {keys}")
        return view(trie, node, max_depth, compact, self.device)

    def to_string(
        self, td_root: TensorDictBase, node_format_fn: Callable[[Tree], object] | None = None
    ) -> str:
        """`get_tree(td_root).to_string(node_format_fn)`."""
        return self.get_tree(td_root).to_string(node_format_fn)

    @staticmethod
    def valid_paths(tree: Tree) -> Iterator[tuple[int, ...]]:
        return tree.valid_paths()

    def state_dict(self) -> State:
        """A copy of the keys, the steps and the vertices' numbers."""
        state: State = {"version": VERSION, "cursor": self._cursor, "format": None}
        state["keys"] = {role: [list(path) for path in own] for role, own in self._keys.items()}
        state["excluded"] = [list(as_path(key)) for key in self.excluded_keys]
        if (trie := self._trie) is not None:
            count = len(trie.parents)
            state |= {"format": trie.format.state_dict(), "rows": torch.tensor(trie.rows[:count])}
            state |= {name: torch.tensor(trie.stats[name][:count]) for name in STATS.names or ()}
            state["parents"] = torch.tensor(trie.parents, dtype=torch.int64)
        return state

    def load_state_dict(self, state: Saved) -> None:
        """Replace the forest's steps and keys. Trees from before keep showing the old ones."""
        if state.get("version", VERSION) != VERSION:
            raise UsageError(f"the forest has format version {state['version']}: upgrade canter")
        trie = None
        try:
            excluded, cursor = as_keys(map(tuple, state["excluded"])), state["cursor"]
            keys = (state["format"] or state)["keys"]
            keys = {role: [tuple(path) for path in own] for role, own in keys.items()}
            if state["format"] is not None:
                trie = Trie(Format.from_state(state["format"]))
                trie.restore(state["rows"].numpy(force=True), state["parents"].tolist())
                for name in STATS.names or ():
                    trie.stats[name][: len(trie.parents)] = state[name].numpy(force=True)
        except (KeyError, ValueError, TypeError) as error:
            raise UsageError(f"this is not the state of a forest: {error!r}") from error
        self._trie, self._cursor, self.excluded_keys = trie, cursor, excluded
        self._keys = keys

    def dumps(self, path: str | os.PathLike[str]) -> None:
        """Save to the folder `path`. An earlier save there stays whole until this one is."""
        FilePath(path).mkdir(parents=True, exist_ok=True)
        write_archive(FilePath(path, FILE_NAME), self.state_dict())

    def loads(self, path: str | os.PathLike[str]) -> None:
        """Load what `dumps` saved."""
        self.load_state_dict(read_archive(FilePath(path, FILE_NAME)))


def _checked(data: object) -> TensorDictBase:
    if not isinstance(data, TensorDictBase):
        raise TypeError(f"a forest takes TensorDicts, not a {type(data).__name__}")
    return data
