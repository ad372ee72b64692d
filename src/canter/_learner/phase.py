"""The parts of an update."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer


@dataclasses.dataclass(frozen=True)
class Phase:
    """A part of an update: one optimiser, and the loss terms that it minimises.

    Args:
        terms: names of terms. By default, every entry of the loss that starts with "loss". If
            the loss has a method for each of them, only those methods are called.
        max_grad_norm: scale the gradients down to this norm.
        every: run only in every so many updates, starting with the first.
        after: called after the optimiser's step, and captured with it: a target update, say.
            In a graph it runs even if the step was refused.

    >>> import torch
    >>> from torch import nn
    >>> from canter.trainers import Phase
    >>> critic = nn.Linear(3, 1)
    >>> Phase(torch.optim.Adam(critic.parameters()), ["loss_critic"], every=2).every
    2
    """

    optimizer: Optimizer
    terms: Sequence[str] | None = None
    max_grad_norm: float | None = None
    every: int = 1
    after: Callable[[], Any] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.optimizer, Optimizer):
            raise TypeError(f"expected a torch optimiser, got a {type(self.optimizer).__name__}")
        if isinstance(self.terms, str) or (self.terms is not None and not self.terms):
            raise TypeError(f"terms must be a list of one or more names, not {self.terms!r}")
        if not (self.after is None or callable(self.after)):
            raise TypeError(
                f"after must be a function, such as an updater's step, not {self.after!r}"
            )
        if self.every < 1 or not (self.max_grad_norm is None or self.max_grad_norm > 0):
            raise ValueError("every must be at least 1, and max_grad_norm above 0 or None")

    def _parameters(self) -> list[Tensor]:
        return [
            p for group in self.optimizer.param_groups for p in group["params"] if p.requires_grad
        ]
