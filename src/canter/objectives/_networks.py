"""Running a loss's networks: on other actions, and without training them.

A TensorDict costs more to copy and to write into than a small layer does to run. So a plain
TensorDictModule is called on its tensors, and only other modules get a TensorDict.
"""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import linear
from torch.nn.parameter import is_lazy

from canter._capture import in_graph
from canter._errors import UsageError
from canter._keys import Key, show
from canter.data._order import order_keys
from canter.modules._sampling import Sampler
from canter.modules.actors import Actor, ProbabilisticActor, ValueOperator, _Behind
from canter.modules.networks import MLP
from canter.modules.qvalue import QValueActor

Held = nn.Module | Literal[True] | None  # no gradient reaches its parameters, or any if True
ELEMENTWISE = (nn.ReLU, nn.Tanh, nn.ELU, nn.GELU, nn.SiLU, nn.Mish, nn.LeakyReLU, nn.Identity)
_SEQUENCES = (TensorDictSequential, ProbabilisticActor, _Behind, QValueActor)


def checked(network: Any, name: str) -> Any:
    if not isinstance(network, nn.Module) or not hasattr(network, "in_keys"):
        raise TypeError(
            f"{name} must name its inputs and outputs, as a TensorDictModule does; "
            f"got a {type(network).__name__}"
        )
    return network


def duplicate(network: nn.Module, memo: dict[int, Any]) -> Any:
    """A deep copy. What is in `memo` already is used instead of being copied again."""
    if any(map(is_lazy, network.parameters())):
        raise UsageError("a network has lazy layers: call it once, so that it can be copied")
    return copy.deepcopy(network, memo)


def repeated(batch: TensorDictBase, network: Any, count: int) -> TensorDictBase:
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


def is_plain(step: Any) -> bool:
    """Whether the step only passes its `in_keys` to its `module`, in order."""
    kind = type(step)
    return (
        (kind is TensorDictModule or kind is ValueOperator or (kind is Actor and not step.safe))
        and step._kwargs is None
        and step.method is None
        and step.inplace is True
        and not step.method_kwargs
        and is_bare(step)
    )


def steps(network: Any) -> list[Any]:
    """The modules that `network` runs one after another."""
    if type(network) not in _SEQUENCES or network.partial_tolerant or not is_bare(network):
        return [network]
    return [step for part in network.module._modules.values() for step in steps(part)]


class View:
    """A batch, behind the entries that networks have made. Neither is ever changed.

    Networks that start from one view, with the same step, run that step only once.
    """

    def __init__(self, batch: TensorDictBase, made: Mapping[Key, Any] | None = None) -> None:
        self.batch, self.made = batch, dict(made or {})
        self._onward: list[tuple[Any, View]] = []  # the steps taken from here

    def get(self, key: Key, default: None = None) -> Any:
        return self.made[key] if key in self.made else self.batch.get(key, default)

    def keys(self, *options: bool) -> list[Key]:
        return [*self.batch.keys(*options), *self.made]

    def tensordict(self) -> TensorDictBase:
        out = self.batch.copy()
        for key, value in self.made.items():
            out.set(key, value)
        return out

    def inputs(self, step: Any) -> list[Tensor] | None:
        """The arguments of a plain step. None if it needs a TensorDict, if only to complain."""
        found = [self.get(key) for key in step.in_keys] if is_plain(step) else [None]
        return found if all(isinstance(x, Tensor) for x in found) else None  # type: ignore[return-value]

    def after(self, sequence: Iterable[Any], held: Held = None) -> "View":
        view = self
        for step in sequence:
            known = [later for taken, later in view._onward if taken is step and held is None]
            view = known[0] if known else view._step(step, held)
        return view

    def _step(self, step: Any, held: Held) -> "View":
        if (inputs := self.inputs(step)) is None:
            given = self.tensordict()
            out = _call(step, [given], held)
            view = View(given if out is None else out)
        else:
            written = _named(_call(step.module, inputs, held), step.out_keys)
            view = View(self.batch, self.made | written)
        if held is None:
            self._onward.append((step, view))
        return view

    def output(self, network: Any, key: Key) -> Tensor:
        """The entry `key`, which `network` should have written."""
        if (found := self.get(key)) is None or (network.out_keys and key not in network.out_keys):
            raise KeyError(
                f"a network writes {network.out_keys}, but the loss reads {show(key)}: "
                "tell it with set_keys"
            )
        return found


def read(
    network: Any,
    batch: TensorDictBase,
    key: Key,
    given: Mapping[Key, Tensor] | None = None,
    held: Held = None,
) -> Tensor:
    """The entry `key` that `network` writes, with `given` in place of the batch's own entries."""
    return View(batch, given).after(steps(network), held).output(network, key)


def distribution(actor: Any, view: View) -> tuple[Any, View]:
    """The actor's distribution, and what its network made on the way."""
    sequence = steps(actor)
    if type(sequence[-1]) is Sampler:
        view = view.after(sequence[:-1])
        return sequence[-1].get_dist(view), view
    own = view.tensordict()
    return actor.get_dist(own), View(own)


def _named(out: Any, keys: Sequence[Key]) -> dict[Key, Any]:
    if not isinstance(out, Tensor | tuple) and all(key in (out or ()) for key in keys):
        return {key: out[key] for key in keys}
    values = out if isinstance(out, tuple) else (out,)
    if len(values) != len(keys):
        raise ValueError(f"a network gave {len(values)} output(s) for the out_keys {keys}")
    return dict(zip(keys, values, strict=True))


def _call(module: Any, inputs: list[Any], held: Held) -> Any:
    if not in_graph() and is_sequence(module, len(inputs)) and is_bare(module):
        return _chain(module, inputs[0] if len(inputs) == 1 else torch.cat(inputs, -1), held)
    if held is None or not isinstance(module, nn.Module):
        return module(*inputs)
    if torch.compiler.is_compiling():
        own = {name: x.detach() for name, x in module.named_parameters() if is_held(x, held)}
        return functional_call(module, own, tuple(inputs))
    found = [x for layer in layers(module) for x in layer._parameters.values() if x is not None]
    weights = [x for x in found if x.requires_grad and is_held(x, held)]
    try:
        for weight in weights:
            weight.requires_grad = False
        return module(*inputs)
    finally:
        for weight in weights:
            weight.requires_grad = True


def is_sequence(network: Any, inputs: int) -> bool:
    """Whether it only joins that many inputs, and passes them from layer to layer."""
    kind = type(network)
    return network._shape is None if kind is MLP else kind is nn.Sequential and inputs == 1


def _chain(network: Any, x: Any, held: Held) -> Any:
    """What calling the network gives, without the cost of `nn.Module`'s calls and look-ups."""
    for layer in network._modules.values():
        kind, own = type(layer), layer._parameters
        if kind is nn.Linear and len(own) == 2 and is_bare(layer):
            weight, bias = own["weight"], own["bias"]
            if held is not None:
                weight, bias = fixed(weight, held), bias if bias is None else fixed(bias, held)
            x = linear(x, weight, bias)
        elif kind in ELEMENTWISE and is_bare(layer):
            x = layer.forward(x)
        else:
            x = _call(layer, [x], held)
    return x


def fixed(weight: Tensor, held: Held) -> Tensor:
    return weight.detach() if is_held(weight, held) else weight


def is_held(weight: Tensor, held: Held) -> bool:
    if not isinstance(held, nn.Module):
        return bool(held)
    return any(weight is x for layer in layers(held) for x in layer._parameters.values())


class eval_mode:
    """A block in which the networks have no dropout, and batch norm uses its running statistics."""

    def __init__(self, *networks: object) -> None:
        found = [
            x for network in networks if isinstance(network, nn.Module) for x in layers(network)
        ]
        self._training = [layer for layer in found if layer.training]

    def __enter__(self) -> None:
        self._set(False)

    def __exit__(self, *exception: object) -> None:
        self._set(True)

    def _set(self, training: bool) -> None:
        for layer in self._training:
            layer.__dict__["training"] = training  # `nn.Module.__setattr__` is 20 times as slow


def layers(module: nn.Module) -> list[nn.Module]:
    """`module.modules()`, but quicker, and with repeats."""
    found = [module]
    for child in module._modules.values():
        if child is not None:
            found += layers(child)
    return found
