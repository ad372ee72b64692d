"""Distributions over a few actions."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, distributions

from canter._capture import require
from canter._errors import NonFiniteError
from canter.modules.distributions._shapes import _check_batch, _describe


class Categorical(distributions.Categorical):
    """`torch.distributions.Categorical`, sampled by the Gumbel-max trick."""

    def __init__(self, probs: Tensor | None = None, logits: Tensor | None = None) -> None:
        self.logits = self._param = _logits(logits, probs).log_softmax(-1)
        self._num_events = self.logits.shape[-1]
        _describe(self, self.logits.shape[:-1], 0)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        logits = self.logits.detach()
        dtype = torch.promote_types(logits.dtype, torch.float32)  # 16 bits would bias the draw
        unit = torch.rand((*sample_shape, *logits.shape), dtype=dtype, device=logits.device)
        # Kept above 0, or a lone legal action could tie at -inf with the illegal ones.
        return (logits - (-unit.clamp(min=1e-20).log()).log()).argmax(-1)

    def log_prob(self, value: Tensor) -> Tensor:
        logits, index = self.logits, value.long().unsqueeze(-1)
        if index.shape[:-1] != logits.shape[:-1]:
            _check_batch(value.shape, logits.shape[:-1])
            logits = logits.expand(*value.shape, -1)
        return logits.gather(-1, index).squeeze(-1)

    def entropy(self) -> Tensor:
        return -(self.logits.exp() * self.logits.where(self.logits > -math.inf, 0)).sum(-1)

    @property
    def mode(self) -> Tensor:
        error = NonFiniteError("the policy's logits are NaN: check its inputs and its weights")
        require(~self.logits.isnan(), error)  # or the choice would silently be 0
        return self.logits.argmax(-1)

    @property
    def deterministic_sample(self) -> Tensor:
        return self.mode


def _logits(logits: Tensor | None, probs: Tensor | None) -> Tensor:
    if logits is not None and probs is None:
        return logits
    if probs is not None and logits is None:
        logs = probs.clamp(min=torch.finfo(probs.dtype).tiny).log()
        return logs.masked_fill(probs <= 0, -math.inf)  # a NaN stays
    raise ValueError("give either logits or probs")


def masked(logits: Tensor, mask: Tensor) -> Tensor:
    """`logits` with -inf where `mask` is false. A row that allows nothing is left as it is."""
    sizes = zip(reversed(mask.shape), reversed(logits.shape), strict=False)
    widens = mask.ndim > logits.ndim or any(own not in (1, size) for own, size in sizes)
    if widens or mask.shape[-1:] != logits.shape[-1:]:
        raise ValueError(f"a mask of shape {list(mask.shape)} does not fit {list(logits.shape)}")
    mask = mask.bool()
    return logits.where(mask | ~mask.any(-1, keepdim=True), -math.inf)


class MaskedCategorical(Categorical):
    """A choice of an index among those where `mask` is true.

    A row with no legal action, as at the end of a game, ignores its mask, and so gives no NaN.

    >>> import torch
    >>> from canter.modules import MaskedCategorical
    >>> MaskedCategorical(torch.zeros(3), mask=torch.tensor([True, False, True])).probs
    tensor([0.5000, 0.0000, 0.5000])
    """

    def __init__(
        self, logits: Tensor | None = None, probs: Tensor | None = None, *, mask: Tensor
    ) -> None:
        super().__init__(logits=masked(_logits(logits, probs), mask))
        self.mask = mask


class OneHotCategorical(Categorical):
    """A choice that is given as a one-hot vector. `mask` marks the legal options.

    >>> import torch
    >>> from canter.modules import OneHotCategorical
    >>> OneHotCategorical(torch.tensor([0.0, 9.0, 0.0])).mode
    tensor([0, 1, 0])
    """

    def __init__(
        self,
        logits: Tensor | None = None,
        probs: Tensor | None = None,
        *,
        mask: Tensor | None = None,
    ) -> None:
        logits = _logits(logits, probs)
        super().__init__(logits=logits if mask is None else masked(logits, mask))

    def _one_hot(self, index: Tensor) -> Tensor:
        return (index.unsqueeze(-1) == torch.arange(self._num_events, device=index.device)).long()

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._one_hot(super().sample(sample_shape))

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """A sample with the gradient of the probabilities (the straight-through estimator)."""
        return self.sample(sample_shape) + (self.probs - self.probs.detach())

    def log_prob(self, value: Tensor) -> Tensor:
        _check_batch(value.shape, self.logits.shape)
        return self.logits.where(value > 0.5, 0).sum(-1)

    @property
    def mode(self) -> Tensor:
        return self._one_hot(super().mode)
