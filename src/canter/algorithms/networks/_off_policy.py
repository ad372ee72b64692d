"""Actors and critics for the one action that `Replay` and `Dataset` show an algorithm.

Each has an encoder of its own.
"""

import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import Tensor, distributions, nn

from canter._errors import UsageError
from canter.algorithms._configs import AlgorithmConfig
from canter.algorithms._specs import EnvSpecs
from canter.algorithms.networks._layers import (
    Joined,
    features,
    mlp,
    recurrent_layer,
    refuse_too_large,
)
from canter.modules import (
    Actor,
    IndependentNormal,
    MaskedCategorical,
    ProbabilisticActor,
    QValueModule,
    TanhNormal,
    ValueOperator,
)

_WITH_TARGET = 1.25  # networks' worth of memory


def deterministic_actor(specs: EnvSpecs, config: AlgorithmConfig) -> Actor:
    """Writes a continuous `"action"`, which tanh keeps from -1 to 1."""
    _check(specs, "deterministic_actor", discrete=False)
    refuse_too_large(specs.action_size, 1, config, networks=2 * _WITH_TARGET)
    return Actor(_Squashed(specs, config, specs.action_size), specs.observation_keys)


def stochastic_actor(
    specs: EnvSpecs, config: AlgorithmConfig, *, squashed: bool = True
) -> ProbabilisticActor:
    """Draws `"action"` from a categorical distribution, or from a Gaussian squashed by tanh.

    Without `squashed`, only the Gaussian's mean is, so that it can fit actions on a bound.
    """
    _check(specs, "stochastic_actor", specs.is_discrete)
    refuse_too_large(specs.action_size, 1, config, networks=1 + _WITH_TARGET)
    reads, size, mask = specs.observation_keys, specs.action_size, specs.mask_key
    if specs.is_discrete:
        logits = TensorDictModule(_Net(specs, config, size), reads, ["_logits"])
        kind = MaskedCategorical if mask else distributions.Categorical
        arguments = {"logits": "_logits"} | ({"mask": mask} if mask else {})
        return ProbabilisticActor(logits, arguments, distribution_class=kind)
    net = _Gaussian(specs, config, 2 * size) if squashed else _SquashedMean(specs, config)
    return ProbabilisticActor(
        TensorDictModule(net, reads, ["_loc", "_scale"]),
        {"loc": "_loc", "scale": "_scale"},
        distribution_class=TanhNormal if squashed else IndependentNormal,
    )


def q_actor(
    specs: EnvSpecs, config: AlgorithmConfig, *, dueling: bool = False
) -> TensorDictSequential:
    """Writes `"action_value"`, one for each choice, and the best legal one as `"action"`."""
    _check(specs, "q_actor", discrete=True)
    encoder, reads = features(specs, config), ["_features"]
    modules, size = [TensorDictModule(encoder, specs.observation_keys, list(reads))], encoder.size
    if memory := recurrent_layer(specs, config, size, "_features", "_memory"):
        modules.append(memory)
        reads, size = [*reads, "_memory"], size + memory._state_shape[-1]
    net = (_Dueling if dueling else Joined)(mlp(size, specs.action_size + dueling, config))
    choose = QValueModule("categorical", action_mask_key=specs.mask_key)
    return TensorDictSequential(*modules, TensorDictModule(net, reads, ["action_value"]), choose)


def q_critic(
    specs: EnvSpecs, config: AlgorithmConfig, *, per_action: bool = False
) -> ValueOperator:
    """Reads the observations and `"action"`, and writes `"state_action_value"`, [..., 1].

    With `per_action`, it reads no action, and writes `"action_value"` for each discrete one.
    """
    _check(specs, "q_critic", specs.is_discrete or per_action)
    if per_action:
        net = _Net(specs, config, specs.action_size)
        return ValueOperator(net, specs.observation_keys, ["action_value"])
    return ValueOperator(_Critic(specs, config), [*specs.observation_keys, "action"])


def q_critics(
    specs: EnvSpecs, config: AlgorithmConfig, count: int, *, per_action: bool = False
) -> list[ValueOperator]:
    """`count` of `q_critic`, or as many as `loss_kwargs.num_qvalue_nets` asks for."""
    asked = config.loss_kwargs.get("num_qvalue_nets")
    count = asked if isinstance(asked, int) else count
    refuse_too_large(specs.action_size, 1, config, networks=count * _WITH_TARGET)
    return [q_critic(specs, config, per_action=per_action) for _ in range(count)]


def state_critic(specs: EnvSpecs, config: AlgorithmConfig) -> ValueOperator:
    """Reads the observations, and writes `"state_value"`, [..., 1]."""
    return ValueOperator(_Net(specs, config, 1), specs.observation_keys, [specs.key("state_value")])


def _check(specs: EnvSpecs, name: str, discrete: bool) -> None:
    if not specs.is_adapted:
        raise UsageError(f"{name} is for Replay and Dataset; with Rollouts, use actor_critic")
    if specs.is_discrete != discrete:
        kind = "discrete" if discrete else "continuous"
        raise UsageError(f'{name} needs {kind} actions: give the algorithm actions = ("{kind}",)')


class _Net(nn.Module):
    """From observations to `outputs` numbers."""

    def __init__(
        self, specs: EnvSpecs, config: AlgorithmConfig, outputs: int, more_inputs: int = 0
    ) -> None:
        super().__init__()
        self.features = features(specs, config)
        self.net = mlp(self.features.size + more_inputs, outputs, config)

    def forward(self, *observations: Tensor) -> Tensor:
        return self.net(self.features(*observations))


class _Critic(_Net):
    def __init__(self, specs: EnvSpecs, config: AlgorithmConfig) -> None:
        super().__init__(specs, config, 1, specs.action_size)
        self.choices = specs.action_size if specs.is_discrete else None

    def forward(self, *inputs: Tensor) -> Tensor:
        *observations, action = inputs
        if self.choices:
            action = action.unsqueeze(-1) == torch.arange(self.choices, device=action.device)
        return self.net(torch.cat([self.features(*observations), action], -1))


class _Squashed(_Net):
    def forward(self, *observations: Tensor) -> Tensor:
        return super().forward(*observations).tanh()


class _Gaussian(_Net):
    def forward(self, *observations: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        loc, log_scale = super().forward(*observations).chunk(2, -1)
        return loc, log_scale.clamp(-20, 2).exp()


class _SquashedMean(_Net):
    def __init__(self, specs: EnvSpecs, config: AlgorithmConfig) -> None:
        super().__init__(specs, config, specs.action_size)
        self.log_scale = nn.Parameter(torch.zeros(specs.action_size))

    def forward(self, *observations: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        loc = super().forward(*observations).tanh()
        return loc, self.log_scale.clamp(-5, 2).exp().expand_as(loc)


class _Dueling(Joined):
    """The last output is the state's value, and the others advantages (Wang et al. 2016, eq. 9)."""

    def forward(self, *inputs: Tensor) -> Tensor:
        out = super().forward(*inputs)
        advantage = out[..., :-1]
        return out[..., -1:] + advantage - advantage.mean(-1, keepdim=True)
