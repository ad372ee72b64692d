"""Running a loss's networks: on other actions, and without training them."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypeVar

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase, TensorDictSequential
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.parameter import is_lazy

from canter._errors import UsageError
from canter._keys import Key, show
from canter.data._order import order_keys
from canter.modules._sampling import Sampler
from canter.modules.actors import ProbabilisticActor, _Behind
from canter.modules.qvalue import QValueActor

Network: TypeAlias = TensorDictModuleBase
Critics: TypeAlias = Network | Sequence[Network]  # one to be copied, or all of an ensemble
Frozen: TypeAlias = (
    nn.Module | Literal[True] | None
)  # whose parameters get no gradient; True is all
_Module = TypeVar("_Module", bound=nn.Module)
_SEQUENCES = (TensorDictSequential, ProbabilisticActor, _Behind, QValueActor)


def checked(network: object, name: str) -> Network:
    if not isinstance(network, nn.Module) or not hasattr(network, "in_keys"):
        raise TypeError(
            f"{name} must name its inputs and outputs, as a TensorDictModule does; "
            f"got a {type(network).__name__}"
        )
    return network


def duplicate(network: _Module, memo: dict[int, object]) -> _Module:
    """A deep copy. What is in `memo` already is used instead of being copied again."""
    if any(map(is_lazy, network.parameters())):
        raise UsageError("a network has lazy layers: call it once, so that it can be copied")
    return copy.deepcopy(network, memo)


def repeated(batch: TensorDictBase, network: Network, count: int) -> TensorDictBase:
    """What `network` reads of the batch, `count` times along a new first dimension."""
    kept = batch.select(*network.in_keys, *order_keys(batch, network.in_keys), strict=False)
    return kept.expand(count, *batch.shape)


def is_bare(module: nn.Module) -> bool:
    """Whether calling the module does nothing but run its class's `forward`."""
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or module._compiled_call_impl is not None
        or "forward" in module.__dict__
    )


def steps(network: Network) -> list[Network]:
    """The modules that `network` runs one after another."""
    if type(network) not in _SEQUENCES or network.partial_tolerant or not is_bare(network):
        return [network]
    return [step for part in network.module._modules.values() for step in steps(part)]


def shared_steps(networks: Sequence[Network]) -> int:
    """How many of their first steps the networks have in common, which need to run only once."""
    first, *others = sequences = [steps(network)[:-1] for network in networks]
    for count, same in enumerate(zip(first, *others, strict=False)):
        if any(step is not same[0] for step in same):
            return count
    return min(map(len, sequences))


def run(
    sequence: Iterable[Network],
    batch: TensorDictBase,
    given: Mapping[Key, Tensor] | None = None,
    stop_gradient: Frozen = None,
) -> TensorDictBase:
    """A copy of the batch after those steps, with `given` in place of its own entries."""
    batch = batch.copy()
    for key, value in (given or {}).items():
        batch.set(key, value)
    for step in sequence:
        out = _call(step, batch, stop_gradient)
        batch = batch if out is None else out
    return batch


def output(network: Network, result: TensorDictBase, key: Key) -> Tensor:
    """The entry `key`, which `network` should have written."""
    if (found := result.get(key, None)) is None or (
        network.out_keys and key not in network.out_keys
    ):
        raise KeyError(
            f"a network writes {network.out_keys}, but the loss reads {show(key)}: "
            "tell it with set_keys"
        )
    return found


def read(
    network: Network,
    batch: TensorDictBase,
    key: Key,
    given: Mapping[Key, Tensor] | None = None,
    stop_gradient: Frozen = None,
) -> Tensor:
    """The entry `key` that `network` writes. The batch stays as it is."""
    return output(network, run([network], batch, given, stop_gradient), key)


def distribution(
    actor: Network, batch: TensorDictBase, skip: int = 0
) -> tuple[Any, TensorDictBase]:
    """The actor's distribution, and what it wrote on the way. `batch` is past `skip` steps."""
    *sequence, last = steps(actor)
    if type(last) is Sampler:
        return last.get_dist(result := run(sequence[skip:], batch)), result
    return actor.get_dist(result := batch.copy()), result


def _call(step: Network, batch: TensorDictBase, stop_gradient: Frozen) -> TensorDictBase | None:
    if stop_gradient is None or not isinstance(step, nn.Module):
        return step(batch)
    frozen = set((step if stop_gradient is True else stop_gradient).parameters())
    weights = {name: x for name, x in step.named_parameters() if x.requires_grad and x in frozen}
    if torch.compiler.is_compiling():
        return functional_call(step, {name: x.detach() for name, x in weights.items()}, (batch,))
    try:
        for weight in weights.values():
            weight.requires_grad = False
        return step(batch)
    finally:
        for weight in weights.values():
            weight.requires_grad = True


class eval_mode:
    """A block in which the networks have no dropout, and batch norm uses its running statistics."""

    def __init__(self, *networks: object) -> None:
        found = [
            x for network in networks if isinstance(network, nn.Module) for x in network.modules()
        ]
        self._training = [layer for layer in found if layer.training]

    def __enter__(self) -> None:
        self._set(False)

    def __exit__(self, *exception: object) -> None:
        self._set(True)

    def _set(self, training: bool) -> None:
        for layer in self._training:
            layer.__dict__["training"] = training  # `nn.Module.__setattr__` is 20 times as slow
