"""From raw observations to one vector, sized from the specs."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d

from canter._errors import SpecError
from canter._keys import Leaves, Path
from canter.data import Bounded, Categorical, MultiCategorical, Unbounded
from canter.data._moments import RunningMoments
from canter.modules import ConvNet

_LIMIT = 10.0  # standard deviations
_MAX_SIDE = 96  # larger images are shrunk to 84 by 84


class Features(nn.Module):
    """Joins observations. Numbers are normalised, choices one-hot, and images go through a ConvNet.

    `specs` have no batch dimensions, and their first `lead` dimensions are those of agents.
    """

    def __init__(self, specs: Mapping[Path, Any], lead: int, normalize: bool) -> None:
        super().__init__()
        self.paths = list(specs)
        self.parts: Any
        self.parts = nn.ModuleList(
            _part(spec, spec.shape[lead:], normalize) for spec in specs.values()
        )
        self.size: int = sum(int(part.size) for part in self.parts)

    def forward(self, *observations: Tensor) -> Tensor:
        parts = [part(x) for part, x in zip(self.parts, observations, strict=True)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def observe(self, entries: Leaves, rows: Tensor | None) -> None:
        """Move the statistics. It is done between batches, so that a batch has one policy."""
        for path, part in zip(self.paths, self.parts, strict=True):
            if isinstance(part, _Normalized):
                part.observe(entries[path], rows)


def is_image(spec: Any, shape: torch.Size) -> bool:
    if spec.dtype != torch.uint8 or not isinstance(spec, Bounded | Unbounded):
        return False
    return len(shape) in (2, 3) and sorted(shape)[-2] >= 8


def _part(spec: Any, shape: torch.Size, normalize: bool) -> nn.Module:
    if is_image(spec, shape):
        return _Image(shape, float(spec.high.max()) if isinstance(spec, Bounded) else 255)
    if isinstance(spec, MultiCategorical):
        return _OneHots(shape, spec.nvec.reshape(-1, shape.numel())[0])
    if isinstance(spec, Categorical) and spec.dtype != torch.bool:
        return _OneHots(shape, torch.full((shape.numel(),), spec.n))
    return (
        _Normalized(shape) if normalize and isinstance(spec, Bounded | Unbounded) else _Flat(shape)
    )


class _Flat(nn.Module):
    def __init__(self, shape: torch.Size) -> None:
        super().__init__()
        self.shape, self.dims, self.size = shape, len(shape), shape.numel()

    def _flat(self, x: Tensor) -> Tensor:
        if x.shape[x.ndim - self.dims :] != self.shape:
            raise SpecError(
                f"an observation has shape {list(x.shape)}, but must end in {list(self.shape)}"
            )
        return x if self.dims == 1 else x.flatten(-self.dims) if self.dims else x.unsqueeze(-1)

    def forward(self, x: Tensor) -> Tensor:
        return self._flat(x).float()


class _Normalized(_Flat):
    loc: Tensor
    scale: Tensor

    def __init__(self, shape: torch.Size) -> None:
        super().__init__(shape)
        self.moments = RunningMoments(self.size)
        self.register_buffer("loc", torch.zeros(self.size))
        self.register_buffer("scale", torch.ones(self.size))

    def observe(self, x: Tensor, rows: Tensor | None) -> None:
        self.moments.update(self._flat(x), rows)
        self.loc.copy_(self.moments.mean)
        self.scale.copy_(self.moments.std(1e-8))

    def forward(self, x: Tensor) -> Tensor:
        return ((self._flat(x) - self.loc) / self.scale).clamp(-_LIMIT, _LIMIT).float()


class _OneHots(_Flat):
    entry: Tensor  # for each feature, the entry that it looks at
    option: Tensor  # and the value that switches it on

    def __init__(self, shape: torch.Size, counts: Tensor) -> None:
        super().__init__(shape)
        self.size = int(counts.sum())
        self.register_buffer("entry", torch.repeat_interleave(counts), persistent=False)
        options = torch.cat([torch.arange(int(n)) for n in counts])
        self.register_buffer("option", options, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return (self._flat(x).index_select(-1, self.entry) == self.option).float()


class _Image(nn.Module):
    """The network of Mnih et al. (2015), or a smaller one for small images."""

    def __init__(self, shape: torch.Size, brightest: float) -> None:
        super().__init__()
        self.grey, self.brightest = len(shape) == 2, max(brightest, 1)
        self.channels_last = len(shape) == 3 and shape[2] < shape[0]
        channels, *sides = self._arranged(torch.empty(shape)).shape
        self.shrunk = [84 if side > _MAX_SIDE else side for side in sides]
        if min(self.shrunk) >= 48:
            self.size = 512
            conv = ConvNet(channels, None, [32, 64, 64], [8, 4, 3], [4, 2, 1], 0, nn.ReLU)
        else:
            self.size = 128
            conv = ConvNet(channels, None, [16, 32], 3, [1 + (min(sides) > 16), 2], 1, nn.ReLU)
        with torch.no_grad():
            flat = conv(torch.zeros(channels, *self.shrunk)).numel()
        self.net = nn.Sequential(conv, nn.Linear(flat, self.size), nn.ReLU())

    def _arranged(self, x: Tensor) -> Tensor:
        return x.unsqueeze(-3) if self.grey else x.movedim(-1, -3) if self.channels_last else x

    def forward(self, x: Tensor) -> Tensor:
        x = self._arranged(x) / self.brightest
        if list(x.shape[-2:]) != self.shrunk:
            small = adaptive_avg_pool2d(
                x.reshape(-1, *x.shape[-3:]), (self.shrunk[0], self.shrunk[1])
            )
            x = small.reshape(*x.shape[:-2], *self.shrunk)
        return self.net(x)
