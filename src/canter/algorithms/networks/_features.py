"""From raw observations to one vector, sized from the specs."""

import inspect
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from canter import _ranks
from canter._errors import SpecError, UsageError
from canter._keys import Leaves, Path, as_key
from canter._trees import State
from canter.algorithms._images import Image, ImageLayout, ambiguous, image_layouts, is_board
from canter.algorithms._specs import is_number
from canter.data import Bounded, Categorical, MultiCategorical
from canter.data._moments import RunningMoments
from canter.data.specs import TensorSpec
from canter.modules._modes import in_eval_mode

_LIMIT = 10.0  # standard deviations


class Features(nn.Module):
    """Joins observations. Numbers are normalised, choices one-hot, and images go through a ConvNet.

    `specs` have no batch dimensions, and their first `agent_dims` dimensions are those of agents.
    """

    def __init__(
        self,
        specs: Mapping[Path, TensorSpec],
        agent_dims: int,
        normalize: bool,
        setting: ImageLayout,
    ) -> None:
        super().__init__()
        self.paths, images = list(specs), image_layouts(specs, agent_dims, setting)
        parts = [
            _image(path, spec, spec.shape[agent_dims:], images[path], setting != "v1")
            if path in images
            else _part(spec, spec.shape[agent_dims:], normalize)
            for path, spec in specs.items()
        ]
        self.parts = nn.ModuleList(parts)
        self.size: int = sum(part.size for part in parts)

    def forward(self, *observations: Tensor) -> Tensor:
        parts = [part(x) for part, x in zip(self.parts, observations, strict=True)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def observe(self, entries: Leaves, rows: Tensor | None) -> None:
        """Move the statistics. It is done between batches, so that a batch has one policy."""
        for path, part in zip(self.paths, self.parts, strict=True):
            if isinstance(part, Normalized):
                x = entries[path]
                of_agents = rows is not None and rows.ndim > x.ndim - part.dims
                part.observe(x, rows.any(-1) if rows is not None and of_agents else rows)


class OwnFeatures(nn.Module):
    """The user's encoder in place of `Features`. It gets the raw observations, in order."""

    def __init__(
        self, make: Callable[..., object], specs: Mapping[Path, TensorSpec], agent_dims: int
    ) -> None:
        super().__init__()
        single = {as_key(path): spec[(0,) * agent_dims] for path, spec in specs.items()}
        self.dims = len(next(iter(single.values())).shape)
        self.encoder = made_by("encoder", make, single)
        probe = [spec.zero((2,)) for spec in single.values()]
        self.size = output_size("encoder", self.encoder, probe)

    def forward(self, *observations: Tensor) -> Tensor:
        rows = observations[0].shape[: observations[0].ndim - self.dims]
        out = self.encoder(*(x.reshape(-1, *x.shape[len(rows) :]) for x in observations))
        return out.reshape(*rows, self.size)


def made_by(key: str, make: Callable[..., object], *arguments: object) -> nn.Module:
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


def _image(
    path: Path, spec: TensorSpec, shape: torch.Size, layout: str | None, boards: bool
) -> Image:
    if layout is None:
        raise ambiguous(path, shape)
    brightest = 255.0 if spec.dtype == torch.uint8 else 1.0
    if isinstance(spec, Bounded) and spec.high.isfinite().all():
        brightest = float(spec.high.max())
    return Image(shape, layout, brightest, boards and is_board(shape, layout))


def _part(spec: TensorSpec, shape: torch.Size, normalize: bool) -> "_Flat":
    if isinstance(spec, MultiCategorical):
        return _OneHots(shape, spec.nvec.reshape(-1, shape.numel())[0])
    if isinstance(spec, Categorical) and spec.dtype != torch.bool:
        return _OneHots(shape, torch.full((shape.numel(),), spec.n))
    return Normalized(shape, spec.dtype) if normalize and is_number(spec) else _Flat(shape)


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
    """Standardises by running statistics, and only then rounds to float32."""

    loc: Tensor
    scale: Tensor
    origin: Tensor | None  # what wide integers are counted from, since no float holds them all

    def __init__(self, shape: torch.Size, dtype: torch.dtype) -> None:
        super().__init__(shape)
        self.moments = RunningMoments(self.size)
        own = torch.float64 if dtype == torch.float64 else torch.float32
        self.register_buffer("loc", torch.zeros(self.size, dtype=own))
        self.register_buffer("scale", torch.ones(self.size, dtype=own))
        wide = dtype in (torch.int32, torch.int64)
        self.register_buffer("origin", torch.zeros(self.size, dtype=torch.int64) if wide else None)

    def _load_from_state_dict(self, state: State, prefix: str, *args: object) -> None:
        if self.origin is not None:  # statistics that were saved without one are from 0
            state.setdefault(f"{prefix}origin", torch.zeros_like(self.origin))
        super()._load_from_state_dict(state, prefix, *args)

    def _from_origin(self, x: Tensor) -> Tensor:
        x, origin = self._flat(x), self.origin
        if origin is None:
            return x
        # A difference across zero could overflow, and loses nothing as floats.
        return torch.where(
            (x < 0) == (origin < 0), (x - origin).float(), x.float() - origin.float()
        )

    def observe(self, x: Tensor, rows: Tensor | None) -> None:
        if self.origin is not None and not self.moments.count:
            low, high = self._flat(x).reshape(-1, self.size).long().aminmax(dim=0)
            farthest = torch.where(low.float().abs() > high.float().abs(), low, high)
            self.origin.copy_(_ranks.of_each(farthest)[0] if self.moments.pooled else farthest)
        self.moments.update(self._from_origin(x), rows)
        self.loc.copy_(self.moments.mean.to(self.loc.dtype))
        self.scale.copy_(self.moments.std(1e-8).to(self.scale.dtype))

    def forward(self, x: Tensor) -> Tensor:
        return ((self._from_origin(x) - self.loc) / self.scale).clamp(-_LIMIT, _LIMIT).float()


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
