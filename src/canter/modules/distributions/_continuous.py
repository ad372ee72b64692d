"""Distributions over continuous actions."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, distributions
from torch.nn.functional import softplus

from canter._capture import require
from canter._devices import widest_float
from canter.data.specs.numeric import rounded_inward
from canter.modules.distributions._shapes import _check_batch, _describe

_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


def _total(terms: Tensor, event_dims: int) -> Tensor:
    return terms.sum(tuple(range(-event_dims, 0))) if event_dims else terms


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
    That is safe whatever `safe_tanh` says.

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
        safe_tanh: bool = True,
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


class TanhDelta(distributions.Distribution):
    """One sure action: `param`, squashed by tanh into `[low, high]`.

    The log-probability is infinity within `atol` and `rtol` of it, and otherwise minus infinity.

    >>> import torch
    >>> from canter.modules import TanhDelta
    >>> TanhDelta(torch.zeros(1), low=0, high=4).sample()
    tensor([2.])
    """

    has_rsample = True
    arg_constraints: Any = {}  # noqa: RUF012

    def __init__(
        self,
        param: Tensor,
        low: Tensor | float = -1.0,
        high: Tensor | float = 1.0,
        event_dims: int = 1,
        atol: float = 1e-6,
        rtol: float = 1e-6,
        safe: bool = True,
    ) -> None:
        self.param, self.atol, self.rtol = param, atol, rtol
        self._action = TanhNormal(param, param, low=low, high=high).squash(param)
        _describe(self, param.shape, min(event_dims, param.ndim))

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._action.expand((*sample_shape, *self._action.shape))

    def log_prob(self, value: Tensor) -> Tensor:
        differs = ~torch.isclose(value, self._action, self.rtol, self.atol)
        return torch.where(_total(differs, len(self.event_shape)) > 0, -math.inf, math.inf)

    @property
    def mean(self) -> Tensor:
        return self._action

    mode = deterministic_sample = mean


class TruncatedNormal(distributions.Distribution):
    """A Gaussian that is cut off at `low` and `high`. Its most typical action is its mean.

    >>> import torch
    >>> from canter.modules import TruncatedNormal
    >>> TruncatedNormal(torch.zeros(1), torch.ones(1), low=0, high=9).mean  # sqrt(2 / pi)
    tensor([0.7979])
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
        tanh_loc: bool = False,
    ) -> None:
        self._normal = normal = IndependentNormal(loc, scale, upscale, tanh_loc)
        self.loc, self.scale = normal.loc, normal.scale
        self.low, self.high = (torch.as_tensor(x).to(loc) for x in (low, high))
        width = self.high - self.low
        require(width.isfinite() & (width > 0), ValueError("need finite bounds with low < high"))
        wide = widest_float(loc.device)
        a, b = ((x.to(wide) - self.loc) / self.scale for x in (self.low, self.high))
        # Mirrored into the lower tail, where the cumulative probability keeps its digits.
        self._sign = torch.where(a + b > 0, -1.0, 1.0).to(wide)
        self._ends = torch.where(a + b > 0, -b, a), torch.where(a + b > 0, -a, b)
        self._log_below, log_above = map(torch.special.log_ndtr, self._ends)
        self._log_mass = log_above + (-(self._log_below - log_above).expm1()).log()
        _describe(self, loc.shape, normal._event_dims)

    def _action(self, standard: Tensor) -> Tensor:
        action = self.loc + self.scale * (self._sign * standard).to(self.loc.dtype)
        return action.clamp(self.low, self.high)

    def _densities(self) -> tuple[Tensor, ...]:
        """At both ends, in standard units."""
        return tuple((-0.5 * x.square() - _HALF_LOG_2PI - self._log_mass).exp() for x in self._ends)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        unit = torch.rand((*sample_shape, *self.loc.shape), device=self.loc.device)
        below = self._log_below.exp() + unit * self._log_mass.exp()
        limits = torch.finfo(below.dtype)
        standard = torch.special.ndtri(below.clamp(limits.tiny, 1 - limits.eps))
        return self._action(standard.clamp(*self._ends))

    def log_prob(self, value: Tensor) -> Tensor:
        terms = self._normal._log_density(value.to(self._log_mass.dtype)) - self._log_mass
        inside = (value >= self.low) & (value <= self.high)
        return _total(terms.where(inside, -math.inf), len(self.event_shape)).to(self.loc.dtype)

    def entropy(self) -> Tensor:
        (a, b), (at_a, at_b) = self._ends, self._densities()
        terms = 0.5 + _HALF_LOG_2PI + self.scale.log() + self._log_mass + (a * at_a - b * at_b) / 2
        return _total(terms, len(self.event_shape)).to(self.loc.dtype)

    @property
    def mean(self) -> Tensor:
        at_a, at_b = self._densities()
        return self._action(at_a - at_b)

    deterministic_sample = mean

    @property
    def mode(self) -> Tensor:
        return self.loc.clamp(self.low, self.high)


@distributions.register_kl(IndependentNormal, IndependentNormal)
def gaussian_kl(p: IndependentNormal, q: IndependentNormal) -> Tensor:
    ratio, shift = p.scale / q.scale, (p.loc - q.loc) / q.scale
    return _total(0.5 * (ratio.square() + shift.square() - 1) - ratio.log(), p._event_dims)
