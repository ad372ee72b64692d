"""From a network's output to a distribution over each action, sized from the specs."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from canter._errors import UsageError
from canter._keys import Path, as_key, show
from canter.data import Binary, Bounded, Categorical, MultiCategorical, OneHot, Unbounded
from canter.data.specs import TensorSpec
from canter.data.specs.discrete import MultiOneHot, legal_options, option_table
from canter.envs._masks import Mask, mask_paths
from canter.modules import IndependentNormal, OneHotCategorical, TanhNormal, distributions


class Heads(nn.Module):
    """Called with the network's output and any masks, it gives the distribution of all actions.

    `specs` have no batch dimensions, and their first `agent_dims` dimensions are those of agents.
    """

    def __init__(
        self, specs: Mapping[Path, TensorSpec], agent_dims: int, masks: Mapping[Path, Mask]
    ) -> None:
        super().__init__()
        self.keys = [as_key(path) for path in specs]
        self.masks = [masks.get(path) for path in specs]
        self.mask_keys = {f"mask_{i}": path for i, path in enumerate(mask_paths(masks))}
        self.parts = nn.ModuleList(_head(path, spec, agent_dims) for path, spec in specs.items())
        self.sizes: list[Any] = [part.size for part in self.parts]

    def forward(self, output: Tensor, **masks: Tensor) -> Any:
        """`masks` are the observations that `mask_keys` names."""
        entries = {path: masks[name] for name, path in self.mask_keys.items()}
        legal = [mask and mask(entries) for mask in self.masks]
        if len(self.keys) == 1:
            return self.parts._modules["0"](output, legal[0])
        pieces = zip(self.keys, self.parts, output.split(self.sizes, -1), legal, strict=True)
        return _Joint({key: part(x, mask) for key, part, x, mask in pieces})


class _Joint:
    def __init__(self, dists: dict[object, object]) -> None:
        self.dists = dists


def _head(path: Path, spec: TensorSpec, agent_dims: int) -> nn.Module:
    shape = spec.shape[agent_dims:]
    if isinstance(spec, OneHot) and len(shape) == 1:
        return _Choice(spec.n, one_hot=True)
    if isinstance(spec, Categorical):
        return _Choices([spec.n] * shape.numel(), shape, spec.dtype) if shape else _Choice(spec.n)
    if isinstance(spec, MultiCategorical):
        return _Choices(spec.nvec.reshape(-1, shape.numel())[0].tolist(), shape, spec.dtype)
    if isinstance(spec, Binary):
        return _Choices([2] * shape.numel(), shape, spec.dtype)
    if isinstance(spec, MultiOneHot):
        return _Choices(spec.nvec, None, spec.dtype)
    if isinstance(spec, Bounded | Unbounded) and spec.dtype.is_floating_point:
        if isinstance(spec, Unbounded):
            return _Gaussian(shape, None)
        if (spec.high - spec.low).isfinite().all() and (spec.low < spec.high).all():
            return _Gaussian(shape, (spec.low, spec.high))
    raise UsageError(
        f"no algorithm can choose the action {show(path)}, a {spec}; they handle Discrete, "
        "MultiDiscrete, MultiBinary, and a float Box with no bounds or with finite ones that differ"
    )


class _Choice(nn.Module):
    def __init__(self, n: int, one_hot: bool = False) -> None:
        super().__init__()
        self.size, self.one_hot = n, one_hot

    def forward(self, logits: Tensor, mask: Tensor | None) -> Any:
        logits = logits if mask is None else distributions.masked(logits, mask)
        return (OneHotCategorical if self.one_hot else distributions.Categorical)(logits=logits)


class _Choices(nn.Module):
    """Several independent choices that make up one action. `shape` is None if they are one-hot."""

    exists: Tensor  # [choices, most options]
    place: Tensor  # of each of those in a flat mask

    def __init__(self, counts: Sequence[int], shape: torch.Size | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.counts, self.shape, self.dtype = list(counts), shape, dtype
        exists, place = option_table(counts)
        self.register_buffer("exists", exists, persistent=False)
        self.register_buffer("place", place, persistent=False)
        self.size = exists.numel()

    def forward(self, logits: Tensor, mask: Tensor | None) -> Any:
        legal = self.exists
        if mask is not None:
            flat = mask.bool().reshape(*logits.shape[:-1], sum(self.counts))
            legal = legal_options(flat, self.exists, self.place)
        logits = logits.unflatten(-1, self.exists.shape)
        return _Several(distributions.MaskedCategorical(logits, mask=legal), self)


class _Several:
    has_rsample = False

    def __init__(self, each: distributions.Categorical, head: _Choices) -> None:
        self.each, self.head = each, head

    def _action(self, index: Tensor) -> Tensor:
        if self.head.shape is not None:
            return index.reshape(*index.shape[:-1], *self.head.shape).to(self.head.dtype)
        pairs = zip(index.split(1, -1), self.head.counts, strict=True)
        hot = [i == torch.arange(n, device=index.device) for i, n in pairs]
        return torch.cat(hot, -1).to(self.head.dtype)

    def sample(self) -> Tensor:
        return self._action(self.each.sample())

    @property
    def mode(self) -> Tensor:
        return self._action(self.each.mode)

    def log_prob(self, action: Tensor) -> Tensor:
        if self.head.shape is None:
            action = torch.stack(
                [x.float().argmax(-1) for x in action.split(self.head.counts, -1)], -1
            )
        return self.each.log_prob(action.reshape(self.each.batch_shape)).sum(-1)

    def entropy(self) -> Tensor:
        return self.each.entropy().sum(-1)


class _Gaussian(nn.Module):
    """The network gives the mean. The deviation is learned apart from it."""

    low: Tensor | None
    high: Tensor | None

    def __init__(self, shape: torch.Size, bounds: tuple[Tensor, Tensor] | None) -> None:
        super().__init__()
        self.shape, self.size = shape, shape.numel()
        self.log_scale = nn.Parameter(torch.zeros(shape))
        for name, bound in zip(("low", "high"), bounds or (None, None), strict=True):
            if bound is not None and bound.dtype != torch.float64:
                bound = bound.float()
            self.register_buffer(name, bound, persistent=False)

    def forward(self, output: Tensor, mask: None) -> Any:
        loc, scale, dims = (
            output.reshape(output.shape[:-1] + self.shape),
            self.log_scale.exp(),
            len(self.shape),
        )
        if self.low is None or self.high is None:
            return IndependentNormal(loc, scale, event_dim=dims)
        if self.low.dtype == torch.float64:
            return _WideTanhNormal(loc, scale, self.low, self.high, dims)
        return TanhNormal(loc, scale, low=self.low, high=self.high, event_dims=dims)


class _WideTanhNormal(TanhNormal):
    """Its actions have the bounds' dtype, since the network's may not tell the bounds apart."""

    def __init__(self, loc: Tensor, scale: Tensor, low: Tensor, high: Tensor, dims: int) -> None:
        super().__init__(loc, scale, event_dims=dims)
        self.bounds, self.radius = (low, high), (high - low) / 2

    def squash(self, pre_tanh: Tensor) -> Tensor:
        low, high = self.bounds
        return (low + (pre_tanh.tanh().to(low.dtype) + 1) * self.radius).clamp(low, high)

    def _unsquash(self, action: Tensor) -> Tensor:
        return super()._unsquash(((action - self.bounds[0]) / self.radius - 1).to(self.loc.dtype))

    def log_prob_pre_tanh(self, pre_tanh: Tensor) -> Tensor:
        return super().log_prob_pre_tanh(pre_tanh) - self.radius.log().sum().to(self.loc.dtype)
