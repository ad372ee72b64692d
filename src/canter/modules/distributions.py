"""Lean action distributions. Torch's own cost more than a small network does."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, distributions
from torch.nn.functional import softplus

from canter._capture import require
from canter._errors import NonFiniteError
from canter.data.specs.numeric import rounded_inward

_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


def _describe(distribution: Any, shape: torch.Size, event_dims: int) -> None:
    """What `Distribution.__init__` does, without its checks of the parameters."""
    split = len(shape) - event_dims
    distribution._batch_shape, distribution._event_shape = shape[:split], shape[split:]
    distribution._validate_args = False


def _total(terms: Tensor, event_dims: int) -> Tensor:
    return terms.sum(tuple(range(-event_dims, 0))) if event_dims else terms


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


def _check_batch(given: torch.Size, own: torch.Size) -> None:
    if given[len(given) - len(own) :] != own:
        raise ValueError(
            f"cannot score values of shape {list(given)}: this distribution's are {list(own)}"
        )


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


class IndependentNormal(distributions.Distribution):
    """A Gaussian with independent dimensions. The last `event_dim` of them make up one action.

    `tanh_loc` keeps the mean within `upscale` of zero.

    >>> import torch
    >>> from canter.modules import IndependentNormal
    >>> IndependentNormal(torch.zeros(2), torch.ones(2)).log_prob(torch.zeros(2))
    tensor(-1.8379)
    """

    has_rsample = True
    arg_constraints: Any = {}  # noqa: RUF012

    def __init__(
        self,
        loc: Tensor,
        scale: Tensor | float,
        upscale: float = 5.0,
        tanh_loc: bool = False,
        event_dim: int = 1,
    ) -> None:
        self.loc = (loc / upscale).tanh() * upscale if tanh_loc else loc
        scale = scale if isinstance(scale, Tensor) else torch.full_like(loc, scale)
        self.scale = scale if scale.shape == loc.shape else scale.expand_as(loc)
        self._event_dims = min(event_dim, loc.ndim)
        _describe(self, loc.shape, self._event_dims)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        loc = self.loc
        noise = torch.randn((*sample_shape, *loc.shape), dtype=loc.dtype, device=loc.device)
        return torch.addcmul(loc, self.scale, noise)

    def _log_density(self, value: Tensor) -> Tensor:
        _check_batch(value.shape, self.loc.shape)
        return -0.5 * ((value - self.loc) / self.scale).square() - self.scale.log() - _HALF_LOG_2PI

    def log_prob(self, value: Tensor) -> Tensor:
        return _total(self._log_density(value), self._event_dims)

    def entropy(self) -> Tensor:
        return _total(self.scale.log() + (0.5 + _HALF_LOG_2PI), self._event_dims)

    @property
    def mean(self) -> Tensor:
        return self.loc

    mode = deterministic_sample = mean

    @property
    def variance(self) -> Tensor:
        return self.scale.square()


class TanhNormal(distributions.Distribution):
    """A Gaussian squashed by tanh into `[low, high]` (Haarnoja et al. 2018, appendix C).

    Near a bound many Gaussian values give the same float action, so the action alone cannot be
    scored exactly. Actors therefore also write the Gaussian value, as `"action_pre_tanh"`.

    >>> import torch
    >>> from canter.modules import TanhNormal
    >>> TanhNormal(torch.full((1,), 20.0), torch.ones(1), low=0, high=4).deterministic_sample
    tensor([4.])
    """

    has_rsample = True
    arg_constraints: Any = {}  # noqa: RUF012

    def __init__(
        self,
        loc: Tensor,
        scale: Tensor | float,
        upscale: float = 5.0,
        low: Tensor | float = -1.0,
        high: Tensor | float = 1.0,
        event_dims: int | None = None,
        tanh_loc: bool = False,
    ) -> None:
        event_dims = 1 if event_dims is None else event_dims
        self.base_dist = IndependentNormal(loc, scale, upscale, tanh_loc, event_dims)
        self.loc, self.scale = self.base_dist.loc, self.base_dist.scale
        self.low: Any = low
        self.high = high
        if not (isinstance(low, int | float) and isinstance(high, int | float)):
            low, high = rounded_inward(torch.as_tensor(low), torch.as_tensor(high), loc.dtype)
            self.low, self.high = low.to(loc.device), high.to(loc.device)
        self._half = (self.high - self.low) / 2
        if not isinstance(self._half, Tensor) and not 0 < self._half < math.inf:
            raise ValueError(
                f"TanhNormal needs finite bounds with low < high, got {low} and {high}"
            )
        _describe(self, loc.shape, self.base_dist._event_dims)

    def squash(self, pre_tanh: Tensor) -> Tensor:
        action = pre_tanh.tanh() * self._half + (self.low + self._half)
        if action.shape != pre_tanh.shape:
            raise ValueError(f"the bounds do not fit actions of shape {list(pre_tanh.shape)}")
        return action.clamp(self.low, self.high)

    def _unsquash(self, action: Tensor) -> Tensor:
        """The inverse of `squash`, kept finite at the bounds."""
        limit = 1 - torch.finfo(self.loc.dtype).resolution
        return ((action - (self.low + self._half)) / self._half).clamp(-limit, limit).atanh()

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.squash(self.base_dist.rsample(sample_shape))

    def log_prob_pre_tanh(self, pre_tanh: Tensor) -> Tensor:
        """The log-probability of `squash(pre_tanh)`."""
        # log(1 - tanh(u)^2), in a form that holds for any u
        log_slope = 2 * (math.log(2) - pre_tanh - softplus(-2 * pre_tanh))
        log_half = self._half.log() if isinstance(self._half, Tensor) else math.log(self._half)
        terms = self.base_dist._log_density(pre_tanh) - log_slope - log_half
        return _total(terms, self.base_dist._event_dims)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.log_prob_pre_tanh(self._unsquash(value))

    @property
    def deterministic_sample(self) -> Tensor:
        return self.squash(self.loc)


@distributions.register_kl(IndependentNormal, IndependentNormal)
def gaussian_kl(p: IndependentNormal, q: IndependentNormal) -> Tensor:
    ratio, shift = p.scale / q.scale, (p.loc - q.loc) / q.scale
    return _total(0.5 * (ratio.square() + shift.square() - 1) - ratio.log(), p._event_dims)
