"""Several critics that answer the same question."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from canter._capture import is_tracing
from canter._errors import UsageError
from canter._keys import Key
from canter.objectives._networks import checked, duplicate, read


class Ensemble(nn.ModuleList):
    """Critics with the same keys. Called on a batch, it gives one for each, stacked in front."""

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
        held: Collection[str] | bool = False,
        among: Tensor | None = None,
    ) -> Tensor:
        """As `read`, for each member or for those whose indices are `among`: [members, ...]."""
        members: list[Any] = list(self)
        if among is not None and not (is_tracing() or torch.compiler.is_compiling()):
            members, among = [members[i] for i in among.tolist()], None
        values = torch.stack([read(member, batch, key, given, held) for member in members])
        return values if among is None else values[among]


def _fresh_copy(critic: nn.Module, actor: nn.Module) -> Any:
    """Layers are initialised afresh, apart from the frozen ones and those shared with `actor`."""
    kept = {id(x): x for x in (*actor.parameters(), *actor.buffers())}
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
