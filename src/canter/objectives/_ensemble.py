"""Several critics that answer the same question."""

import copy
from collections.abc import Iterable, Mapping, Sequence

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.func import functional_call

from canter._capture import in_graph
from canter._errors import UsageError
from canter._keys import Key
from canter.objectives._networks import (
    Frozen,
    Network,
    checked,
    has_lazy_weights,
    is_bare,
    output,
    run,
    shared_steps,
    steps,
)


class Ensemble(nn.ModuleList):
    """Critics with the same keys. Called on a batch, it gives one for each, stacked in front."""

    def __init__(self, members: Iterable[nn.Module] = ()) -> None:
        super().__init__(members)
        designs = [[*map(_design, member.modules())] for member in self]
        # Members that surely differ in nothing but the values of their parameters.
        self._twins = tuple(self) if all(design == designs[0] for design in designs) else ()

    @classmethod
    def of(cls, critics: object, count: int, actor: nn.Module) -> "Ensemble":
        """A list as it is, or one critic and fresh copies that share its part of `actor`."""
        if not isinstance(count, int) or count < 1:
            raise UsageError(f"num_qvalue_nets must be at least 1, got {count!r}")
        if isinstance(critics, Sequence | nn.ModuleList):
            members = [checked(critic, "qvalue_network") for critic in critics]
            if len(members) != count or len(set(map(id, members))) != count:
                raise UsageError(f"num_qvalue_nets is {count}: list that many different critics")
            return cls(members)
        critic = checked(critics, "qvalue_network")
        return cls([critic, *(fresh_copy(critic, actor) for _ in range(count - 1))])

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
        stop_gradient: Frozen = None,
        among: Tensor | None = None,
    ) -> Tensor:
        """As `read`, for each member or for those whose indices are `among`: [members, ...]."""
        members: list[Network] = list(self)
        # With buffers all members run, or a graph and eager code would update different ones.
        if among is not None and next(self.buffers(), None) is None:
            if not in_graph():
                members, among = [members[i] for i in among.tolist()], None
            elif self._are_twins() and stop_gradient is None:
                return self._read_among(among, run([], batch, given), key)
        shared = shared_steps(members)
        encoded = run(steps(members[0])[:shared], batch, given, stop_gradient)
        results = (run(steps(member)[shared:], encoded, None, stop_gradient) for member in members)
        values = torch.stack([output(x, out, key) for x, out in zip(members, results, strict=True)])
        return values if among is None else values[among]

    def _are_twins(self) -> bool:
        """Whether the first member can stand for any, given its parameters."""
        modes = {tuple(layer.training for layer in member.modules()) for member in self}
        return len(modes) == 1 and all(map(is_bare, self.modules())) and tuple(self) == self._twins

    def _read_among(self, among: Tensor, batch: TensorDictBase, key: Key) -> Tensor:
        """A graph cannot read the indices, so it picks the members' weights by them."""
        first, each = self[0], [dict(member.named_parameters()) for member in self]
        picked = {name: torch.stack([own[name] for own in each])[among] for name in each[0]}
        weights = ({name: x[index] for name, x in picked.items()} for index in range(len(among)))
        results = (functional_call(first, own, (batch.copy(),)) for own in weights)
        return torch.stack([output(first, result, key) for result in results])


def _design(layer: nn.Module) -> object:
    if has_lazy_weights(layer):
        return id(layer)
    tensors = {**layer._parameters, **layer._buffers}
    shapes = {name: x is not None and (x.shape, x.dtype) for name, x in tensors.items()}
    settings = {
        name: _value(x)
        for name, x in vars(layer).items()
        if name not in ("_parameters", "_buffers", "_modules")
    }
    return type(layer), list(layer._modules), shapes, settings


def _value(thing: object) -> object:
    """Plain data as it is. Any other object equals only itself."""
    if isinstance(thing, dict):
        return {name: _value(x) for name, x in thing.items()}
    if isinstance(thing, list | tuple):
        return [_value(x) for x in thing]
    return thing if isinstance(thing, str | int | float | set | None) else (id(thing),)


def fresh_copy(critic: nn.Module, actor: nn.Module) -> nn.Module:
    """Layers are initialised afresh, apart from the frozen ones and those shared with `actor`."""
    kept = {id(x): x for x in (*actor.modules(), *actor.parameters(), *actor.buffers())}
    out = copy.deepcopy(critic, dict(kept))
    with torch.no_grad():
        for layer in (x for x in out.modules() if not has_lazy_weights(x)):
            own = list(layer.parameters(recurse=False))
            free = [weight for weight in own if weight.requires_grad and id(weight) not in kept]
            if own and len(free) == len(own) and hasattr(type(layer), "reset_parameters"):
                layer.reset_parameters()  # type: ignore[operator]
                continue
            for weight in free:
                if weight.ndim > 1:  # shuffling keeps a distribution that we cannot know
                    weight.copy_(weight.flatten()[torch.randperm(weight.numel())].view_as(weight))
    return out
