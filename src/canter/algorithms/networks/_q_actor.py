"""Policies that choose the action of the highest value, for one agent or for a group."""

import torch
from tensordict.nn import TensorDictModule, TensorDictModuleBase, TensorDictSequential
from torch import Tensor, nn

from canter._errors import UsageError
from canter.algorithms._configs import AlgorithmConfig
from canter.algorithms._specs import EnvSpecs
from canter.algorithms.networks._layers import Joined, OneEach, features, recurrent_layer, stack
from canter.algorithms.networks._stacks import Design, Norm
from canter.modules import DistributionalQValueModule, EGreedyModule, QValueModule


def q_actor(
    specs: EnvSpecs,
    config: AlgorithmConfig,
    *,
    dueling: bool = False,
    norm: Norm = None,
    noisy: bool = False,
    support: Tensor | None = None,
    quantiles: int | None = None,
) -> TensorDictSequential:
    """Writes `"action_value"`, one for each choice, and the best legal one as the action.

    With a `support` of returns, `"action_value"` holds log-probabilities of those. With
    `quantiles`, it is the mean of that many `"quantiles"`. Both are [..., atoms, choices]. `norm`
    and `noisy` are as for `mlp`. Agents that share the network also give it their number.
    """
    if not specs.is_discrete:
        raise UsageError(
            'q_actor needs discrete actions: give the algorithm actions = ("discrete",)'
        )
    encoder, reads = features(specs, config), [specs.key("_features")]
    modules: list[TensorDictModuleBase] = [
        TensorDictModule(encoder, specs.observation_keys, list(reads))
    ]
    size, atoms = encoder.size, quantiles if support is None else len(support)
    if memory := recurrent_layer(specs, config, size, reads[0], specs.key("_memory")):
        modules.append(memory)
        reads, size = [*reads, specs.key("_memory")], size + memory._state_shape[-1]

    def one(inputs: int) -> nn.Module:
        outputs = (atoms or 1) * (specs.action_size + dueling)
        return stack(inputs, outputs, config, True, Design(norm, noisy=noisy))

    if (agents := specs.num_agents) is None:
        net = one(size)
    elif getattr(config, "share_params", True):
        net = _Numbered(one(size + agents), agents)
    else:
        net = OneEach(one(size) for _ in range(agents))
    values = specs.key("action_value")
    written = specs.key("quantiles") if quantiles else values
    modules.append(TensorDictModule(_Values(net, atoms, dueling), reads, [written]))
    if quantiles:
        modules.append(TensorDictModule(_Mean(), [written], [values]))
    spec = specs.action_spec
    keys = values, specs.mask_key, [specs.action_key, values, specs.key("chosen_action_value")]
    choose = (
        QValueModule(spec, *keys)
        if support is None
        else DistributionalQValueModule(spec, support, *keys)
    )
    return TensorDictSequential(*modules, choose)


def epsilon_greedy(specs: EnvSpecs) -> EGreedyModule:
    """Follows a `q_actor`, and replaces its action by a random legal one with the chance `eps`."""
    return EGreedyModule(
        specs.action_spec, action_key=specs.action_key, action_mask_key=specs.mask_key
    )


class _Values(Joined):
    """With `dueling`, the last is the state's, and the others advantages (Wang et al. 2016)."""

    def __init__(self, net: nn.Module, atoms: int | None, dueling: bool) -> None:
        super().__init__(net)
        self.atoms, self.dueling = atoms, dueling

    def forward(self, *inputs: Tensor) -> Tensor:
        out = super().forward(*inputs)
        out = out if self.atoms is None else out.unflatten(-1, (self.atoms, -1))
        if not self.dueling:
            return out
        advantage = out[..., :-1]
        return out[..., -1:] + advantage - advantage.mean(-1, keepdim=True)


class _Mean(nn.Module):
    def forward(self, quantiles: Tensor) -> Tensor:
        return quantiles.mean(-2)


class _Numbered(nn.Module):
    numbers: Tensor

    def __init__(self, net: nn.Module, agents: int) -> None:
        super().__init__()
        self.net = net
        self.register_buffer("numbers", torch.eye(agents), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.net(torch.cat([x, self.numbers.expand(*x.shape[:-1], -1)], -1))
