"""Soft actor-critic for a choice among a few actions (Christodoulou 2019)."""

import dataclasses
import math

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, distributions

from canter._errors import UsageError
from canter._keys import Key
from canter.data.specs import TensorSpec
from canter.data.specs.base import Device
from canter.modules._sampling import required
from canter.modules.actors import action_spec_of
from canter.modules.qvalue import action_space_of
from canter.objectives._ensemble import Ensemble
from canter.objectives._equations import (
    expectation,
    expected_soft_value,
)
from canter.objectives._networks import Critics, Frozen, Network
from canter.objectives._off_policy import Errors, Term, chosen
from canter.objectives._soft import SoftLoss


class DiscreteSACLoss(SoftLoss):
    """SAC with exact means over the actions. The critic writes `"action_value"`, one for each.

    Actions that the actor's distribution masks count for nothing. `target_entropy="auto"` is
    `target_entropy_weight` times the logarithm of the number of actions that are legal in a state.
    The largest absolute error of the critics is added to the batch as `"td_error"`.

    >>> from tensordict.nn import TensorDictModule
    >>> from torch import nn
    >>> from canter.envs import GymEnv
    >>> from canter.modules import OneHotCategorical, ProbabilisticActor
    >>> from canter.objectives import DiscreteSACLoss
    >>> net = TensorDictModule(nn.Linear(4, 2), ["observation"], ["logits"])
    >>> actor = ProbabilisticActor(net, ["logits"], distribution_class=OneHotCategorical)
    >>> critic = TensorDictModule(nn.Linear(4, 2), ["observation"], ["action_value"])
    >>> loss = DiscreteSACLoss(actor, critic, action_space="one_hot", num_actions=2)
    >>> list(loss(GymEnv("CartPole-v1").rollout(5)).keys())
    ['loss_actor', 'loss_qvalue', 'loss_alpha', 'alpha', 'entropy']
    """

    _td_error_power = 1

    @dataclasses.dataclass
    class _AcceptedKeys(SoftLoss._AcceptedKeys):
        action_value: Key = "action_value"

    def __init__(
        self,
        actor_network: Network,
        qvalue_network: Critics,
        *,
        action_space: str | TensorSpec | None = None,
        num_actions: int | None = None,
        num_qvalue_nets: int = 2,
        loss_function: str = "smooth_l1",
        alpha_init: float = 1.0,
        min_alpha: float | None = None,
        max_alpha: float | None = None,
        fixed_alpha: bool = False,
        target_entropy_weight: float = 0.98,
        target_entropy: float | str = "auto",
        delay_qvalue: bool = True,
        separate_losses: bool = False,
        reduction: str | None = None,
        use_prioritized_weights: bool | str = "auto",
        device: Device = None,
    ) -> None:
        super().__init__(loss_function, reduction, use_prioritized_weights)
        self._set_networks(actor_network, qvalue_network, num_qvalue_nets, separate_losses)
        self._set_alpha(alpha_init, min_alpha, max_alpha, fixed_alpha)
        space = getattr(actor_network, "spec", None) if action_space is None else action_space
        space = action_spec_of("one_hot" if space is None else space, self.tensor_keys.action)
        self.action_space, self.delay_qvalue = action_space_of(space), delay_qvalue
        self.num_actions = num_actions or getattr(space, "n", None)
        self._per_state = isinstance(target_entropy, str)
        if isinstance(target_entropy, str):
            if target_entropy != "auto" or not self.num_actions:
                raise UsageError('target_entropy must be a number, or "auto" with num_actions')
            target_entropy = target_entropy_weight * math.log(self.num_actions)
        self._setting("target_entropy", float(target_entropy), 0, math.inf)
        self._make_targets(qvalue_network=delay_qvalue)
        self._finish(device)

    def forward(self, tensordict: TensorDictBase) -> TensorDict:
        batch = self._filled(tensordict)
        log_probs = self._log_probs(batch)
        q = self._values(self.qvalue_network, batch, self._actors_only)
        out = {
            "loss_actor": self._improvement(log_probs, q.detach(), batch),
            "loss_qvalue": self._critics(q, batch, tensordict),
        }
        out["loss_alpha"], entropy = self._entropy_term(log_probs.detach(), batch)
        out |= {"alpha": self.alpha, "entropy": self._average(entropy, batch)}
        return self._output(out, tensordict)

    def _actor_alone(self, batch: TensorDictBase) -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            q = self._values(self.qvalue_network, batch)
        log_probs = self._log_probs(batch)
        return self._improvement(log_probs, q, batch), expectation(log_probs, log_probs)

    def qvalue_loss(self, tensordict: TensorDictBase) -> Term:
        """`loss_qvalue`, and `"td_error"` in a dict."""
        batch = self._filled(tensordict)
        q = self._values(self.qvalue_network, batch, self._actors_only)
        return self._critics(q, batch, errors := Errors()), errors.largest()

    def alpha_loss(self, log_prob: Tensor, tensordict: TensorDictBase | None = None) -> Tensor:
        """`loss_alpha` for these log-probabilities. With masks or padding, give their batch."""
        return super().alpha_loss(log_prob) if tensordict is None else self.loss_alpha(tensordict)

    def loss_qvalue(self, tensordict: TensorDictBase) -> Tensor:
        batch = self._filled(tensordict)
        q = self._values(self.qvalue_network, batch, self._actors_only)
        return self._critics(q, batch, tensordict)

    def loss_alpha(self, tensordict: TensorDictBase) -> Tensor:
        batch = self._filled(tensordict)
        with torch.no_grad():
            log_probs = self._log_probs(batch)
        return self._entropy_term(log_probs, batch)[0]

    def _log_probs(self, batch: TensorDictBase) -> Tensor:
        dist = self._dist(self.actor_network, batch)
        if not isinstance(dist, distributions.Categorical | distributions.OneHotCategorical):
            raise TypeError(
                f"DiscreteSACLoss needs a categorical policy, not a {type(dist).__name__}"
            )
        if self.num_actions not in (None, count := dist.logits.shape[-1]):
            raise ValueError(f"num_actions is {self.num_actions}, but the policy has {count}")
        return dist.logits

    def _values(
        self, critics: Ensemble, batch: TensorDictBase, stop_gradient: Frozen = None
    ) -> Tensor:
        return critics.read(batch, self.tensor_keys.action_value, stop_gradient=stop_gradient)

    def _improvement(self, log_probs: Tensor, q: Tensor, batch: TensorDictBase) -> Tensor:
        return self._term(-expected_soft_value(log_probs, q.amin(0), self.alpha), batch)

    def _critics(self, q: Tensor, batch: TensorDictBase, out: TensorDictBase | Errors) -> Tensor:
        with torch.no_grad(), self._as_targets("actor_network", "qvalue_network"):
            next_batch, key = self._following(batch), self.tensor_keys.action
            next_q = self._values(self._target("qvalue_network"), next_batch).amin(0)
            target = self._returns(
                batch, expected_soft_value(self._log_probs(next_batch), next_q, self.alpha)
            )
        q = chosen(q, required(batch, key), self.action_space, key, members=1)
        return self._bellman(q, target, batch, out)

    def _entropy_term(self, log_probs: Tensor, batch: TensorDictBase) -> tuple[Tensor, Tensor]:
        """The temperature's term, and the entropy of each row."""
        target, count = self.target_entropy, log_probs.shape[-1]
        if self._per_state and count > 1:  # a target out of reach would raise alpha for ever
            legal = (log_probs > -math.inf).sum(-1, keepdim=True).to(log_probs.dtype)
            target = target * legal.log() / math.log(count)
        log_prob = expectation(log_probs, log_probs)
        return self._temperature(log_prob, batch, target), -log_prob
