"""The networks of particular papers. Their first layers take their sizes from the first input."""

import torch
from torch import Tensor, nn

from canter._trees import GivenOptions, Options
from canter.data.specs.base import Device
from canter.modules.networks import MLP, ConvNet

_CONVOLUTIONS = {"num_cells": [32, 64, 64], "kernel_sizes": [8, 4, 3], "strides": [4, 2, 1]}
_POOLED = {
    "aggregator_class": nn.AdaptiveAvgPool2d,
    "aggregator_kwargs": {"output_size": (1, 1)},
    "squeeze_output": True,
}


def _mlp(outputs: int, widths: list[int], given: GivenOptions | None) -> MLP:
    options: Options = {"out_features": outputs, "activation_class": nn.ELU, **(given or {})}
    depth = options.get("depth", len(widths))
    options.setdefault("num_cells", widths if depth == len(widths) else widths[0])
    options["depth"] = depth if isinstance(options["num_cells"], int) else None
    return MLP(**options)


def _convolutions(defaults: GivenOptions, given: GivenOptions | None) -> ConvNet:
    return ConvNet(**{**_CONVOLUTIONS, **defaults, **(given or {})})


def _starting_small(network: MLP, limit: float) -> MLP:
    """The first outputs are then near zero (Lillicrap et al. 2016, section 7)."""
    last = [layer for layer in network if isinstance(layer, nn.Linear)][-1]
    if not isinstance(last, nn.LazyLinear):
        for weight in last.parameters():
            nn.init.uniform_(weight, -limit, limit)
    return network


class DuelingCnnDQNet(nn.Module):
    """Action values from pixels, as a state's value plus advantages of mean 0 (Wang et al. 2016).

    `cnn_kwargs` go to a `ConvNet`, and `mlp_kwargs` to the `MLP` of each of the two heads.

    >>> import torch
    >>> from canter.modules import DuelingCnnDQNet
    >>> DuelingCnnDQNet(3)(torch.zeros(5, 4, 36, 36)).shape
    torch.Size([5, 3])
    """

    def __init__(
        self,
        out_features: int,
        out_features_value: int = 1,
        cnn_kwargs: GivenOptions | None = None,
        mlp_kwargs: GivenOptions | None = None,
        device: Device = None,
    ) -> None:
        super().__init__()
        self.features = _convolutions({}, cnn_kwargs)
        self.advantage = _mlp(out_features, [512], mlp_kwargs)
        self.value = _mlp(out_features_value, [512], mlp_kwargs)
        for layer in self.modules():
            if type(layer) in (nn.Linear, nn.Conv2d) and isinstance(layer.bias, Tensor):
                nn.init.zeros_(layer.bias)
        self.to(device)

    def forward(self, pixels: Tensor) -> Tensor:
        features = self.features(pixels)
        advantage = self.advantage(features)
        return self.value(features) + advantage - advantage.mean(-1, keepdim=True)


class DdpgMlpActor(nn.Module):
    """DDPG's actor, before its tanh: layers of 400 and 300 (Lillicrap et al. 2016).

    >>> import torch
    >>> from canter.modules import DdpgMlpActor
    >>> DdpgMlpActor(2)(torch.zeros(5, 3)).shape
    torch.Size([5, 2])
    """

    def __init__(
        self, action_dim: int, mlp_net_kwargs: GivenOptions | None = None, device: Device = None
    ) -> None:
        super().__init__()
        self.mlp = _starting_small(_mlp(action_dim, [400, 300], mlp_net_kwargs), 3e-3)
        self.to(device)

    def forward(self, observation: Tensor) -> Tensor:
        return self.mlp(observation)


class DdpgMlpQNet(nn.Module):
    """DDPG's critic: a layer of 400 on the observation, and then one of 300 with the action.

    >>> import torch
    >>> from canter.modules import DdpgMlpQNet
    >>> DdpgMlpQNet()(torch.zeros(5, 3), torch.zeros(5, 2)).shape
    torch.Size([5, 1])
    """

    def __init__(
        self,
        mlp_net_kwargs_net1: GivenOptions | None = None,
        mlp_net_kwargs_net2: GivenOptions | None = None,
        device: Device = None,
    ) -> None:
        super().__init__()
        first = {"num_cells": [], "activate_last_layer": True, **(mlp_net_kwargs_net1 or {})}
        self.mlp1 = _mlp(400, [400], first)
        self.mlp2 = _starting_small(_mlp(1, [300], mlp_net_kwargs_net2), 3e-3)
        self.to(device)

    def forward(self, observation: Tensor, action: Tensor) -> Tensor:
        return self.mlp2(self.mlp1(observation), action)


class DdpgCnnActor(nn.Module):
    """DDPG's actor for pixels, before its tanh. It returns that, and the convolutions' features.

    >>> import torch
    >>> from canter.modules import DdpgCnnActor
    >>> [x.shape for x in DdpgCnnActor(2, use_avg_pooling=True)(torch.zeros(5, 3, 32, 32))]
    [torch.Size([5, 2]), torch.Size([5, 64])]
    """

    def __init__(
        self,
        action_dim: int,
        conv_net_kwargs: GivenOptions | None = None,
        mlp_net_kwargs: GivenOptions | None = None,
        use_avg_pooling: bool = False,
        device: Device = None,
    ) -> None:
        super().__init__()
        own = {"paddings": [0, 0, 1], **(_POOLED if use_avg_pooling else {})}
        self.convnet = _convolutions(own, conv_net_kwargs)
        self.mlp = _starting_small(_mlp(action_dim, [200, 200], mlp_net_kwargs), 3e-4)
        self.to(device)

    def forward(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        features = self.convnet(observation)
        return self.mlp(features), features


class DdpgCnnQNet(nn.Module):
    """DDPG's critic for pixels: convolutions, and then two layers of 200 with the action.

    >>> import torch
    >>> from canter.modules import DdpgCnnQNet
    >>> DdpgCnnQNet()(torch.zeros(5, 3, 32, 32), torch.zeros(5, 2)).shape
    torch.Size([5, 1])
    """

    def __init__(
        self,
        conv_net_kwargs: GivenOptions | None = None,
        mlp_net_kwargs: GivenOptions | None = None,
        use_avg_pooling: bool = True,
        device: Device = None,
    ) -> None:
        super().__init__()
        own = {"num_cells": [32, 64, 128], "paddings": [0, 0, 1]}
        self.convnet = _convolutions(own | (_POOLED if use_avg_pooling else {}), conv_net_kwargs)
        self.mlp = _starting_small(_mlp(1, [200, 200], mlp_net_kwargs), 3e-4)
        self.to(device)

    def forward(self, observation: Tensor, action: Tensor) -> Tensor:
        return self.mlp(torch.cat([self.convnet(observation), action], -1))
