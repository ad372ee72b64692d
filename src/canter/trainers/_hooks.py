"""Hooks that change what is learned. They are noticed, so that no resumed run goes without them."""

import functools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.nn.parameter import is_lazy

from canter._config.base import Count, Group
from canter._errors import UsageError
from canter._keys import MASK, leaves
from canter._trees import State
from canter.algorithms._state import is_stateful, modules_in, optimizers_in
from canter.algorithms.base import DataSource
from canter.data import ReplayBuffer
from canter.objectives import LossModule
from canter.trainers._loop import Hook, Loop
from canter.trainers._subclasses import state_of

Hooks = Mapping[str, Sequence[tuple[Hook, int]]]  # by event, each with its `every`

_WHOLE = 2**22  # bytes; of a larger tensor, only a sample is compared
_SAMPLE = 4093
_NUMBERS = (int, float)


class Changer(Group):
    """An entry of `hooks` in a run's config.yaml."""

    event: Literal["start", "batch", "update"]
    name: str
    every: Count = 0
    changed: Literal["batch", "weights", "learning rate", "replay buffer", "settings"]


def changers_in(entries: object) -> list[Changer]:
    if not isinstance(entries, list | tuple) or not all(isinstance(x, Mapping) for x in entries):
        raise UsageError("hooks lists those that a run needs: give hooks=[] to go on without any")
    return [Changer(**{str(key): x for key, x in entry.items()}) for entry in entries]


def name_of(hook: Hook) -> str:
    """One that lasts from process to process. Lambdas are told apart by the names they use."""
    while isinstance(hook, functools.partial):
        hook = hook.func
    name = getattr(hook, "__name__", type(hook).__name__)
    return f"<lambda with {', '.join(hook.__code__.co_names)}>" if name == "<lambda>" else name


def refuse_missing(changers: Sequence[Changer], hooks: Hooks, frames: int) -> None:
    present = Counter((event, name_of(x), every) for event in hooks for x, every in hooks[event])
    for own in changers:
        if own.event == "start" and frames and own.changed != "settings":
            continue  # what it did is in the checkpoint
        present[key := (own.event, own.name, own.every)] -= 1
        if present[key] < 0:
            every = f", every={own.every}" if own.every else ""
            raise UsageError(
                f"this run was trained with the hook {own.name}, which changed its {own.changed}: "
                f'in Python, call add_hook("{own.event}", {own.name}{every}) between resume and '
                "train; or resume with hooks=[] to go on without it"
            )


def _holders(trainer: Loop) -> Iterator[tuple[str, Any]]:
    """The hooks that have a state: objects with a `state_dict`, and their methods."""
    counts: Counter[str] = Counter()
    for event, own in trainer._hooks.items():
        for hook, _ in own:
            holder = getattr(hook, "__self__", hook)
            if holder is not trainer and is_stateful(holder):
                counts[name := f"{event} {type(holder).__name__}"] += 1
                yield f"{name} {counts[name]}", holder


def states_of(trainer: Loop) -> State:
    return state_of(dict(_holders(trainer)))


def restore(trainer: Loop, states: dict[str, Any]) -> None:
    """Give the hooks that were added again their states, which are taken out of `states`."""
    for name, holder in _holders(trainer):
        if name in states:
            holder.load_state_dict(states.pop(name))


class Witness:
    """Calls a trainer's hooks, and compares what it learns from before and after each."""

    def __init__(
        self, trainer: Loop, data: DataSource, changers: list[Changer], is_users: bool
    ) -> None:
        """`is_users` says whether the user's code learns, which may read any entry of a batch."""
        self.trainer, self.changers = trainer, changers
        modules = [*data.policy.modules(), *(x for own in data.algorithms for x in modules_in(own))]
        modules = list(dict.fromkeys(modules))
        self._tables = [table for x in modules for table in (x._parameters, x._buffers) if table]
        self._losses = [vars(x) for x in modules if isinstance(x, LossModule)]
        self._losses += [vars(algorithm) for algorithm in data.algorithms]
        self._optimizers = [x for own in data.algorithms for x in optimizers_in(own)]
        self._buffers = [x for x in data.parts.values() if isinstance(x, ReplayBuffer)]
        self._reads_all = is_users or dict(data.config).get("loss")
        self._known: dict[tuple[str, int], Hook] = {}  # those that have been seen to change
        self._addresses: list[int] = []
        self._views: list[memoryview] = []
        self._large: list[Tensor] = []

    def call(self, event: str, hook: Hook, every: int) -> bool:
        """Whether the hook has become one of `changers` by this call."""
        if (event, id(hook)) in self._known:
            hook(self.trainer)
            return False
        before, batch = self._snapshot(), self._batch() if event == "batch" else None
        hook(self.trainer)
        changed = [kind for kind, now in self._snapshot().items() if now != before[kind]]
        if batch is not None and self._differs(batch):
            changed.insert(0, "batch")
        if not changed:
            return False
        self._known[event, id(hook)] = hook
        key = event, name_of(hook), every
        alike = [x for (own, _), x in self._known.items() if (own, name_of(x)) == key[:2]]
        if sum((x.event, x.name, x.every) == key for x in self.changers) >= len(alike):
            return False
        self.changers.append(Changer(event=event, name=key[1], every=every, changed=changed[0]))
        return True

    def _snapshot(self) -> dict[str, object]:
        found = [x for table in self._tables for x in table.values()]
        tensors = [x for x in found if x is not None and x.layout is torch.strided]
        numbers = [x for own in self._losses for x in own.values() if type(x) in _NUMBERS]
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        return {
            "settings": (numbers, [x.requires_grad for x in tensors]),
            "learning rate": [float(group["lr"]) for group in groups],
            "weights": self._weights(tensors),
            "replay buffer": [(len(x), x.write_count) for x in self._buffers],
        }

    def _weights(self, tensors: list[Tensor]) -> object:
        """Their bytes, because a write through `.data` or numpy leaves no other trace."""
        if not self._addresses and any(map(is_lazy, tensors)):
            return None
        if (addresses := [x.data_ptr() for x in tensors]) != self._addresses:
            self._addresses = addresses
            self._views = [_bytes(x) for x in tensors if _is_small(x)]
            self._large = [x for x in tensors if not _is_small(x)]
        return b"".join(self._views), [*map(_sample, self._large)]

    def _batch(self) -> dict[object, object]:
        if not isinstance(batch := self.trainer.batch, TensorDictBase):
            return {}
        return {path: _content(x) for path, x in leaves(batch).items() if isinstance(x, Tensor)}

    def _differs(self, before: Mapping[object, object]) -> bool:
        """A hook that calls the loss or the policy to look may leave entries that nothing reads."""
        now = self._batch()
        added = now.keys() - before.keys()
        is_read = MASK in added or bool(added and self._reads_all)
        return is_read or any(now.get(path) != content for path, content in before.items())


def _is_small(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.nbytes <= _WHOLE and tensor.is_contiguous()


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data


def _content(tensor: Tensor) -> object:
    if not tensor.is_cpu or tensor.nbytes > _WHOLE or tensor.dtype is torch.bfloat16:
        return _sample(tensor)
    return tensor.shape, tensor.numpy(force=True).tobytes()


def _sample(tensor: Tensor) -> tuple[int, bytes]:
    flat = tensor.detach().reshape(-1)
    picked = flat[:: len(flat) // _SAMPLE + 1].cpu().clone(memory_format=torch.contiguous_format)
    return tensor._version, bytes(_bytes(picked))
