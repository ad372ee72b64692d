"""Moving from one step to the next."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, TypeAlias

from tensordict import TensorDictBase
from torch import Tensor

from canter._keys import Key, as_keys, as_path, is_group, unchecked

Tree: TypeAlias = dict[str, Any]  # a name maps to None if it is dropped, else to a Tree
_NOTHING: Tree = {}


def step_mdp(
    tensordict: TensorDictBase,
    next_tensordict: TensorDictBase | None = None,
    keep_other: bool = True,
    exclude_reward: bool = True,
    exclude_done: bool = False,
    exclude_action: bool = True,
    reward_keys: Key | Sequence[Key] = "reward",
    done_keys: Key | Sequence[Key] = "done",
    action_keys: Key | Sequence[Key] = "action",
) -> TensorDictBase:
    """The root of the following step: the entries of `"next"`, moved up.

    `keep_other` also keeps the root entries that `"next"` does not replace. The `exclude_` flags
    drop the given keys. Tensors are shared with the input, which is not changed. The result is
    written into `next_tensordict`, if there is one.

    >>> import torch
    >>> from tensordict import TensorDict
    >>> from canter.envs import step_mdp
    >>> step = TensorDict(x=torch.tensor(0), action=torch.tensor(5), next={"x": torch.tensor(1)})
    >>> step_mdp(step).to_dict()
    {'x': tensor(1)}
    """
    from_root, from_next = _dropped(
        _frozen(reward_keys) if exclude_reward else None,
        _frozen(done_keys) if exclude_done else None,
        _frozen(action_keys) if exclude_action else None,
    )
    following = tensordict.get("next", None)
    if following is None:
        raise KeyError('step_mdp needs a "next" entry: pass it what env.step returned')
    root = tensordict if keep_other else None
    if not keep_other and not exclude_action:
        root = tensordict.select(*as_keys(action_keys), strict=False)
    out = _merge(root, following, from_root, from_next)
    if tensordict.ndim and any(names := tensordict.names):
        out.names = names
    return out if next_tensordict is None else next_tensordict.update(out)


def _frozen(keys: Key | Sequence[Key]) -> tuple[Key, ...]:
    return (keys,) if isinstance(keys, str | tuple) else tuple(keys)


@lru_cache(maxsize=256)
def _dropped(*excluded: tuple[Key, ...] | None) -> tuple[Tree, Tree]:
    tree: Tree = {}
    for key in (key for keys in excluded for key in keys or ()):
        *parents, name = as_path(key)
        node: Tree | None = tree
        for parent in parents:
            node = None if node is None else node.setdefault(parent, {})
        if node is not None:
            node[name] = None
    return {**tree, "next": None}, tree


def _merge(old: Any, new: Any, from_old: Tree, from_new: Tree) -> TensorDictBase:
    """The entries of `old`, replaced by those of `new`, in fresh groups. Either may be None."""
    entries: dict[str, object] = {}
    nested: dict[str, list[object]] = {}
    for side, (source, dropped) in enumerate(((old, from_old), (new, from_new))):
        if source is None:
            continue
        for name, value in source.items():
            if dropped.get(name, _NOTHING) is None:
                continue
            if isinstance(value, Tensor) or not is_group(value):
                entries[name] = value
            else:
                nested.setdefault(name, [None, None])[side] = value
    for name, (a, b) in nested.items():
        dropped = from_new.get(name) or _NOTHING
        group = _merge(a, b, dropped, dropped)
        if not group.is_empty():
            entries[name] = group
    like = new if old is None else old
    return unchecked(entries, like.batch_size, like.device)
