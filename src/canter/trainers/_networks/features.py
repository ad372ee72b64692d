"""From raw observations to one vector, sized from the specs."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d

from canter._errors import SpecError, UsageError
from canter._keys import Leaves, Path, as_key
from canter.data import Bounded, Categorical, MultiCategorical, Unbounded
from canter.data._moments import RunningMoments
from canter.modules import ConvNet
from canter.modules._modes import in_eval_mode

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
            if isinstance(part, Normalized):
                part.observe(entries[path], rows)


def is_image(spec: Any, shape: torch.Size) -> bool:
    """Bytes in two or three dimensions, or floats from 0 to 1 in three."""
    if not isinstance(spec, Bounded | Unbounded):
        return False
    if spec.dtype != torch.uint8:
        unit = isinstance(spec, Bounded) and bool((spec.low == 0).all() and (spec.high == 1).all())
        return unit and len(shape) == 3 and sorted(shape)[-2] >= 8
    return len(shape) in (2, 3) and sorted(shape)[-2] >= 8


def is_number(spec: Any, shape: torch.Size) -> bool:
    return isinstance(spec, Bounded | Unbounded) and not is_image(spec, shape)


class OwnFeatures(nn.Module):
    """The user's encoder in place of `Features`. It gets the raw observations, in order."""

    def __init__(self, make: Callable[..., Any], specs: Mapping[Path, Any], lead: int) -> None:
        super().__init__()
        single = {as_key(path): spec[(0,) * lead] for path, spec in specs.items()}
        self.dims = len(next(iter(single.values())).shape)
        self.encoder = made_by("encoder", make, single)
        probe = [spec.zero((2,)) for spec in single.values()]
        self.size = output_size("encoder", self.encoder, probe)

    def forward(self, *observations: Tensor) -> Tensor:
        rows = observations[0].shape[: observations[0].ndim - self.dims]
        out = self.encoder(*(x.reshape(-1, *x.shape[len(rows) :]) for x in observations))
        return out.reshape(*rows, self.size)

    def observe(self, entries: Leaves, rows: Tensor | None) -> None:
        """It keeps no statistics."""


def made_by(key: str, make: Callable[..., Any], *arguments: Any) -> nn.Module:
    """The module that the user's code for the setting `key` makes."""
    form = {"encoder": "(specs)", "network": "(in_features, out_features)"}[key]
    try:
        inspect.signature(make).bind(*arguments)
    except TypeError as error:
        raise UsageError(f"{key} is called as {key}{form}, which fails: {error}") from None
    if isinstance(make, nn.Module) or not isinstance(made := make(*arguments), nn.Module):
        raise UsageError(f"{key} must be a class or a function that makes a torch.nn.Module")
    return made


def output_size(key: str, module: nn.Module, probe: list[Tensor]) -> int:
    """Try the user's module on two rows, which also gives lazy layers their sizes."""
    with torch.no_grad(), in_eval_mode(module):
        out = module(*probe)
    if not isinstance(out, Tensor) or out.ndim != 2 or len(out) != 2:
        found = f"shape {list(out.shape)}" if isinstance(out, Tensor) else f"a {type(out).__name__}"
        raise UsageError(f"for 2 rows, {key} must give a tensor [2, features], but it gave {found}")
    return out.shape[1]


def _part(spec: Any, shape: torch.Size, normalize: bool) -> nn.Module:
    if is_image(spec, shape):
        return _Image(shape, float(spec.high.max()) if isinstance(spec, Bounded) else 255)
    if isinstance(spec, MultiCategorical):
        return _OneHots(shape, spec.nvec.reshape(-1, shape.numel())[0])
    if isinstance(spec, Categorical) and spec.dtype != torch.bool:
        return _OneHots(shape, torch.full((shape.numel(),), spec.n))
    return Normalized(shape) if normalize and is_number(spec, shape) else _Flat(shape)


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


class Normalized(_Flat):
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
        x = self._arranged(x).float() / self.brightest
        if list(x.shape[-2:]) != self.shrunk:
            small = adaptive_avg_pool2d(
                x.reshape(-1, *x.shape[-3:]), (self.shrunk[0], self.shrunk[1])
            )
            x = small.reshape(*x.shape[:-2], *self.shrunk)
        return self.net(x)
