"""Policies and critics: networks that read and write named entries."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import (
    InteractionType,
    TensorDictModule,
    TensorDictModuleBase,
    TensorDictSequential,
)
from tensordict.nn.distributions import Delta
from torch import Tensor
from torch.distributions import Distribution

from canter._keys import Key, as_key, as_keys
from canter._trees import GivenOptions
from canter.data import Bounded, Composite
from canter.data.specs.base import TensorSpec
from canter.data.specs.numeric import rounded_inward
from canter.modules._sampling import Sampler, heads, log_prob, required


class SafeModule(TensorDictModule):
    """A `TensorDictModule` with a `spec` of its outputs. With `safe`, they are projected into it.

    >>> import torch
    >>> from tensordict import TensorDict
    >>> from canter.data import Bounded
    >>> from canter.modules import SafeModule
    >>> double = SafeModule(lambda x: 2 * x, ["x"], ["y"], Bounded(-1, 1, (1,)), safe=True)
    >>> double(TensorDict(x=torch.ones(1)))["y"]
    tensor([1.])
    """

    def __init__(
        self,
        module: Callable[..., object],
        in_keys: Key | Sequence[Key],
        out_keys: Key | Sequence[Key],
        spec: TensorSpec | None = None,
        safe: bool = False,
    ) -> None:
        super().__init__(module, as_keys(in_keys), as_keys(out_keys))
        self.spec, self.safe = _as_composite(spec, self.out_keys[0], safe), safe

    def forward(self, *args: object, **kwargs: object) -> Any:
        out = super().forward(*args, **kwargs)
        if not self.safe:
            return out
        if isinstance(out, TensorDictBase):
            return out.update(self.spec.project(out))
        values = zip(self.out_keys, out if isinstance(out, tuple) else (out,), strict=True)
        kept = tuple(self.spec[key].project(x) if key in self.spec else x for key, x in values)
        return kept if isinstance(out, tuple) else kept[0]


class SafeSequential(TensorDictSequential):
    """A `TensorDictSequential` whose `spec` joins those of its modules.

    >>> from torch import nn
    >>> from canter.data import Bounded
    >>> from canter.modules import Actor, SafeSequential
    >>> SafeSequential(Actor(nn.Linear(3, 1), spec=Bounded(-1, 1, (1,)))).spec.keys()
    ['action']
    """

    @property
    def spec(self) -> Composite:
        joined = Composite()
        for own in (getattr(module, "spec", None) for module in self.module):
            joined.update(own if isinstance(own, Composite) else {})
        return joined


class Actor(SafeModule):
    """A deterministic policy, from `"observation"` to `"action"` by default.

    With `safe`, actions are projected into `spec`.

    >>> import torch
    >>> from tensordict import TensorDict
    >>> from torch import nn
    >>> from canter.modules import Actor
    >>> Actor(nn.Linear(3, 2))(TensorDict(observation=torch.zeros(3)))["action"].shape
    torch.Size([2])
    """

    def __init__(
        self,
        module: Callable[..., object],
        in_keys: Key | Sequence[Key] | None = None,
        out_keys: Key | Sequence[Key] | None = None,
        *,
        spec: TensorSpec | None = None,
        safe: bool = False,
    ) -> None:
        super().__init__(module, in_keys or "observation", out_keys or "action", spec, safe)


def _as_composite(spec: object, key: Key, safe: bool) -> Any:
    if safe and spec is None:
        raise ValueError("safe=True needs a spec to project actions into")
    return spec if spec is None or isinstance(spec, Composite) else Composite({key: spec})


def action_spec_of(spec: object, key: Key = "action") -> Any:
    """The spec of one action, which may be given inside a Composite."""
    if not isinstance(spec, Composite):
        return spec
    if key in spec:
        return spec[key]
    if len(found := spec.values(True, True)) != 1:
        raise KeyError(f"the spec has no {key!r}; it has {spec.keys(True, True)}")
    return found[0]


class TanhModule(TensorDictModuleBase):
    """Squashes entries into `[low, high]`, which come from `spec`, or default to -1 and 1.

    `clamp` keeps the result off the bounds themselves.

    >>> import torch
    >>> from tensordict import TensorDict
    >>> from canter.modules import TanhModule
    >>> TanhModule(["param"], ["action"], low=0, high=4)(TensorDict(param=torch.zeros(1)))["action"]
    tensor([2.])
    """

    def __init__(
        self,
        in_keys: Key | Sequence[Key],
        out_keys: Key | Sequence[Key] | None = None,
        *,
        spec: TensorSpec | None = None,
        low: float | Tensor | None = None,
        high: float | Tensor | None = None,
        clamp: bool = False,
    ) -> None:
        super().__init__()
        self.in_keys, self.out_keys = as_keys(in_keys), as_keys(out_keys or in_keys)
        if len(self.in_keys) != len(self.out_keys):
            raise ValueError("TanhModule needs as many out_keys as in_keys")
        if spec is not None and (low is not None or high is not None):
            raise TypeError("give either a spec, or low and high")
        self.spec, self.clamp = _as_composite(spec, self.out_keys[0], False), clamp
        for index, key in enumerate(self.out_keys):
            given = (-1 if low is None else low, 1 if high is None else high)
            bounds = finite_bounds(given if spec is None else action_spec_of(spec, key))
            self.register_buffer(f"_bounds_{index}", bounds, persistent=False)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        for index, (source, key) in enumerate(zip(self.in_keys, self.out_keys, strict=True)):
            unit = required(tensordict, source).tanh()
            low, high = self._buffers[f"_bounds_{index}"].to(unit.device)
            low, high = rounded_inward(low, high, unit.dtype)
            if self.clamp:
                limit = 1 - torch.finfo(unit.dtype).resolution
                unit = unit.clamp(-limit, limit)
            action = torch.lerp(low, high, (unit + 1) / 2)
            if action.shape != unit.shape:
                raise ValueError(f"the bounds do not fit actions of shape {list(unit.shape)}")
            tensordict.set(key, action)
        return tensordict


def finite_bounds(given: Any) -> torch.Tensor:
    """Low and high in one tensor, from a `Bounded` or a pair."""
    pair = (given.low, given.high) if isinstance(given, Bounded) else given
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"expected a Bounded spec, or a pair of bounds, got {given}")
    low, high = torch.broadcast_tensors(*(torch.as_tensor(x) * 1.0 for x in pair))
    if not ((high - low).isfinite() & (low <= high)).all():
        raise ValueError(f"the bounds must be finite, with low <= high: got {low} and {high}")
    return torch.stack([low, high])


class ValueOperator(TensorDictModule):
    """A critic. It writes `"state_value"`, or `"state_action_value"` if it reads `"action"`.

    >>> from torch import nn
    >>> from canter.modules import ValueOperator
    >>> ValueOperator(nn.Linear(3, 1)).out_keys
    ['state_value']
    """

    def __init__(
        self,
        module: Callable[..., object],
        in_keys: Key | Sequence[Key] | None = None,
        out_keys: Key | Sequence[Key] | None = None,
    ) -> None:
        reads = as_keys(in_keys or "observation")
        default = "state_action_value" if "action" in reads else "state_value"
        super().__init__(module, reads, as_keys(out_keys or default))


class Chain(TensorDictSequential):
    """A sequence whose constructor takes particular parts, so that a slice is a plain sequence."""

    def __getitem__(self, index: object) -> Any:
        found = self.module[index]
        return TensorDictSequential(*found) if isinstance(index, slice) else found


class _Stochastic(Chain):
    """A network, followed by something that draws actions from what it wrote."""

    def __init__(self, network: object, head: Any) -> None:
        super().__init__(network, head)
        self.dist_sample_keys, self.log_prob_keys = head.dist_sample_keys, head.log_prob_keys

    def get_dist(self, tensordict: TensorDictBase) -> Distribution:
        """Run the network on `tensordict`, and return the distribution of actions."""
        network, head = self.module
        return head.get_dist(network(tensordict))

    def log_prob(self, tensordict: TensorDictBase) -> Any:
        """The log-probability of the stored actions under the present weights."""
        found = heads(self.get_dist(tensordict.copy()), self.dist_sample_keys)
        return sum(log_prob(dist, tensordict, key) for key, dist in found.items())


class ProbabilisticActor(_Stochastic):
    """A stochastic policy: `module` writes a distribution's parameters, and an action is drawn.

    `in_keys` are those parameters, as a list or as a mapping from argument names to keys. The
    exploration type decides between a random draw and the most typical action. Collectors draw
    at random. With `return_log_prob` it writes `"action_log_prob"`, which PPO needs.

    >>> import torch
    >>> from tensordict import TensorDict
    >>> from tensordict.nn import TensorDictModule
    >>> from torch import nn
    >>> from canter.modules import ProbabilisticActor
    >>> net = TensorDictModule(nn.Linear(3, 2), ["observation"], ["logits"])
    >>> choice = torch.distributions.Categorical
    >>> actor = ProbabilisticActor(net, ["logits"], distribution_class=choice, return_log_prob=True)
    >>> sorted(actor(TensorDict(observation=torch.zeros(3))).keys())
    ['action', 'action_log_prob', 'logits', 'observation']
    """

    def __init__(
        self,
        module: Callable[..., object],
        in_keys: Key | Sequence[Key] | Mapping[str, Key],
        out_keys: Key | Sequence[Key] | None = None,
        *,
        spec: TensorSpec | None = None,
        safe: bool = False,
        distribution_class: Callable[..., Distribution] = Delta,
        distribution_kwargs: GivenOptions | None = None,
        default_interaction_type: InteractionType = InteractionType.DETERMINISTIC,
        return_log_prob: bool = False,
        log_prob_key: Key | None = None,
    ) -> None:
        if not hasattr(module, "in_keys"):
            raise TypeError(
                "wrap the network in a TensorDictModule, to name its inputs and outputs"
            )
        actions = as_keys(out_keys or "action")
        sampler = Sampler(
            in_keys,
            actions,
            distribution_class,
            distribution_kwargs or {},
            default_interaction_type,
            return_log_prob,
            log_prob_key,
        )
        super().__init__(module, sampler)
        self.spec, self.safe = _as_composite(spec, actions[0], safe), safe
        sampler.within = self.spec if safe else None

    def forward(self, tensordict: Any = None, *args: object, **kwargs: object) -> Any:
        if (
            args
            or kwargs
            or not isinstance(tensordict, TensorDictBase)
            or self._select_before_return
        ):
            given = () if tensordict is None else (tensordict,)
            return super().forward(*given, *args, **kwargs)
        network, sampler = self.module
        return sampler(network(tensordict))


class _Behind(_Stochastic):
    """A stochastic policy that reads what a shared network wrote."""


def with_distribution(policy: Any) -> Any:
    """Gives `get_dist` to a plain sequence that ends in a stochastic policy."""
    if type(policy) not in (TensorDictSequential, SafeSequential) or not hasattr(
        policy[-1], "log_prob_keys"
    ):
        return policy
    *before, last = policy.module
    return (
        _Behind(before[0] if len(before) == 1 else TensorDictSequential(*before), last)
        if before
        else last
    )


class ActorValueOperator(Chain):
    """A policy and a critic on one shared network.

    >>> from tensordict.nn import TensorDictModule
    >>> from torch import nn
    >>> from canter.modules import Actor, ActorValueOperator, ValueOperator
    >>> common = TensorDictModule(nn.Linear(3, 8), ["observation"], ["hidden"])
    >>> both = ActorValueOperator(
    ...     common, Actor(nn.Linear(8, 2), ["hidden"]), ValueOperator(nn.Linear(8, 1), ["hidden"])
    ... )
    >>> both.get_value_operator().out_keys
    ['hidden', 'state_value']
    """

    def __init__(
        self,
        common_operator: TensorDictModuleBase,
        policy_operator: TensorDictModuleBase,
        value_operator: TensorDictModuleBase,
    ) -> None:
        super().__init__(common_operator, policy_operator, value_operator)

    def get_policy_operator(self) -> TensorDictSequential:
        common, policy, _ = self.module
        return with_distribution(TensorDictSequential(common, policy))

    def get_value_operator(self) -> TensorDictSequential:
        return TensorDictSequential(self.module[0], self.module[2])

    def get_policy_head(self) -> Any:
        return self.module[1]

    def get_value_head(self) -> Any:
        return self.module[2]


class ActorCriticOperator(ActorValueOperator):
    """A policy and a critic of its actions, on one shared network.

    >>> from tensordict.nn import TensorDictModule
    >>> from torch import nn
    >>> from canter.modules import MLP, Actor, ActorCriticOperator, ValueOperator
    >>> common = TensorDictModule(nn.Linear(3, 8), ["observation"], ["hidden"])
    >>> critic = ValueOperator(MLP(10, 1), ["hidden", "action"])
    >>> both = ActorCriticOperator(common, Actor(nn.Linear(8, 2), ["hidden"]), critic)
    >>> both.get_value_operator().in_keys, both.get_critic_operator().in_keys
    (['observation', 'action'], ['observation'])
    """

    def get_critic_operator(self) -> TensorDictSequential:
        """The value of the policy's own action. `get_value_operator` values a given one."""
        return TensorDictSequential(*self.module)


class ActorCriticWrapper(Chain):
    """A policy and then a critic, which share nothing.

    >>> from torch import nn
    >>> from canter.modules import Actor, ActorCriticWrapper, ValueOperator
    >>> ActorCriticWrapper(Actor(nn.Linear(3, 2)), ValueOperator(nn.Linear(3, 1))).out_keys
    ['action', 'state_value']
    """

    def __init__(
        self, policy_operator: TensorDictModuleBase, value_operator: TensorDictModuleBase
    ) -> None:
        super().__init__(policy_operator, value_operator)

    def get_policy_operator(self) -> TensorDictModuleBase:
        return self.module[0]

    def get_value_operator(self) -> TensorDictModuleBase:
        return self.module[1]


class RandomPolicy:
    """Writes random actions from a spec.

    >>> from tensordict import TensorDict
    >>> from canter.data import Bounded
    >>> from canter.modules import RandomPolicy
    >>> RandomPolicy(Bounded(-1, 1, (2,)))(TensorDict())["action"].shape
    torch.Size([2])
    """

    def __init__(self, action_spec: TensorSpec, action_key: Key = "action") -> None:
        self.action_spec, self.action_key = action_spec, as_key(action_key)

    def __call__(self, tensordict: TensorDictBase) -> TensorDictBase:
        if isinstance(self.action_spec, Composite):
            return tensordict.update(self.action_spec.rand())
        return tensordict.set(self.action_key, self.action_spec.rand())
