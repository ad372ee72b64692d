"""The networks of the off-policy recipes. Each has an encoder of its own."""

from collections.abc import Callable
from typing import Any

import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import Tensor, distributions, nn

from canter.modules import (
    Actor,
    IndependentNormal,
    MaskedCategorical,
    ProbabilisticActor,
    QValueModule,
    TanhNormal,
    ValueOperator,
)
from canter.trainers._networks.border import Border
from canter.trainers._networks.pieces import Joined, new_features, new_memory, new_network


class _Net(nn.Module):
    """From observations to `outputs` numbers."""

    def __init__(self, config: Any, border: Border, outputs: int, more_inputs: int = 0) -> None:
        super().__init__()
        self.features = new_features(config, border.team, False)
        self.net = new_network(config, self.features.size + more_inputs, outputs)

    def forward(self, *observations: Tensor) -> Any:
        return self.net(self.features(*observations))


class _Critic(_Net):
    def __init__(self, config: Any, border: Border) -> None:
        super().__init__(config, border, 1, border.size)
        self.choices = border.size if border.discrete else None

    def forward(self, *inputs: Tensor) -> Tensor:
        *observations, action = inputs
        if self.choices:
            action = action.unsqueeze(-1) == torch.arange(self.choices, device=action.device)
        return self.net(torch.cat([self.features(*observations), action], -1))


class _Squashed(_Net):
    def forward(self, *observations: Tensor) -> Tensor:
        return super().forward(*observations).tanh()


class _Gaussian(_Net):
    def forward(self, *observations: Tensor) -> tuple[Tensor, Tensor]:
        loc, log_scale = super().forward(*observations).chunk(2, -1)
        return loc, log_scale.clamp(-20, 2).exp()


class _Imitator(_Net):
    """A Gaussian about a squashed mean. Unlike a squashed one, it can fit actions on a bound."""

    def __init__(self, config: Any, border: Border) -> None:
        super().__init__(config, border, border.size)
        self.log_scale = nn.Parameter(torch.zeros(border.size))

    def forward(self, *observations: Tensor) -> tuple[Tensor, Tensor]:
        loc = super().forward(*observations).tanh()
        return loc, self.log_scale.clamp(-5, 2).exp().expand_as(loc)


class _Dueling(Joined):
    """The last output is the state's value, and the others advantages (Wang et al. 2016, eq. 9)."""

    def forward(self, *inputs: Tensor) -> Tensor:
        out = super().forward(*inputs)
        advantage = out[..., :-1]
        return out[..., -1:] + advantage - advantage.mean(-1, keepdim=True)


def critic(config: Any, border: Border) -> ValueOperator:
    """The value of a state and an action."""
    return ValueOperator(_Critic(config, border), [*border.team.observation_keys, "action"])


def ensemble(make: Callable[..., Any], config: Any, border: Border, count: int) -> Any:
    """A loss copies one critic with fresh weights, which would undo the user's own."""
    if config.network is None and config.encoder is None:
        return make(config, border)
    return [make(config, border) for _ in range(count)]


def state_critic(config: Any, border: Border) -> ValueOperator:
    return ValueOperator(_Net(config, border, 1), border.team.observation_keys)


def choice_critic(config: Any, border: Border) -> ValueOperator:
    """The value of each discrete action."""
    net = _Net(config, border, border.size)
    return ValueOperator(net, border.team.observation_keys, ["action_value"])


def deterministic_actor(config: Any, border: Border) -> Actor:
    return Actor(_Squashed(config, border, border.size), border.team.observation_keys)


def stochastic_actor(config: Any, border: Border, squashed: bool = True) -> ProbabilisticActor:
    reads = border.team.observation_keys
    if border.discrete:
        logits = TensorDictModule(_Net(config, border, border.size), reads, ["_logits"])
        kind = MaskedCategorical if border.mask else distributions.Categorical
        arguments = {"logits": "_logits"} | ({"mask": border.mask} if border.mask else {})
        return ProbabilisticActor(logits, arguments, distribution_class=kind)
    net = _Gaussian(config, border, 2 * border.size) if squashed else _Imitator(config, border)
    return ProbabilisticActor(
        TensorDictModule(net, reads, ["_loc", "_scale"]),
        {"loc": "_loc", "scale": "_scale"},
        distribution_class=TanhNormal if squashed else IndependentNormal,
    )


def q_actor(config: Any, border: Border) -> TensorDictSequential:
    """Takes the legal action of the highest value."""
    team, reads = border.team, ["_features"]
    features = new_features(config, team, False)
    modules, size = [TensorDictModule(features, team.observation_keys, list(reads))], features.size
    if memory := new_memory(config, team, size, "_features", "_memory"):
        modules.append(memory)
        reads, size = [*reads, "_memory"], size + config.recurrent_size
    net = new_network(config, size, border.size + config.dueling)
    values = TensorDictModule(
        (_Dueling if config.dueling else Joined)(net), reads, ["action_value"]
    )
    choose = QValueModule("categorical", action_mask_key=border.mask)
    return TensorDictSequential(*modules, values, choose)
