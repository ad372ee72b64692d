"""Running a loss's networks: on the following step, on other actions, and without training them."""

import copy
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.parameter import is_lazy

from canter._errors import UsageError
from canter._keys import MASK, TRAJ_IDS, Key, as_key
from canter.modules._sampling import required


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


def shared_names(network: nn.Module, other: nn.Module) -> tuple[str, ...]:
    """The parameters of `network` that `other` has too."""
    theirs = set(other.parameters())
    return tuple(name for name, weight in network.named_parameters() if weight in theirs)


def following(batch: TensorDictBase) -> TensorDictBase:
    """What a network reads at the following step."""
    return required(batch, "next")


def repeated(batch: TensorDictBase, network: Any, count: int) -> TensorDictBase:
    """What `network` reads of the batch, `count` times along a new first dimension."""
    return batch.select(*network.in_keys, MASK, TRAJ_IDS, strict=False).expand(count, *batch.shape)


def read(
    network: Any,
    batch: TensorDictBase,
    key: Key,
    given: Mapping[Key, Tensor] | None = None,
    held: Collection[str] | bool = False,
) -> Tensor:
    """The entry `key` that `network` writes, with `given` in place of the batch's own entries.

    No gradient reaches the parameters named in `held`, or any if that is True.
    """
    view = batch.copy()
    for name, value in (given or {}).items():
        view.set(name, value)
    before = view.get(key, None)
    if held and torch.compiler.is_compiling():
        weights = {
            n: p.detach() for n, p in network.named_parameters() if held is True or n in held
        }  # type: ignore[operator]
        view = functional_call(network, weights, (view,))
    elif held:
        with _holding(network, held):
            view = network(view)
    else:
        view = network(view)
    if (found := view.get(key, None)) is None or (found is before and key not in network.out_keys):
        raise KeyError(
            f"a network writes {network.out_keys}, but the loss reads {as_key(key)!r}: "
            "tell it with set_keys"
        )
    return found


@contextmanager
def _holding(network: nn.Module, held: Any) -> Iterator[None]:
    found = network.parameters() if held is True else map(network.get_parameter, held)
    weights = [weight for weight in found if weight.requires_grad]
    try:
        for weight in weights:
            weight.requires_grad = False
        yield
    finally:
        for weight in weights:
            weight.requires_grad = True
