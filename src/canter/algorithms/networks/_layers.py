"""The pieces that actors and critics are made of."""

import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from canter._config import user_code
from canter._errors import UsageError
from canter._keys import Key
from canter._limits import gigabytes, memory_room
from canter.algorithms._configs import AlgorithmConfig, RecurrentKeys
from canter.algorithms._specs import EnvSpecs
from canter.algorithms.networks._features import Features, OwnFeatures, made_by, output_size
from canter.modules import MLP, GRUModule, LSTMModule

_ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU, "silu": nn.SiLU}
_COPIES = 4  # of a trained weight: itself, its gradient, and Adam's two moments


def features(specs: EnvSpecs, config: AlgorithmConfig) -> Features | OwnFeatures:
    """A module from the observations, in the order of `specs.observation_keys`, to one vector.

    Its `size` is the vector's length. Choices become one-hot, images go through a ConvNet, and
    with `normalize_observations` numbers are standardised. The key `encoder` replaces it.
    """
    if config.encoder is not None:
        return OwnFeatures(user_code.load(config.encoder), specs.observations, specs.agent_dims)
    normalize = config.normalize_observations and not specs.is_adapted
    return Features(specs.observations, specs.agent_dims, normalize, specs.images)


def mlp(inputs: int, outputs: int, config: AlgorithmConfig) -> nn.Module:
    """A network with the config's `hidden` and `activation`. The key `network` replaces it."""
    if config.network is not None:
        return OwnNetwork(user_code.load(config.network), inputs, outputs)
    refuse_too_large(inputs, outputs, config, networks=1)
    activation = _ACTIVATIONS[config.activation]
    return MLP(inputs, outputs, num_cells=config.hidden, activation_class=activation)


def refuse_too_large(inputs: int, outputs: int, config: AlgorithmConfig, networks: float) -> None:
    """Before the first of that many MLPs is allocated."""
    weights = sum(m * n for m, n in itertools.pairwise([inputs, *config.hidden, outputs]))
    copies = _COPIES if torch.device(config.device).type == "cpu" else 1  # it is made on the CPU
    if config.network is None and (needed := 4 * copies * networks * weights) > memory_room():
        raise UsageError(
            f"hidden={list(config.hidden)} cannot fit: training such networks needs at least "
            f"{gigabytes(needed)} of memory, and this process may have {gigabytes(memory_room())}"
        )


class OwnNetwork(nn.Module):
    """The user's network, which only ever sees [rows, features]."""

    def __init__(self, make: Callable[..., object], inputs: int, outputs: int) -> None:
        super().__init__()
        self.net = made_by("network", make, inputs, outputs)
        if (size := output_size("network", self.net, [torch.zeros(2, inputs)])) != outputs:
            raise UsageError(f"network({inputs}, {outputs}) gives {size} features, not {outputs}")

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], -1)


def recurrent_layer(
    specs: EnvSpecs, config: AlgorithmConfig, inputs: int, reads: Key, writes: Key
) -> LSTMModule | GRUModule | None:
    """None unless the config asks for one. A group of agents has its state in the group."""
    if not isinstance(config, RecurrentKeys) or not config.recurrent:
        return None
    kind = LSTMModule if config.recurrent == "lstm" else GRUModule
    in_keys = [reads, *map(specs.key, kind._state_names)]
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
