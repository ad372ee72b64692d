"""The pieces that actors and critics are made of."""

import dataclasses
import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from canter._config import user_code
from canter._errors import UsageError
from canter._keys import Key
from canter._limits import gigabytes, memory_room
from canter.algorithms._configs import AlgorithmConfig, RecurrentKeys, SampledConfig
from canter.algorithms._specs import EnvSpecs
from canter.algorithms.networks._features import Features, OwnFeatures, made_by, output_size
from canter.algorithms.networks._stacks import EXPANSION, Design, Norm, plain, residual
from canter.modules import MLP, GRUModule, LSTMModule
from canter.modules.networks import ACTIVATIONS

_COPIES = 4  # of a trained weight: itself, its gradient, and Adam's two moments


def features(specs: EnvSpecs, config: AlgorithmConfig) -> Features | OwnFeatures:
    """A module from the observations, in the order of `specs.observation_keys`, to one vector.

    Its `size` is the vector's length. Choices become one-hot, images go through a ConvNet, and
    with `normalize_observations` numbers are standardised. The key `encoder` replaces it.
    """
    if config.encoder is not None:
        return OwnFeatures(user_code.load(config.encoder), specs.observations, specs.agent_dims)
    normalize = config.normalize_observations and not specs.is_adapted
    return Features(specs.observations, specs.agent_dims, normalize, specs.image_layout)


def state_features(specs: EnvSpecs, config: AlgorithmConfig) -> Features:
    """As `features`, for `specs.state_keys`: one vector for all the agents, for training only."""
    return Features(specs.state, 0, config.normalize_observations, specs.image_layout)


def mlp(
    inputs: int,
    outputs: int,
    config: AlgorithmConfig,
    *,
    critic: bool = False,
    norm: Norm = None,
    noisy: bool = False,
) -> nn.Module:
    """A network with the config's `hidden`, `activation` and `architecture`.

    A `critic` follows `critic_hidden` and `critic_dropout`. `norm` adds "layer" normalisation or
    "batch" renormalisation, and `noisy` makes the layers `NoisyLinear`. The key `network` replaces
    it all.
    """
    return stack(inputs, outputs, config, critic, Design(norm, noisy=noisy, acts=not critic))


def stack(
    inputs: int, outputs: int, config: AlgorithmConfig, critic: bool, design: Design
) -> nn.Module:
    is_residual = _is_residual(config)
    if critic and isinstance(config, SampledConfig):
        design = dataclasses.replace(design, dropout=config.critic_dropout)
    if config.network is not None:
        if is_residual or design.dropout or design.noisy:
            raise UsageError("network replaces architecture, critic_dropout and noisy: give one")
        return OwnNetwork(user_code.load(config.network), inputs, outputs)
    refuse_too_large(inputs, outputs, config, networks=1, critic=critic)
    activation, hidden = ACTIVATIONS[config.activation], _hidden(config, critic)
    if is_residual:
        if len(set(hidden)) != 1:
            raise UsageError(f"architecture=simba needs equal hidden sizes, not {list(hidden)}")
        return residual([inputs, *hidden, outputs], activation, design)
    if design.norm or design.dropout or design.noisy:
        return plain([inputs, *hidden, outputs], activation, design)
    return MLP(inputs, outputs, num_cells=hidden, activation_class=activation)


def _is_residual(config: AlgorithmConfig) -> bool:
    return isinstance(config, SampledConfig) and config.architecture == "simba"


def _hidden(config: AlgorithmConfig, critic: bool) -> tuple[int, ...]:
    own = config.critic_hidden if critic and isinstance(config, SampledConfig) else None
    return config.hidden if own is None else own


def refuse_too_large(
    inputs: int, outputs: int, config: AlgorithmConfig, networks: float, critic: bool = False
) -> None:
    """Before the first of that many MLPs is allocated."""
    hidden = _hidden(config, critic)
    weights = sum(m * n for m, n in itertools.pairwise([inputs, *hidden, outputs]))
    weights += sum(2 * EXPANSION * n * n for n in hidden) if _is_residual(config) else 0
    copies = _COPIES if torch.device(config.device).type == "cpu" else 1  # it is made on the CPU
    if config.network is None and (needed := 4 * copies * networks * weights) > memory_room():
        raise UsageError(
            f"{'hidden' if hidden is config.hidden else 'critic_hidden'}={list(hidden)} cannot "
            f"fit: training such networks needs at least {gigabytes(needed)} of memory, and this "
            f"process may have {gigabytes(memory_room())}"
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


class OneEach(nn.ModuleList):
    """A network for each agent."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.stack([net(own) for net, own in zip(self, x.unbind(-2), strict=True)], -2)


def orthogonal(net: nn.Module, last_gain: float) -> nn.Module:
    """Orthogonal weights. A small last layer starts the policy near uniform."""
    layers = [module for module in net.modules() if isinstance(module, nn.Linear | nn.Conv2d)]
    for layer in layers:
        nn.init.orthogonal_(layer.weight, last_gain if layer is layers[-1] else math.sqrt(2))
        nn.init.zeros_(layer.bias)  # type: ignore[arg-type]
    return net
