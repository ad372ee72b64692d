"""For losses in TorchRL's functional style, which pass weights around as a TensorDict."""

import contextlib
from collections.abc import Collection, Iterator

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictParams
from torch import Tensor, nn

from canter._errors import UsageError
from canter.objectives._ensemble import fresh_copy
from canter.objectives._equations import distance


def weights_of(module: nn.Module, constant: Collection[Tensor] = ()) -> TensorDictBase:
    """The module's own tensors, of which those in `constant` get no gradient."""
    if not constant:
        return TensorDict.from_module(module, as_module=True)
    ids = set(map(id, constant))
    return TensorDict.from_module(module).apply(lambda x: x.detach() if id(x) in ids else x)


def stacked_weights(module: nn.Module, count: int, constant: Collection[Tensor]) -> nn.Module:
    """Those of the module and of fresh copies, along a first dimension of `count`."""
    if set(map(id, constant)) & set(map(id, module.parameters())):
        raise UsageError("with expand_dim, a network cannot share weights: convert its parts apart")
    members = [module, *(fresh_copy(module, nn.Module()) for _ in range(count - 1))]
    return TensorDict.from_modules(*members, as_module=True)


def delayed_weights(weights: TensorDictParams) -> nn.Module:
    def delayed(x: Tensor) -> Tensor:
        return nn.Parameter(x.detach().clone(), False) if isinstance(x, nn.Parameter) else x.clone()

    return TensorDictParams(
        TensorDict(dict(weights.items(True, True)), weights.shape).apply(delayed), no_convert=True
    )


@contextlib.contextmanager
def hold_out_net(network: nn.Module) -> Iterator[None]:
    """A block in which gradients pass through the network, but do not reach its parameters.

    >>> import torch
    >>> from canter.objectives import hold_out_net
    >>> with hold_out_net(critic := torch.nn.Linear(1, 1)):
    ...     critic(torch.ones(1)).requires_grad
    False
    """
    trained = [weight for weight in network.parameters() if weight.requires_grad and weight.is_leaf]
    try:
        for weight in trained:
            weight.requires_grad = False
        yield
    finally:
        for weight in trained:
            weight.requires_grad = True


def distance_loss(v1: Tensor, v2: Tensor, loss_function: str, strict_shape: bool = True) -> Tensor:
    """`distance` between two tensors, which with `strict_shape` must have one shape.

    >>> import torch
    >>> from canter.objectives import distance_loss
    >>> distance_loss(torch.tensor([3.0]), torch.tensor([1.0]), "l2")
    tensor([4.])
    """
    if loss_function not in ("l1", "l2", "smooth_l1"):
        raise UsageError(f'loss_function is "l1", "l2" or "smooth_l1", not {loss_function!r}')
    if strict_shape and v1.shape != v2.shape:
        raise UsageError(f"the shapes {list(v1.shape)} and {list(v2.shape)} differ")
    return distance(torch.sub(v1, v2), loss_function)
