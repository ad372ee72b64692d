"""A backward pass that holds no second copy of the gradients."""

from functools import partial
from typing import Any

from torch import Tensor


def accumulate(loss: Tensor) -> None:
    """`loss.backward()`, adding each use of a weight to its `grad` as soon as it is known.

    Prompts and replies go through the model apart, so each weight is used more than once. Autograd
    would keep the replies' gradient of every weight until it had the prompts' too.
    """
    waiting: list[Any] = [loss.grad_fn]
    seen = {None, loss.grad_fn}
    while waiting:
        node, weights = waiting.pop(), {}
        for index, (source, _) in enumerate(node.next_functions):
            weight = getattr(source, "variable", None)
            # A hook on a weight must see its whole gradient.
            if weight is not None and weight.grad is not None and not weight._backward_hooks:
                weights[index] = weight
            if source not in seen:
                seen.add(source)
                waiting.append(source)
        if weights:
            node.register_hook(partial(_add, weights))
    loss.backward()


def _add(weights: dict[int, Any], gradients: tuple[object, ...], _: object) -> tuple[object, ...]:
    for index, weight in weights.items():
        if gradients[index] is not None:
            weight.grad += gradients[index]
    return tuple(None if index in weights else x for index, x in enumerate(gradients))
