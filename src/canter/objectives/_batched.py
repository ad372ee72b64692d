"""Networks of one design as one network, whose weights have a first dimension for the members."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from canter._keys import Key
from canter.objectives._networks import ELEMENTWISE, Held, View, fixed, is_bare, is_sequence, layers

_IGNORED = ("_parameters", "_buffers", "_modules")


def alike(members: Sequence[nn.Module]) -> bool:
    """Whether the members surely differ in nothing but the values of their tensors."""
    first, *rest = ([_design(layer) for layer in layers(member)] for member in members)
    return all(design == first for design in rest)


def _design(layer: nn.Module) -> Any:
    tensors = {**layer._parameters, **layer._buffers}
    shapes = {name: x is not None and (x.shape, x.dtype) for name, x in tensors.items()}
    settings = {name: _value(x) for name, x in vars(layer).items() if name not in _IGNORED}
    return type(layer), list(layer._modules), shapes, settings


def _value(thing: Any) -> Any:
    """Plain data as it is. Any other object equals only itself."""
    if isinstance(thing, dict):
        return {name: _value(x) for name, x in thing.items()}
    if isinstance(thing, list | tuple):
        return [_value(x) for x in thing]
    return thing if isinstance(thing, str | int | float | set | None) else (id(thing),)


def is_perceptron(network: Any, inputs: int) -> bool:
    """Whether it joins its inputs, and then has only linear layers and elementwise functions."""
    return is_sequence(network, inputs) and all(
        type(layer) in ELEMENTWISE or (type(layer) is nn.Linear and layer.bias is not None)
        for layer in network
    )


def products(members: Sequence[Any], inputs: list[Tensor], held: Held) -> Tensor:
    """Perceptrons on the same input, with one batched product for each layer."""
    given = inputs[0] if len(inputs) == 1 else torch.cat(inputs, -1)
    x = given.reshape(-1, given.shape[-1]).T.expand(len(members), -1, -1)  # rows last is quicker
    for same in zip(*members, strict=True):
        if type(same[0]) is nn.Linear:
            weight = _stack([layer._parameters["weight"] for layer in same], held)
            bias = _stack([layer._parameters["bias"] for layer in same], held)
            x = torch.baddbmm(bias.unsqueeze(-1), weight, x)
        else:
            x = same[0].forward(x)
    return x.mT.reshape(len(members), *given.shape[:-1], -1)


def mapped(members: Sequence[Any], view: View, key: Key, held: Held) -> Tensor:
    """Any networks, through `torch.vmap`. It raises RuntimeError if they cannot be run so."""
    own, shared = _tensors(members, held)

    def one(tensors: dict[str, Tensor]) -> Tensor:
        return _run(members[0], tensors | shared, view, key)

    # A CPU's graph runs the members one by one, and must draw the same dropout masks.
    out = torch.vmap(one, randomness="error" if is_on_cpu(members[0]) else "different")(own)
    for index, member in enumerate(members):  # such as running statistics, which may have moved
        for name, buffer in member.named_buffers():
            if name in own:
                buffer.data.copy_(own[name][index])
    return out


def picked(members: Sequence[Any], among: Tensor, view: View, key: Key, held: Held) -> Tensor:
    """Only the members whose indices are `among`, in a graph, which cannot read those."""
    own, shared = _tensors(members, held)
    own = {name: x[among] for name, x in own.items()}
    each = ({name: x[index] for name, x in own.items()} for index in range(len(among)))
    return torch.stack([_run(members[0], tensors | shared, view, key) for tensors in each])


def all_bare(members: Sequence[nn.Module]) -> bool:
    """Whether no layer has a hook, or a mode of its own, which one network for all would miss."""
    mode = members[0].training
    return all(is_bare(x) and x.training == mode for member in members for x in layers(member))


def is_on_cpu(network: nn.Module) -> bool:
    found = [x for layer in layers(network) for x in layer._parameters.values() if x is not None]
    return not found or found[0].is_cpu


def _run(network: Any, tensors: dict[str, Tensor], view: View, key: Key) -> Tensor:
    return View(functional_call(network, tensors, (view.tensordict(),))).output(network, key)


def _stack(tensors: list[Tensor], held: Held) -> Tensor:
    return torch.stack([fixed(x, held) for x in tensors] if held else tensors)


def _tensors(members: Sequence[Any], held: Held) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """By name, the members' own tensors in stacks, and those that they share."""
    each = [dict(member.named_parameters()) | dict(member.named_buffers()) for member in members]
    own, shared = {}, {}
    for name, first in each[0].items():
        same = [tensors[name] for tensors in each]
        if all(x is first for x in same):
            shared[name] = fixed(first, held)
        else:
            own[name] = _stack(same, held)
    return own, shared
