"""Plain networks."""

import functools
import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from canter._torchrl.keywords import ignores_tuning
from canter._trees import GivenOptions
from canter.data.specs.base import Device

ACTIVATIONS = {"elu": nn.ELU, "relu": nn.ReLU, "silu": nn.SiLU, "tanh": nn.Tanh}


def _widths(depth: int | None, num_cells: int | Sequence[int] | None) -> list[int]:
    """The sizes of the hidden layers."""
    if num_cells is None:
        return [32] * (depth or 0)
    if not isinstance(num_cells, Iterable):
        if depth is None:
            raise ValueError("a single num_cells needs a depth too")
        return [num_cells] * depth
    if depth not in (None, len(num_cells)):
        raise ValueError(f"depth is {depth}, but num_cells lists {len(num_cells)} layers")
    return list(num_cells)


class _Stack(nn.Sequential):
    """A sequence whose constructor takes sizes, not layers."""

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return nn.Sequential(OrderedDict(list(self._modules.items())[index]))
        return super().__getitem__(index)


class MLP(_Stack):
    """A multi-layer perceptron. Several inputs are joined along their last dimension.

    Without `in_features` the first layer takes its size from the first input. `out_features`
    may be a shape.

    >>> import torch
    >>> from canter.modules import MLP
    >>> MLP(3, 2, num_cells=[64, 64])(torch.zeros(5, 3)).shape
    torch.Size([5, 2])
    """

    def __init__(
        self,
        in_features: int | None = None,
        out_features: int | Sequence[int] | None = None,
        depth: int | None = None,
        num_cells: int | Sequence[int] | None = None,
        activation_class: Callable[..., nn.Module] = nn.Tanh,
        activation_kwargs: GivenOptions | None = None,
        norm_class: Callable[..., nn.Module] | None = None,
        norm_kwargs: GivenOptions | None = None,
        dropout: float | None = None,
        bias_last_layer: bool = True,
        *,
        layer_class: Callable[..., nn.Module] = nn.Linear,
        layer_kwargs: GivenOptions | None = None,
        activate_last_layer: bool = False,
        device: Device = None,
    ) -> None:
        if out_features is None:
            raise ValueError("MLP needs out_features")
        # Not `isinstance(..., int)`: Gymnasium's spaces give their sizes as numpy integers.
        shape = tuple(out_features) if isinstance(out_features, Iterable) else None
        last = math.prod(out_features) if isinstance(out_features, Iterable) else out_features
        sizes = [*_widths(depth, num_cells), last]
        layers: list[nn.Module] = []
        for index, (before, size) in enumerate(zip([in_features, *sizes], sizes, strict=False)):
            hidden = index < len(sizes) - 1
            bias = hidden or bias_last_layer
            if before is None and layer_class is not nn.Linear:
                raise ValueError("with a layer_class, MLP needs in_features")
            make = nn.LazyLinear if before is None else functools.partial(layer_class, before)
            layers.append(make(size, bias=bias, **(layer_kwargs or {})))
            if hidden or activate_last_layer:
                layers += [] if dropout is None else [nn.Dropout(dropout)]
                layers += [] if norm_class is None else [norm_class(**(norm_kwargs or {}))]
                layers.append(activation_class(**(activation_kwargs or {})))
        super().__init__(*layers)
        self.in_features, self.out_features, self._shape = in_features, out_features, shape
        self.to(device)

    def forward(self, *inputs: Tensor) -> Tensor:
        out = super().forward(inputs[0] if len(inputs) == 1 else torch.cat(inputs, -1))
        return out if self._shape is None else out.reshape(*out.shape[:-1], *self._shape)


class ConvNet(_Stack):
    """Convolutions over [..., channels, height, width], flattened to [..., features].

    `kernel_sizes`, `strides` and `paddings` hold for every layer, or list one entry for each.
    `squeeze_output` drops a height and a width of 1, as pooling leaves them.

    >>> import torch
    >>> from canter.modules import ConvNet
    >>> net = ConvNet(3, num_cells=[8, 16], kernel_sizes=[4, 3], strides=2)
    >>> net(torch.zeros(5, 3, 16, 16)).shape
    torch.Size([5, 144])
    """

    def __init__(
        self,
        in_features: int | None = None,
        depth: int | None = None,
        num_cells: int | Sequence[int] | None = None,
        kernel_sizes: int | Sequence[int | Sequence[int]] = 3,
        strides: int | Sequence[int | Sequence[int]] = 1,
        paddings: int | Sequence[int | Sequence[int]] = 0,
        activation_class: Callable[..., nn.Module] = nn.ELU,
        activation_kwargs: GivenOptions | None = None,
        norm_class: Callable[..., nn.Module] | None = None,
        norm_kwargs: GivenOptions | None = None,
        bias_last_layer: bool = True,
        aggregator_class: Callable[..., nn.Module] | None = nn.Flatten,
        aggregator_kwargs: GivenOptions | None = None,
        squeeze_output: bool = False,
        *,
        device: Device = None,
    ) -> None:
        sizes = _widths(3 if depth is None and num_cells is None else depth, num_cells)
        settings = [
            x if isinstance(x, Iterable) else [x] * len(sizes)
            for x in (kernel_sizes, strides, paddings)
        ]
        if any(len(values) != len(sizes) for values in settings):
            raise ValueError(
                f"kernel_sizes, strides and paddings must each list {len(sizes)} layers"
            )
        layers: list[nn.Module] = []
        for index, (before, size, kernel, stride, padding) in enumerate(
            zip([in_features, *sizes], sizes, *settings, strict=False)
        ):
            bias = bias_last_layer or index < len(sizes) - 1
            layers.append(
                nn.LazyConv2d(size, kernel, stride, padding, bias=bias)
                if before is None
                else nn.Conv2d(before, size, kernel, stride, padding, bias=bias)
            )
            layers.append(activation_class(**(activation_kwargs or {})))
            layers += [] if norm_class is None else [norm_class(**(norm_kwargs or {}))]
        layers += (
            [] if aggregator_class is None else [aggregator_class(**(aggregator_kwargs or {}))]
        )
        super().__init__(*layers)
        self.squeeze_output = squeeze_output
        self.to(device)

    def forward(self, inputs: Tensor) -> Tensor:
        out = super().forward(inputs.reshape(-1, *inputs.shape[-3:]))
        out = out.squeeze((-2, -1)) if self.squeeze_output and out.ndim == 4 else out
        return out.reshape(*inputs.shape[:-3], *out.shape[1:])


class MultiAgentMLP(nn.Module):
    """An MLP for each agent, over inputs shaped [..., agents, features].

    With `share_params` all agents use one network. With `centralized` each network sees the
    inputs of all agents.

    >>> import torch
    >>> from canter.modules import MultiAgentMLP
    >>> net = MultiAgentMLP(4, 2, 3, centralized=False, share_params=True, num_cells=[16])
    >>> net(torch.zeros(5, 3, 4)).shape
    torch.Size([5, 3, 2])
    """

    @ignores_tuning("MultiAgentMLP")
    def __init__(
        self,
        n_agent_inputs: int | None,
        n_agent_outputs: int,
        n_agents: int,
        *,
        centralized: bool | None = None,
        centralised: bool | None = None,
        share_params: bool,
        device: Device = None,
        depth: int | None = None,
        num_cells: int | Sequence[int] | None = None,
        activation_class: Callable[..., nn.Module] = nn.Tanh,
    ) -> None:
        super().__init__()
        if (centralized is None) == (centralised is None):
            raise TypeError("give centralized, or in its other spelling, centralised")
        centralized = bool(centralized or centralised)
        self.n_agents, self.centralized, self.share_params = n_agents, centralized, share_params
        inputs = n_agent_inputs and n_agent_inputs * (n_agents if centralized else 1)
        self.networks = nn.ModuleList(
            MLP(inputs, n_agent_outputs, depth, num_cells, activation_class, device=device)
            for _ in range(1 if share_params else n_agents)
        )

    def forward(self, *inputs: Tensor) -> Tensor:
        x = inputs[0] if len(inputs) == 1 else torch.cat(inputs, -1)
        if x.shape[-2:-1] != (self.n_agents,):
            raise ValueError(
                f"expected [..., {self.n_agents} agents, features], got {list(x.shape)}"
            )
        if not self.centralized and self.share_params:
            return self.networks[0](x)
        views = [x.flatten(-2)] * len(self.networks) if self.centralized else x.unbind(-2)
        out = torch.stack([net(view) for net, view in zip(self.networks, views, strict=True)], -2)
        return out.expand(*x.shape[:-1], -1)
