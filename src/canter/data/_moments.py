"""Running statistics."""

from collections.abc import Callable
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from canter import _ranks
from canter._capture import in_graph
from canter._devices import moved, widest_float
from canter._keys import align
from canter.data._kernels import merge_moments
from canter.data.specs.base import Device, Shape, as_size


class RunningMoments(nn.Module):
    """Mean and variance in float64, merged a batch at a time (Chan, Golub and LeVeque, 1979).

    Each update first multiplies the weight of everything before it by `decay`. They stay on the
    CPU when the module is moved to a device without float64.
    """

    count: Tensor
    mean: Tensor
    var: Tensor
    pooled = False  # whether each update ends with `pool`

    def __init__(self, shape: Shape = (), decay: float = 1.0, device: Device = None) -> None:
        super().__init__()
        self.decay = decay
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(as_size(shape), dtype=torch.float64))
        self.register_buffer("var", torch.ones(as_size(shape), dtype=torch.float64))
        self.to(device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        target = fn(torch.zeros((), device=self.mean.device)).device
        return super()._apply(fn, recurse) if widest_float(target) is torch.float64 else self

    @torch.no_grad()
    def update(self, values: Tensor, rows: Tensor | None = None) -> None:
        """Add the chosen rows. One that is not finite is left out: it would spoil them for good."""
        flat = values.reshape(-1, self.mean.numel()).to(self.mean.device).double()
        if rows is not None:
            lead = values.reshape(*values.shape[: values.ndim - self.mean.ndim], -1)[..., 0]
            rows = align(rows, lead).expand_as(lead).reshape(-1).to(flat.device)
        own = self.count, self.mean, self.var
        plain = not in_graph() and flat.is_cpu and self.var.shape == self.mean.shape
        plain = plain and all(
            x.is_cpu and x.dtype is torch.float64 and x.is_contiguous() for x in own
        )
        (self._with_kernel if plain else self._with_torch)(flat, rows)
        if self.pooled:
            self.pool()

    def _with_kernel(self, flat: Tensor, rows: Tensor | None) -> None:
        chosen, sums = np.ones(len(flat), bool), np.zeros(2 * flat.shape[1])
        if rows is not None:
            chosen &= rows.numpy()
        own = self.count, self.mean, self.var
        merge_moments()(*flat.shape, float(self.decay), chosen, flat.contiguous(), sums, *own)

    def _with_torch(self, flat: Tensor, rows: Tensor | None) -> None:
        use = flat.isfinite().all(-1, keepdim=True)
        if rows is not None:
            use = use & rows.unsqueeze(-1)
        added = use.sum()
        mean = flat.where(use, 0).sum(0) / added.clamp(min=1)
        var = (flat - mean).where(use, 0).square().sum(0) / added.clamp(min=1)
        count = torch.where(added > 0, self.count * self.decay + added, self.count)
        share = added / count.clamp(min=1e-300)
        delta = mean.view_as(self.mean) - self.mean
        self.var.lerp_(var.view_as(self.var), share).add_(share * (1 - share) * delta.square())
        self.mean.add_(share * delta)
        self.count.copy_(count)

    @torch.no_grad()
    def pool(self) -> None:
        """Take the mean and variance of all ranks' rows.

        The count becomes the ranks' average, so that the past, which each has, counts only once.
        """
        own = torch.stack([self.count.expand_as(self.mean), self.mean, self.var])
        count, mean, var = _ranks.of_each(own).unbind(1)
        if count.any():
            share = count / count.sum(0)
            self.mean.copy_((share * mean).sum(0))
            self.var.copy_((share * (var + (mean - self.mean).square())).sum(0))
            self.count.copy_(count.mean(0).flatten()[0])

    def std(self, eps: float) -> Tensor:
        """The standard deviation, from a variance of at least `eps`."""
        return self.var.clamp(min=eps).sqrt()

    def normalize(self, values: Tensor, eps: float) -> Tensor:
        dtype = values.dtype if values.is_floating_point() else torch.get_default_dtype()
        mean, std = (moved(x, values.device) for x in (self.mean, self.std(eps)))
        return ((values - mean) / std).to(dtype)


def moments_in(module: nn.Module) -> list[RunningMoments]:
    return [part for part in module.modules() if isinstance(part, RunningMoments)]
