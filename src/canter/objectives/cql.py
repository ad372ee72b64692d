"""Conservative Q-learning, CQL(H), on top of SAC (Kumar et al. 2020)."""

import math

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torch.distributions import Distribution

from canter._errors import UsageError
from canter._keys import align
from canter.data import Bounded
from canter.data.specs import TensorSpec
from canter.data.specs.base import Device
from canter.modules import _sampling
from canter.modules.actors import action_spec_of, finite_bounds
from canter.objectives._base import shaped
from canter.objectives._equations import (
    conservative_gap,
    soft_value,
)
from canter.objectives._networks import Critics, Network, repeated
from canter.objectives._off_policy import Errors, Term
from canter.objectives._soft import SoftLoss, draw, skip_draw

_MAX_LOG_ALPHA_PRIME = math.log(1e6)


class CQLLoss(SoftLoss):
    """SAC's terms for two critics, and `loss_cql`, which lowers Q on actions outside the data.

    Those are `num_random` each from the policy at this step and the next, and uniform within the
    bounds of `action_spec`, or else of the distribution, or else -1 and 1. `with_lagrange` adds
    `loss_alpha_prime`, which learns the penalty's weight so that it stays near `lagrange_thresh`.

    `loss_actor_bc` imitates the data. It is meant in place of `loss_actor` in the first updates,
    so `Learner` leaves it out unless a `Phase` names it. The largest squared error is added to the
    batch as `"td_error"`.

    >>> from tensordict.nn import TensorDictModule
    >>> from torch import nn
    >>> from canter.envs import GymEnv
    >>> from canter.modules import MLP, NormalParamExtractor, ProbabilisticActor
    >>> from canter.modules import TanhNormal, ValueOperator
    >>> from canter.objectives import CQLLoss
    >>> net = nn.Sequential(MLP(3, 2), NormalParamExtractor())
    >>> net = TensorDictModule(net, ["observation"], ["loc", "scale"])
    >>> actor = ProbabilisticActor(net, ["loc", "scale"], distribution_class=TanhNormal)
    >>> critic = ValueOperator(MLP(4, 1), ["observation", "action"])
    >>> out = CQLLoss(actor, critic, target_entropy=-1)(GymEnv("Pendulum-v1").rollout(5))
    >>> (out["loss_qvalue"] + out["loss_cql"]).backward()
    """

    _spare_terms = ("loss_actor_bc",)
    temperature: Tensor
    min_q_weight: Tensor
    lagrange_thresh: Tensor
    _bounds: Tensor | None

    def __init__(
        self,
        actor_network: Network,
        qvalue_network: Critics,
        *,
        loss_function: str = "smooth_l1",
        alpha_init: float = 1.0,
        min_alpha: float | None = None,
        max_alpha: float | None = None,
        action_spec: TensorSpec | None = None,
        fixed_alpha: bool = False,
        target_entropy: float | str = "auto",
        delay_actor: bool = False,
        delay_qvalue: bool = True,
        temperature: float = 1.0,
        min_q_weight: float = 1.0,
        max_q_backup: bool = False,
        deterministic_backup: bool = True,
        num_random: int = 10,
        with_lagrange: bool = False,
        lagrange_thresh: float = 0.0,
        reduction: str | None = None,
        use_prioritized_weights: bool | str = "auto",
        device: Device = None,
    ) -> None:
        super().__init__(loss_function, reduction, use_prioritized_weights)
        if num_random < 1 or not temperature > 0:
            raise UsageError("num_random must be at least 1, and temperature above 0")
        self._set_networks(actor_network, qvalue_network, 2, separate_losses=False)
        self._set_alpha(alpha_init, min_alpha, max_alpha, fixed_alpha)
        self._set_target_entropy(target_entropy, action_spec)
        self._setting("temperature", temperature, 0, math.inf)
        self._setting("min_q_weight", min_q_weight, 0, math.inf)
        self._setting("lagrange_thresh", lagrange_thresh, -math.inf, math.inf)
        spec = action_spec_of(action_spec, self.tensor_keys.action)
        bounds = finite_bounds(spec) if isinstance(spec, Bounded) else None
        self.register_buffer("_bounds", bounds, persistent=False)
        self.max_q_backup, self.deterministic_backup = max_q_backup, deterministic_backup
        self.num_random, self.with_lagrange = num_random, with_lagrange
        if with_lagrange:
            self.log_alpha_prime = nn.Parameter(torch.zeros(()))
        self.delay_actor, self.delay_qvalue = delay_actor, delay_qvalue
        self._make_targets(actor_network=delay_actor, qvalue_network=delay_qvalue)
        self._finish(device)

    def forward(self, tensordict: TensorDictBase) -> TensorDict:
        batch = self._filled(tensordict)
        dist, next_dist = self._dist(self.actor_network, batch), self._next_dist(batch)
        action, log_prob = self._policy(dist, batch)
        q = self._stored_q(self.qvalue_network, batch)
        out = {
            "loss_actor": self._actor(action, log_prob, batch),
            "loss_actor_bc": self._cloning(dist, log_prob, batch),
            "loss_qvalue": self._critics(q, next_dist, batch, tensordict),
        }
        gap = self._gap(q, dist, next_dist, batch)
        out |= {
            "loss_cql": self._penalty(gap, batch),
            "loss_alpha": self._temperature(log_prob, batch),
        }
        if self.with_lagrange:
            out["loss_alpha_prime"] = self._multiplier(gap, batch)
        out |= {"alpha": self.alpha, "entropy": -self._average(log_prob, batch)}
        return self._output(out, tensordict)

    def loss_actor_bc(self, tensordict: TensorDictBase) -> Tensor:
        batch = self._filled(tensordict)
        dist = self._dist(self.actor_network, batch)
        return self._cloning(dist, self._policy(dist, batch)[1], batch)

    def loss_qvalue(self, tensordict: TensorDictBase) -> Tensor:
        batch = self._filled(tensordict)
        skip_draw(next_dist := self._next_dist(batch))
        return self._critics(
            self._stored_q(self.qvalue_network, batch), next_dist, batch, tensordict
        )

    def loss_cql(self, tensordict: TensorDictBase) -> Tensor:
        batch = self._filled(tensordict)
        return self._penalty(self._gap_alone(batch), batch)

    def loss_alpha_prime(self, tensordict: TensorDictBase) -> Tensor:
        if not self.with_lagrange:
            raise UsageError("loss_alpha_prime needs with_lagrange=True")
        batch = self._filled(tensordict)
        with torch.no_grad():
            gap = self._gap_alone(batch)
        return self._multiplier(gap, batch)

    def actor_loss(self, tensordict: TensorDictBase) -> Term:
        """`loss_actor`, and in a dict the `"_log_prob"` that `alpha_loss` reads."""
        term, metrics = super().actor_loss(tensordict)
        return term, {"_log_prob": metrics["log_prob"]}

    def actor_bc_loss(self, tensordict: TensorDictBase) -> Term:
        """`loss_actor_bc`, and an empty dict."""
        return self.loss_actor_bc(tensordict), {}

    def q_loss(self, tensordict: TensorDictBase) -> Term:
        """`loss_qvalue`, and each critic's `"td_error"` in a dict."""
        batch = self._filled(tensordict)
        skip_draw(next_dist := self._next_dist(batch))
        q = self._stored_q(self.qvalue_network, batch)
        return self._critics(q, next_dist, batch, errors := Errors()), {"td_error": errors.each}

    def cql_loss(self, tensordict: TensorDictBase) -> Term:
        """`loss_cql`, and an empty dict."""
        return self.loss_cql(tensordict), {}

    def alpha_prime_loss(self, tensordict: TensorDictBase) -> Term:
        """`loss_alpha_prime`, and an empty dict."""
        return self.loss_alpha_prime(tensordict), {}

    def alpha_loss(self, tensordict: TensorDictBase | dict[str, Tensor]) -> Term:  # type: ignore[override]
        """`loss_alpha` and an empty dict, from a batch or from the dict of `actor_loss`."""
        if (log_prob := tensordict.get("_log_prob", None)) is None:
            return self.loss_alpha(tensordict), {}
        return super().alpha_loss(
            log_prob, None if isinstance(tensordict, dict) else tensordict
        ), {}

    def _next_dist(self, batch: TensorDictBase) -> Distribution:
        with torch.no_grad(), self._as_targets("actor_network"):
            return self._dist(self._target("actor_network"), self._following(batch))

    def _cloning(self, dist: Distribution, log_prob: Tensor, batch: TensorDictBase) -> Tensor:
        key = self.tensor_keys.action
        taken = shaped(_sampling.log_prob(dist, batch, key), log_prob.shape, key)
        return self._term(self.alpha * log_prob - taken, batch)

    def _critics(
        self, q: Tensor, dist: Distribution, batch: TensorDictBase, out: TensorDictBase | Errors
    ) -> Tensor:
        with torch.no_grad(), self._as_targets("qvalue_network"):
            critics, next_batch = self._target("qvalue_network"), self._following(batch)
            if self.max_q_backup:
                actions, _ = draw(dist, self.num_random)
                next_q = self._q(critics, repeated(next_batch, critics, len(actions)), actions)
                next_q = next_q.amax(1).amin(0)
            else:
                action, log_prob = draw(dist)
                next_q = self._q(critics, next_batch, action).amin(0)
                if not self.deterministic_backup:
                    next_q = soft_value(next_q, log_prob, self.alpha)
            target = self._returns(batch, next_q)
        return self._bellman(q, target, batch, out)

    def _gap_alone(self, batch: TensorDictBase) -> Tensor:
        with torch.no_grad():
            dist, next_dist = self._dist(self.actor_network, batch), self._next_dist(batch)
        skip_draw(dist)
        skip_draw(dist, *[self.num_random] * self.max_q_backup)
        return self._gap(self._stored_q(self.qvalue_network, batch), dist, next_dist, batch)

    def _gap(
        self, q: Tensor, dist: Distribution, next_dist: Distribution, batch: TensorDictBase
    ) -> Tensor:
        """The weighted gap of each critic, beyond the threshold if there is one."""
        with torch.no_grad():
            (action, log_prob), (next_action, next_log_prob) = (
                draw(d, self.num_random) for d in (dist, next_dist)
            )
            known = next_log_prob.isfinite()  # behind a termination, the observation may be NaN
            next_action, next_log_prob = (
                next_action.where(align(known, next_action), action),
                next_log_prob.where(known, log_prob),
            )
            own = (getattr(dist, "low", -1.0), getattr(dist, "high", 1.0))
            low, high = own if self._bounds is None else self._bounds.to(action)
            width = torch.zeros_like(action) + (high - low)
            uniform = low + width * torch.rand_like(action)
            log_uniform = -width.log().reshape(*log_prob.shape, -1).sum(-1)
            actions = torch.cat([uniform, action, next_action])
            log_density = torch.cat([log_uniform, log_prob, next_log_prob])
        critics = self.qvalue_network
        proposed = self._q(critics, repeated(batch, critics, len(actions)), actions)
        log_density = shaped(log_density, proposed.shape[1:], "the action's log-probability")
        gap = self.min_q_weight * conservative_gap(q, proposed, log_density, self.temperature)
        return gap - self.lagrange_thresh if self.with_lagrange else gap

    def _alpha_prime(self) -> Tensor:
        with torch.no_grad():
            self.log_alpha_prime.clamp_(max=_MAX_LOG_ALPHA_PRIME)
        return self.log_alpha_prime.exp()

    def _penalty(self, gap: Tensor, batch: TensorDictBase) -> Tensor:
        total = gap.sum(0)
        return self._term(
            self._alpha_prime().detach() * total if self.with_lagrange else total, batch
        )

    def _multiplier(self, gap: Tensor, batch: TensorDictBase) -> Tensor:
        return self._term(-self._alpha_prime() * gap.detach().mean(0), batch)
