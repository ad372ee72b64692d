"""Actors and critics for the one action that `Replay` and `Dataset` show an algorithm.

Each has an encoder of its own.
"""

import torch
from tensordict.nn import TensorDictModule
from torch import Tensor, distributions, nn

from canter._errors import UsageError
from canter.algorithms._configs import AlgorithmConfig
from canter.algorithms._specs import EnvSpecs
from canter.algorithms.networks._layers import (
    features,
    mlp,
    refuse_too_large,
)
from canter.algorithms.networks._stacks import Norm
from canter.modules import (
    Actor,
    IndependentNormal,
    MaskedCategorical,
    ProbabilisticActor,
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
    specs: EnvSpecs, config: AlgorithmConfig, *, squashed: bool = True, norm: Norm = None
) -> ProbabilisticActor:
    """Draws `"action"` from a categorical distribution, or from a Gaussian squashed by tanh.

    Without `squashed`, only the Gaussian's mean is, so that it can fit actions on a bound.
    `norm` is as for `mlp`.
    """
    _check(specs, "stochastic_actor", specs.is_discrete)
    refuse_too_large(specs.action_size, 1, config, networks=1 + _WITH_TARGET)
    reads, size, mask = specs.observation_keys, specs.action_size, specs.mask_key
    if specs.is_discrete:
        logits = TensorDictModule(_Net(specs, config, size, norm=norm), reads, ["_logits"])
        kind = MaskedCategorical if mask else distributions.Categorical
        arguments = {"logits": "_logits"} | ({"mask": mask} if mask else {})
        return ProbabilisticActor(logits, arguments, distribution_class=kind)
    net = (
        _Gaussian(specs, config, 2 * size, norm=norm)
        if squashed
        else _SquashedMean(specs, config, norm)
    )
    return ProbabilisticActor(
        TensorDictModule(net, reads, ["_loc", "_scale"]),
        {"loc": "_loc", "scale": "_scale"},
        distribution_class=TanhNormal if squashed else IndependentNormal,
    )


def q_critic(
    specs: EnvSpecs,
    config: AlgorithmConfig,
    *,
    per_action: bool = False,
    outputs: int = 1,
    norm: Norm = None,
) -> ValueOperator:
    """Reads the observations and `"action"`, and writes `"state_action_value"`, [..., outputs].

    With `per_action`, it reads no action, and writes `"action_value"` for each discrete one.
    """
    _check(specs, "q_critic", specs.is_discrete or per_action)
    if per_action:
        net = _Net(specs, config, specs.action_size, critic=True, norm=norm)
        return ValueOperator(net, specs.observation_keys, ["action_value"])
    return ValueOperator(_Critic(specs, config, outputs, norm), [*specs.observation_keys, "action"])


def q_critics(
    specs: EnvSpecs,
    config: AlgorithmConfig,
    count: int,
    *,
    per_action: bool = False,
    outputs: int = 1,
    norm: Norm = None,
) -> list[ValueOperator]:
    """`count` of `q_critic`, or as many as `loss_kwargs.num_qvalue_nets` asks for."""
    asked = config.loss_kwargs.get("num_qvalue_nets")
    count = asked if isinstance(asked, int) else count
    refuse_too_large(specs.action_size, 1, config, networks=count * _WITH_TARGET, critic=True)
    return [
        q_critic(specs, config, per_action=per_action, outputs=outputs, norm=norm)
        for _ in range(count)
    ]


def state_critic(specs: EnvSpecs, config: AlgorithmConfig) -> ValueOperator:
    """Reads the observations, and writes `"state_value"`, [..., 1]."""
    net = _Net(specs, config, 1, critic=True)
    return ValueOperator(net, specs.observation_keys, [specs.key("state_value")])


def _check(specs: EnvSpecs, name: str, discrete: bool) -> None:
    if not specs.is_adapted:
        raise UsageError(f"{name} is for Replay and Dataset; with Rollouts, use actor_critic")
    if specs.is_discrete != discrete:
        kind = "discrete" if discrete else "continuous"
        raise UsageError(f'{name} needs {kind} actions: give the algorithm actions = ("{kind}",)')


class _Net(nn.Module):
    """From observations to `outputs` numbers."""

    def __init__(
        self,
        specs: EnvSpecs,
        config: AlgorithmConfig,
        outputs: int,
        more_inputs: int = 0,
        *,
        critic: bool = False,
        norm: Norm = None,
    ) -> None:
        super().__init__()
        self.features = features(specs, config)
        self.net = mlp(self.features.size + more_inputs, outputs, config, critic=critic, norm=norm)

    def forward(self, *observations: Tensor) -> Tensor:
        return self.net(self.features(*observations))


class _Critic(_Net):
    def __init__(self, specs: EnvSpecs, config: AlgorithmConfig, outputs: int, norm: Norm) -> None:
        super().__init__(specs, config, outputs, specs.action_size, critic=True, norm=norm)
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
    def __init__(self, specs: EnvSpecs, config: AlgorithmConfig, norm: Norm) -> None:
        super().__init__(specs, config, specs.action_size, norm=norm)
        self.log_scale = nn.Parameter(torch.zeros(specs.action_size))

    def forward(self, *observations: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        loc = super().forward(*observations).tanh()
        return loc, self.log_scale.clamp(-5, 2).exp().expand_as(loc)
