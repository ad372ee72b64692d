"""Running a loss's networks: on other actions, and without training them."""

import contextlib
import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypeVar

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase, TensorDictSequential
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.parameter import is_lazy

from canter._keys import Key, show
from canter.data._order import order_keys
from canter.modules._sampling import Sampler
from canter.modules.actors import ProbabilisticActor, SafeSequential, _Behind
from canter.modules.layers import BatchRenorm1d
from canter.modules.qvalue import DistributionalQValueActor, QValueActor

Network: TypeAlias = TensorDictModuleBase
Critics: TypeAlias = Network | Sequence[Network]  # one to be copied, or all of an ensemble
Frozen: TypeAlias = (
    nn.Module | Literal[True] | None
)  # whose parameters get no gradient; True is all
_Module = TypeVar("_Module", bound=nn.Module)
_SEQUENCES = (
    TensorDictSequential,
    ProbabilisticActor,
    _Behind,
    QValueActor,
    DistributionalQValueActor,
    SafeSequential,
)


def checked(network: object, name: str) -> Network:
    if not isinstance(network, nn.Module) or not hasattr(network, "in_keys"):
        raise TypeError(
            f"{name} must name its inputs and outputs, as a TensorDictModule does; "
            f"got a {type(network).__name__}"
        )
    return network


def duplicate(network: _Module, memo: dict[int, object]) -> _Module:
    """A deep copy. What is in `memo` already is used instead of being copied again."""
    lazy = [x for x in network.modules() if id(x) not in memo and has_lazy_weights(x)]
    out = copy.deepcopy(network, memo)
    for layer in lazy:
        _LazyTwins(layer, memo[id(layer)])  # type: ignore[arg-type]
    return out


def freeze(network: _Module) -> _Module:
    for weight in network.parameters():
        weight.requires_grad = False  # `requires_grad_` refuses lazy ones
    return network


def has_lazy_weights(layer: nn.Module) -> bool:
    return any(map(is_lazy, (*layer.parameters(recurse=False), *layer.buffers(recurse=False))))


class _LazyTwins:
    """Gives a lazy layer and its copy the same weights, as soon as either of them is called."""

    def __init__(self, layer: nn.Module, twin: nn.Module) -> None:
        self.layers = layer, twin
        self.handles = [own.register_forward_pre_hook(self.initialize) for own in self.layers]

    @torch.no_grad()
    def initialize(self, called: nn.Module, inputs: tuple[object, ...]) -> None:
        for handle in self.handles:
            handle.remove()
        layer, twin = self.layers
        other = twin if called is layer else layer
        with eval_mode(other):
            other(*inputs)
        twin.load_state_dict(layer.state_dict())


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


@contextlib.contextmanager
def batch_statistics(network: nn.Module, on: bool) -> Iterator[None]:
    """A block in which batch norm layers use the batch's statistics, or their running ones."""
    kinds = BatchRenorm1d, nn.BatchNorm1d, nn.BatchNorm2d
    changed = [x for x in network.modules() if isinstance(x, kinds) and x.training != on]
    try:
        for layer in changed:
            layer.__dict__["training"] = on
        yield
    finally:
        for layer in changed:
            layer.__dict__["training"] = not on
