"""What the losses share that reward entropy, at a temperature alpha that they learn."""

import math
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torch.distributions import Distribution

from canter._errors import UsageError
from canter._keys import Key
from canter.data import Composite
from canter.data.specs.base import TensorSpec
from canter.modules import _sampling
from canter.modules.actors import action_spec_of
from canter.modules.distributions import TanhNormal
from canter.objectives._base import stochastic
from canter.objectives._equations import (
    soft_value,
    temperature_loss,
)
from canter.objectives._networks import Critics, Network, distribution
from canter.objectives._off_policy import OffPolicyLoss, Term, column


def draw(dist: Any, *shape: int) -> tuple[Tensor, Tensor]:
    """An action that gradients pass through, and its log-probability."""
    if isinstance(dist, TanhNormal):
        pre_tanh = dist.base_dist.rsample(shape)
        return dist.squash(pre_tanh), dist.log_prob_pre_tanh(pre_tanh)
    if not dist.has_rsample:
        raise TypeError(
            f"no gradient passes through draws from a {type(dist).__name__}; "
            "for discrete actions, use DiscreteSACLoss"
        )
    action = dist.rsample(shape)
    return action, dist.log_prob(action)


def skip_draw(dist: Distribution, *shape: int) -> None:
    """Use up the noise of a draw. A term then gets the same noise alone as it does in `forward`."""
    (dist.base_dist if isinstance(dist, TanhNormal) else dist).sample(shape)


def _size(spec: TensorSpec, key: Key) -> int:
    """The numbers in one action. The dimensions of a Composite are those of envs and agents."""
    group = spec
    if isinstance(spec, Composite) and key in spec and not isinstance(key, str):
        group = spec[key[:-1]]
    lead = group.ndim if isinstance(group, Composite) else 0
    return action_spec_of(spec, key).shape[lead:].numel()


class SoftLoss(OffPolicyLoss):
    """The temperature, with the terms of SAC's actor and of alpha."""

    log_alpha: Tensor
    target_entropy: Tensor

    def _set_networks(
        self, actor: Network, critics: Critics, count: int, separate_losses: bool
    ) -> None:
        actor = stochastic(actor, type(self).__name__)
        if len(actor.dist_sample_keys) != 1:
            raise UsageError(
                f"{type(self).__name__} takes one action, not {actor.dist_sample_keys}"
            )
        super()._set_networks(actor, critics, count, separate_losses)
        self.set_keys(action=actor.dist_sample_keys[0])

    def _set_alpha(self, start: float, low: float | None, high: float | None, fixed: bool) -> None:
        if not (0 <= start < math.inf if fixed else 0 < start < math.inf):
            raise UsageError(f"alpha_init must be above 0, or 0 with fixed_alpha; got {start}")
        if not 0 <= (low or 0) <= start <= (math.inf if high is None else high):
            raise UsageError(f"need min_alpha <= alpha_init <= max_alpha: {low}, {start}, {high}")
        self._limits = [math.log(x) if x else None for x in (low, high)]
        self.fixed_alpha, log_alpha = fixed, torch.tensor(float(start)).log()
        if fixed:
            self.register_buffer("log_alpha", log_alpha)
        else:
            self.log_alpha = nn.Parameter(log_alpha)

    def _set_target_entropy(self, target: float | str, spec: Any) -> None:
        """By default, minus the number of dimensions of an action."""
        spec = getattr(self.actor_network, "spec", None) if spec is None else spec
        if isinstance(target, str) and (
            target != "auto" or (spec is None and not self.fixed_alpha)
        ):
            raise UsageError('target_entropy must be a number, or "auto" with an action_spec')
        self._action_size = None
        if target == "auto" and spec is not None:
            self._action_size = _size(spec, self.tensor_keys.action)
        target = -(self._action_size or 0) if target == "auto" else target
        self._setting("target_entropy", float(target), -math.inf, math.inf)

    @property
    def alpha(self) -> Tensor:
        """The temperature, without a gradient."""
        return self._bounded_log_alpha().detach().exp()

    def _bounded_log_alpha(self) -> Tensor:
        if self._limits != [None, None] and not self.fixed_alpha:
            with torch.no_grad():  # in place, or it would wind up beyond the limit
                self.log_alpha.clamp_(*self._limits)
        return self.log_alpha

    def _dist(self, actor: Network, batch: TensorDictBase) -> Distribution:
        dist, keys = distribution(actor, batch)[0], actor.dist_sample_keys
        return _sampling.heads(dist, keys)[keys[0]]

    def _policy(self, dist: Distribution, batch: TensorDictBase) -> tuple[Tensor, Tensor]:
        """A draw for each row, and its log-probability as a column."""
        action, log_prob = draw(dist)
        size = action.numel() // log_prob.numel()
        if self._action_size not in (None, size) and not self.fixed_alpha:
            raise ValueError(
                f"action_spec has {self._action_size} dimensions, but each log-probability is of "
                f"{size}: give the spec of one action, or a target_entropy"
            )
        return action, column(log_prob, batch.ndim)

    def _temperature(
        self, log_prob: Tensor, batch: TensorDictBase, target: Tensor | None = None
    ) -> Tensor:
        log_alpha = self._bounded_log_alpha()
        if self.fixed_alpha:  # there is nothing to learn, and its logarithm may be infinite
            log_alpha = torch.zeros_like(log_alpha)
        target = self.target_entropy if target is None else target
        return self._term(temperature_loss(log_alpha, log_prob, target), batch)

    def loss_alpha(self, tensordict: TensorDictBase) -> Tensor:
        batch = self._filled(tensordict)
        with torch.no_grad():
            _, log_prob = self._policy(self._dist(self.actor_network, batch), batch)
        return self._temperature(log_prob, batch)

    def loss_actor(self, tensordict: TensorDictBase) -> Tensor:
        return self._actor_alone(self._filled(tensordict))[0]

    def actor_loss(self, tensordict: TensorDictBase) -> Term:
        """`loss_actor`, and in a dict the `"log_prob"` that `alpha_loss` takes."""
        term, log_prob = self._actor_alone(self._filled(tensordict))
        return term, {"log_prob": log_prob.detach().squeeze(-1)}

    def alpha_loss(self, log_prob: Tensor, tensordict: TensorDictBase | None = None) -> Any:
        """`loss_alpha` for these log-probabilities. Give their batch too if it has padding."""
        rows = TensorDict(batch_size=log_prob.shape) if tensordict is None else tensordict
        return self._temperature(log_prob, rows)

    def _actor_alone(self, batch: TensorDictBase) -> tuple[Tensor, Tensor]:
        """The actor's term, and the log-probabilities of its draws as a column."""
        action, log_prob = self._policy(self._dist(self.actor_network, batch), batch)
        return self._actor(action, log_prob, batch), log_prob

    def _actor(self, action: Tensor, log_prob: Tensor, batch: TensorDictBase) -> Tensor:
        """Minus the soft value, by the lowest critic (eq. 9)."""
        q = self._q(self.qvalue_network, batch, action, stop_gradient=True)
        return self._term(-soft_value(q.amin(0), log_prob, self.alpha), batch)
