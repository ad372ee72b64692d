"""Drawing actions from distributions, and scoring stored ones."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import InteractionType, TensorDictModuleBase, interaction_type
from torch import Tensor
from torch.distributions import Distribution

from canter._keys import Key, as_key, as_keys, as_path, show, suffixed
from canter._trees import GivenOptions
from canter.modules.distributions import Categorical, IndependentNormal, TanhNormal, gaussian_kl

PRE_TANH, LOG_PROB = "_pre_tanh", "_log_prob"


class Sampler(TensorDictModuleBase):
    """Builds a distribution from entries of a TensorDict, and writes a draw from it.

    A distribution with a `dists` mapping, such as tensordict's `CompositeDistribution`, has one
    head for each action.
    """

    def __init__(
        self,
        in_keys: Key | Sequence[Key] | Mapping[str, Key],
        action_keys: Sequence[Key],
        distribution_class: Callable[..., Distribution],
        distribution_kwargs: GivenOptions,
        default_interaction_type: InteractionType,
        return_log_prob: bool,
        log_prob_key: Key | None,
    ) -> None:
        super().__init__()
        if not isinstance(in_keys, Mapping):
            in_keys = {as_path(key)[-1]: key for key in as_keys(in_keys)}
        if log_prob_key is not None and len(action_keys) > 1:
            raise ValueError("with several actions, each has a log-probability key of its own")
        self.arguments = {name: as_key(key) for name, key in in_keys.items()}
        is_torchs = distribution_class is torch.distributions.Categorical
        self.distribution_class = Categorical if is_torchs else distribution_class
        self.distribution_kwargs = dict(distribution_kwargs)
        self.default_interaction_type = InteractionType(default_interaction_type)
        self.return_log_prob = return_log_prob
        self.dist_sample_keys = as_keys(action_keys)
        self.log_prob_keys = [as_key(log_prob_key or suffixed(k, LOG_PROB)) for k in action_keys]
        squashed = isinstance(distribution_class, type) and issubclass(
            distribution_class, TanhNormal
        )
        if squashed:  # the distribution cannot afford to check tensors each time
            low, high = distribution_kwargs.get("low", -1), distribution_kwargs.get("high", 1)
            width = torch.as_tensor(high) - torch.as_tensor(low)
            if not (width.isfinite() & (width > 0)).all():
                raise ValueError(f"TanhNormal needs finite bounds with low < high: {low}, {high}")
        self.within = None  # a spec to project actions into
        self.in_keys = list(self.arguments.values())
        self.out_keys = [
            *self.dist_sample_keys,
            *(suffixed(key, PRE_TANH) for key in action_keys if squashed),
            *(self.log_prob_keys if return_log_prob else ()),
        ]

    @property
    def is_stateless(self) -> bool:
        """Whether the entries that it reads settle the distribution, with no weight of its own."""
        trained = any(getattr(x, "requires_grad", False) for x in self.distribution_kwargs.values())
        return isinstance(self.distribution_class, type) and not trained

    def get_dist(self, tensordict: TensorDictBase, detach: bool = False) -> Distribution:
        arguments = {name: required(tensordict, key) for name, key in self.arguments.items()}
        if detach:
            arguments = {name: value.detach() for name, value in arguments.items()}
        return self.distribution_class(**arguments, **self.distribution_kwargs)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        mode = interaction_type() or self.default_interaction_type
        found = heads(self.get_dist(tensordict), self.dist_sample_keys)
        for (key, dist), log_prob_key in zip(found.items(), self.log_prob_keys, strict=True):
            if isinstance(dist, TanhNormal):
                pre_tanh = _draw(dist.base_dist, mode)
                tensordict.set(suffixed(key, PRE_TANH), pre_tanh).set(key, dist.squash(pre_tanh))
                if self.return_log_prob:
                    tensordict.set(log_prob_key, dist.log_prob_pre_tanh(pre_tanh))
            else:
                tensordict.set(key, action := _draw(dist, mode))
                if self.return_log_prob:
                    tensordict.set(log_prob_key, dist.log_prob(action))
        return (
            tensordict
            if self.within is None
            else tensordict.update(self.within.project(tensordict))
        )


def heads(dist: Distribution, keys: Sequence[Key]) -> dict[Key, Any]:
    """The distribution of each action."""
    if not hasattr(dist, "dists"):
        return {keys[0]: dist}
    found = {as_key(key): head for key, head in dist.dists.items()}
    if found.keys() != set(keys):
        raise KeyError(f"the distribution is over {list(found)}, but the actor's keys are {keys}")
    return {key: found[key] for key in keys}


def _draw(dist: Distribution, mode: InteractionType) -> Tensor:
    if mode is InteractionType.RANDOM:
        return dist.rsample() if dist.has_rsample else dist.sample()
    if mode is InteractionType.DETERMINISTIC:
        for name in ("deterministic_sample", "mode"):
            if (value := getattr(dist, name, None)) is not None:
                return value
    if isinstance(dist, torch.distributions.Categorical) and mode is not InteractionType.MODE:
        raise ValueError(f"a categorical action has no {mode.value}: use DETERMINISTIC")
    symmetric = isinstance(dist, IndependentNormal)
    return getattr(dist, "mean" if symmetric else mode.value)


def log_prob(dist: Any, tensordict: TensorDictBase, key: Key) -> Tensor:
    """The log-probability of the stored action, exact even where tanh has saturated."""
    if isinstance(dist, TanhNormal):
        pre_tanh = tensordict.get(suffixed(key, PRE_TANH), None)
        if pre_tanh is not None:
            return dist.log_prob_pre_tanh(pre_tanh.detach())
    return dist.log_prob(required(tensordict, key).detach())


def entropy(dist: Distribution, samples: int) -> Tensor:
    """The entropy, estimated from `samples` draws if it has no closed form."""
    if isinstance(dist, TanhNormal):
        return -dist.log_prob_pre_tanh(dist.base_dist.rsample((samples,))).mean(0)
    try:
        return dist.entropy()
    except NotImplementedError:
        draw = dist.rsample if dist.has_rsample else dist.sample
        return -dist.log_prob(draw((samples,))).mean(0)


def kl(old: Distribution, new: Any, samples: int) -> Tensor:
    """KL(old, new), estimated from `samples` draws if it has no closed form."""
    if isinstance(old, TanhNormal):  # the same squashing of both changes nothing
        old, new = old.base_dist, new.base_dist
    if isinstance(old, IndependentNormal):
        return gaussian_kl(old, new)
    if isinstance(old, torch.distributions.Categorical):
        possible = old.logits > -math.inf
        return (old.logits.exp() * (old.logits - new.logits).where(possible, 0)).sum(-1)
    try:
        return torch.distributions.kl_divergence(old, new)
    except NotImplementedError:
        action = old.sample((samples,))
        return (old.log_prob(action) - new.log_prob(action)).mean(0)


def required(tensordict: TensorDictBase, key: Key) -> Any:
    if (value := tensordict.get(key, None)) is None:
        present = ", ".join(sorted(map(show, tensordict.keys(True, True))))
        raise KeyError(f"the TensorDict has no {show(key)}; it has {present or 'nothing'}")
    return value
