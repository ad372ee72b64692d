"""Several critics that answer the same question."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from canter._capture import in_graph
from canter._errors import UsageError
from canter._keys import Key
from canter.objectives import _batched
from canter.objectives._networks import Held, View, checked, duplicate, steps

# On a CPU, batching saves only the cost of calls, and beyond these sizes loses more in the cache.
_MOST_FOR_PRODUCTS = 2**20  # rows times weights of one member
_MOST_FOR_VMAP, _FEWEST_FOR_VMAP = 2**18, 8  # the same, and members


class Ensemble(nn.ModuleList):
    """Critics with the same keys. Called on a batch, it gives one for each, stacked in front."""

    def __init__(self, members: Iterable[nn.Module] = ()) -> None:
        super().__init__(members)
        self._twins = tuple(self) if len(self) > 1 and _batched.alike(list(self)) else ()
        self._has_buffers = next(self.buffers(), None) is not None
        self._size = sum(weight.numel() for weight in self[0].parameters()) if len(self) else 0

    @classmethod
    def of(cls, critics: Any, count: int, actor: nn.Module) -> "Ensemble":
        """A list as it is, or one critic and fresh copies that share its part of `actor`."""
        if not isinstance(count, int) or count < 1:
            raise UsageError(f"num_qvalue_nets must be at least 1, got {count!r}")
        if isinstance(critics, Sequence | nn.ModuleList):
            members = [checked(critic, "qvalue_network") for critic in critics]
            if len(members) != count or len(set(map(id, members))) != count:
                raise UsageError(f"num_qvalue_nets is {count}: list that many different critics")
            return cls(members)
        checked(critics, "qvalue_network")
        return cls([critics, *(_fresh_copy(critics, actor) for _ in range(count - 1))])

    @property
    def in_keys(self) -> list[Key]:
        return self[0].in_keys  # type: ignore[return-value]

    @property
    def out_keys(self) -> list[Key]:
        return self[0].out_keys  # type: ignore[return-value]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return torch.stack([member(tensordict.copy()) for member in self])

    def read(
        self,
        batch: TensorDictBase,
        key: Key,
        given: Mapping[Key, Tensor] | None = None,
        held: Held = None,
        among: Tensor | None = None,
    ) -> Tensor:
        """As `read`, for each member or for those whose indices are `among`: [members, ...]."""
        members: list[Any] = list(self._modules.values())
        view, traced = View(batch, given), in_graph()
        # With buffers all members run, or a graph and eager code would update different ones.
        if among is not None and not self._has_buffers:
            if not traced:
                members, among = [members[i] for i in among.tolist()], None
            elif self._are_one(members):
                return _batched.picked(members, among, view, key, held)
        values = self._all(members, view, key, held, traced)
        return values if among is None else values[among]

    def _are_one(self, members: list[Any]) -> bool:
        """Whether the first member can stand for them all, given their tensors."""
        known = all(any(member is twin for twin in self._twins) for member in members)
        return known and _batched.all_bare(members)

    def _all(self, members: list[Any], view: View, key: Key, held: Held, traced: bool) -> Tensor:
        sequences, shared = [steps(member) for member in members], 0
        while all(len(s) > shared + 1 and s[shared] is sequences[0][shared] for s in sequences):
            shared += 1
        encoded = view.after(sequences[0][:shared], held)  # once, for all of them
        heads = [sequence[shared:] for sequence in sequences]
        on_cpu = _batched.is_on_cpu(members[0])
        work = view.batch.batch_size.numel() * self._size if on_cpu else 0
        # In a CPU's graph, calls cost nothing.
        if not (on_cpu and traced) and work <= _MOST_FOR_PRODUCTS and self._are_one(members):
            head, *more = heads[0]
            inputs = encoded.inputs(head) if head.out_keys == [key] and not more else None
            if inputs and _batched.is_perceptron(head.module, len(inputs)):
                return _batched.products([h.module for (h,) in heads], inputs, held)
            pays = not on_cpu or (len(members) >= _FEWEST_FOR_VMAP and work <= _MOST_FOR_VMAP)
            if pays and not shared and not torch.compiler.is_compiling():
                with contextlib.suppress(RuntimeError):  # a real fault is raised again below
                    return _batched.mapped(members, view, key, held)
        pairs = zip(members, heads, strict=True)
        return torch.stack([encoded.after(head, held).output(m, key) for m, head in pairs])


def _fresh_copy(critic: nn.Module, actor: nn.Module) -> Any:
    """Layers are initialised afresh, apart from the frozen ones and those shared with `actor`."""
    kept = {id(x): x for x in (*actor.modules(), *actor.parameters(), *actor.buffers())}
    out = duplicate(critic, dict(kept))
    with torch.no_grad():
        for layer in out.modules():
            own = list(layer.parameters(recurse=False))
            free = [weight for weight in own if weight.requires_grad and id(weight) not in kept]
            if own and len(free) == len(own) and hasattr(type(layer), "reset_parameters"):
                layer.reset_parameters()
                continue
            for weight in free:
                if weight.ndim > 1:  # shuffling keeps a distribution that we cannot know
                    weight.copy_(weight.flatten()[torch.randperm(weight.numel())].view_as(weight))
    return out
