"""Specs for quantities: numbers with or without bounds."""

from typing import Self

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from canter._capture import require
from canter._devices import widest_float
from canter._errors import UsageError
from canter.data.specs.base import Device, Shape, TensorSpec, as_size

FAR = 2.0**16  # beyond it, float32 cannot tell hundredths apart


class Unbounded(TensorSpec):
    """Any number of its dtype.

    >>> from canter.data import Unbounded
    >>> Unbounded((3,)).zero()
    tensor([0., 0., 0.])
    """

    def __init__(
        self, shape: Shape = (1,), device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(shape, device, dtype or torch.get_default_dtype())

    def rand(self, shape: Shape = ()) -> Tensor:
        size = as_size(shape) + self.shape
        if self.dtype.is_floating_point:
            return torch.randn(size, dtype=self.dtype, device=self.device)
        return torch.empty(size, dtype=self.dtype, device=self.device).random_()


def UnboundedContinuous(
    shape: Shape = (1,), device: Device = None, dtype: torch.dtype | None = None
) -> Unbounded:
    """`Unbounded`, of floats."""
    return Unbounded(shape, device, dtype)


def UnboundedDiscrete(
    shape: Shape = (1,), device: Device = None, dtype: torch.dtype = torch.int64
) -> Unbounded:
    """`Unbounded`, of whole numbers."""
    return Unbounded(shape, device, dtype)


class Bounded(TensorSpec):
    """Numbers from `low` to `high`, both included. A bound may be infinite.

    >>> import torch
    >>> from canter.data import Bounded
    >>> spec = Bounded(-1, 1, (2,))
    >>> spec.project(torch.tensor([0.5, 3.0]))
    tensor([0.5000, 1.0000])
    """

    _per_element = _fields = ("low", "high")

    def __init__(
        self,
        low: ArrayLike | Tensor,
        high: ArrayLike | Tensor,
        shape: Shape | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        dtype = dtype or torch.get_default_dtype()
        low, high = (torch.as_tensor(x, dtype=dtype, device=device) for x in (low, high))
        if shape is None and low.ndim == high.ndim == 0:
            raise ValueError("Bounded needs a shape when both bounds are plain numbers")
        if shape is None:
            shape = (low + high).shape
        super().__init__(shape, device, dtype)
        try:
            self.low: Tensor = low.expand(self.shape).clone()
            self.high: Tensor = high.expand(self.shape).clone()
        except RuntimeError:
            raise ValueError(
                f"bounds of shapes {list(low.shape)} and {list(high.shape)} "
                f"do not fit the shape {list(self.shape)}"
            ) from None
        if not self.low.is_meta and not (self.low <= self.high).all():
            raise ValueError(f"low must not be above high or NaN, got {low} and {high}")

    @property
    def space(self) -> Self:
        """The spec itself, for scripts that read `spec.space.low`."""
        return self

    def rand(self, shape: Shape = ()) -> Tensor:
        if widest_float(self.device) is not torch.float64:
            return self.to("cpu").rand(shape).to(self.device)
        size = as_size(shape) + self.shape
        low, high = self.low.double(), self.high.double()
        unit = torch.rand(size, dtype=torch.float64, device=self.device)
        if not self.dtype.is_floating_point:
            # 2**63 - 1 has no float64, and rounding it up would overflow.
            whole = (low + unit * (high - low + 1)).floor().clamp(max=2.0**63 - 1024)
            # Far from zero, float64 would skip values, so a narrow range is counted from `low`.
            steps = (unit * (self.high.long() - self.low.long() + 1)).long()
            whole = torch.where(high - low < 2.0**52, self.low + steps, whole.long())
            return self.project(whole.to(self.dtype))
        value = low * (1 - unit) + high * unit
        below, above = low.isfinite(), high.isfinite()
        if not (below & above).all():
            normal = torch.special.ndtri(unit.clamp(min=1e-300))
            open_ended = torch.where(above, high - normal.abs(), normal)
            open_ended = torch.where(below, low + normal.abs(), open_ended)
            value = torch.where(below & above, value, open_ended)
        return self.project(value.to(self.dtype))

    def project(self, val: Tensor) -> Tensor:
        return val.clamp(self.low.to(val.device), self.high.to(val.device))

    def to(self, dest: Device | torch.dtype) -> Self:
        out = super().to(dest)
        out.low, out.high = out.low.to(out.dtype), out.high.to(out.dtype)
        return out

    def _holds(self, val: Tensor) -> Tensor:
        return (val >= self.low) & (val <= self.high)


def rounded_inward(low: Tensor, high: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Bounds in `dtype` that lie within float64 ones, which the nearest floats may not."""
    if dtype == torch.float64 or torch.float64 not in (low.dtype, high.dtype):
        return low.to(dtype), high.to(dtype)
    limits = torch.finfo(dtype)

    def at_least(bound: Tensor) -> Tensor:
        bound = bound.double()
        near = bound.clamp(limits.min, limits.max).where(bound.isfinite(), bound).to(dtype)
        return torch.where(
            near.to(bound.dtype) < bound, near + (near.abs() * limits.eps + limits.tiny), near
        )

    inner_low, inner_high = at_least(low), -at_least(-high)
    error = UsageError(
        f"{dtype} cannot tell an action's bounds apart: keep the action in float64, "
        "or rescale it to lie near zero, as Gymnasium's RescaleAction does"
    )
    require((inner_low < inner_high) | (low == high), error)
    return inner_low.minimum(inner_high), inner_high
