"""The pieces of the recipes' networks, as the config asks for them."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from canter._errors import UsageError
from canter._keys import Key
from canter.modules import MLP, GRUModule, LSTMModule
from canter.trainers._config import user_code
from canter.trainers._networks.features import Features, OwnFeatures, made_by, output_size
from canter.trainers._networks.teams import Team

_ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU, "silu": nn.SiLU}


def new_features(config: Any, team: Team, normalize: bool) -> Features | OwnFeatures:
    if config.encoder is None:
        return Features(team.observations, team.lead, normalize, team.images)
    return OwnFeatures(user_code.load(config.encoder), team.observations, team.lead)


def new_network(config: Any, inputs: int, outputs: int, gain: float | None = None) -> nn.Module:
    """An MLP or the user's own. With `gain`, an MLP's weights are orthogonal."""
    if config.network is not None:
        return _OwnNetwork(user_code.load(config.network), inputs, outputs)
    activation = _ACTIVATIONS[config.activation]
    net = MLP(inputs, outputs, num_cells=config.hidden, activation_class=activation)
    return net if gain is None else orthogonal(net, gain)


class _OwnNetwork(nn.Module):
    """The user's network, which only ever sees [rows, features]."""

    def __init__(self, make: Any, inputs: int, outputs: int) -> None:
        super().__init__()
        self.net = made_by("network", make, inputs, outputs)
        if (size := output_size("network", self.net, [torch.zeros(2, inputs)])) != outputs:
            raise UsageError(f"network({inputs}, {outputs}) gives {size} features, not {outputs}")

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], -1)


def resting(loss: nn.Module) -> list[nn.Module]:
    """Put the user's modules in eval mode. Returns those that were not, apart from targets."""
    awake = []
    for name, holder in loss.named_modules():
        if isinstance(holder, _OwnNetwork | OwnFeatures):
            for module in holder.modules():
                awake += [module] if module.training and not name.startswith("target_") else []
                module.training = False
    return awake


@contextmanager
def training(modules: Sequence[nn.Module]) -> Iterator[None]:
    for module in modules:
        module.training = True
    try:
        yield
    finally:
        for module in modules:
            module.training = False


def new_memory(config: Any, team: Team, inputs: int, reads: Key, writes: Key) -> Any:
    """The recurrent layer, or None. A team's state lies in its group."""
    if not getattr(config, "recurrent", None):
        return None
    kind = LSTMModule if config.recurrent == "lstm" else GRUModule
    in_keys = [reads, *map(team.key, kind._state_names)]
    return kind(inputs, config.recurrent_size, in_keys=in_keys, out_key=writes)


class Joined(nn.Module):
    """A network on several vectors, side by side."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.net(inputs[0] if len(inputs) == 1 else torch.cat(inputs, -1))


def orthogonal(net: nn.Module, last_gain: float) -> nn.Module:
    """Orthogonal weights. A small last layer starts the policy near uniform."""
    layers = [module for module in net.modules() if isinstance(module, nn.Linear | nn.Conv2d)]
    for layer in layers:
        nn.init.orthogonal_(layer.weight, last_gain if layer is layers[-1] else math.sqrt(2))
        nn.init.zeros_(layer.bias)  # type: ignore[arg-type]
    return net
