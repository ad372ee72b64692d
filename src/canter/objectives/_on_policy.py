"""What the policy-gradient losses share: advantages, a critic and an entropy bonus."""

import dataclasses
import math
from typing import Any, NamedTuple

from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from canter._keys import Key, align
from canter.modules import _sampling
from canter.modules._sampling import required
from canter.objectives._base import joint_log_prob, real_rows, shaped, standardize, stochastic
from canter.objectives._equations import (
    clipped_value_loss,
    distance,
    policy_gradient,
)
from canter.objectives._networks import (
    Network,
    checked,
    distribution,
    output,
    run,
    shared_steps,
    steps,
)
from canter.objectives.common import DISTANCES, LossModule, ValueEstimators, one_of
from canter.objectives.value import TD0Estimator

Heads = dict[Key, Any]  # the distribution of each action
Entries = dict[str, Tensor]


class Encoded(NamedTuple):
    """A batch after the critic's first `steps`, which the actor has run already."""

    batch: TensorDictBase
    steps: int = 0


class OnPolicyLoss(LossModule):
    """An actor, and a critic as its baseline."""

    @dataclasses.dataclass
    class _AcceptedKeys:
        advantage: Key = "advantage"
        value_target: Key = "value_target"
        value: Key = "state_value"
        sample_log_prob: Key | None = None  # by default, the key that the actor writes
        action: Key | None = None  # likewise
        reward: Key = "reward"
        done: Key = "done"
        terminated: Key = "terminated"
        priority: Key = "td_error"
        priority_weight: Key = "priority_weight"

    default_value_estimator = ValueEstimators.GAE
    normalize_advantage = False
    normalize_advantage_exclude_dims: tuple[int, ...] = ()
    clip_value: Any

    def __init__(
        self,
        actor: Network,
        critic: Network,
        loss_critic_type: str,
        separate_losses: bool,
        reduction: str | None,
        clip_value: bool | float | None,
    ) -> None:
        super().__init__(reduction=reduction)
        self.actor_network = actor = stochastic(actor, type(self).__name__)
        self.critic_network = None if critic is None else checked(critic, "critic_network")
        self.loss_critic_type = one_of("loss_critic_type", loss_critic_type, DISTANCES)
        if clip_value is True:
            raise TypeError("clip_value must be a number; only ClipPPOLoss takes True")
        if clip_value is None or clip_value is False:
            self.clip_value = None
        else:
            self._setting("clip_value", clip_value, 0, math.inf)
        self._actions, self._log_probs = list(actor.dist_sample_keys), list(actor.log_prob_keys)
        made = set(actor.out_keys) - set(actor.in_keys)
        self._from_actor = [] if critic is None else [k for k in critic.in_keys if k in made]
        self.separate_losses = separate_losses

    @property
    def _action(self) -> Key:
        return (len(self._actions) == 1 and self.tensor_keys.action) or self._actions[0]

    def _in_order(self, batch: TensorDictBase, needed: Key | None = None) -> TensorDictBase:
        if batch.get(needed or self.tensor_keys.advantage, None) is not None:
            return batch
        if self._from_actor and self.value_estimator.value_network is self.critic_network:
            raise KeyError(
                "the batch has no advantage, and the critic is only a head on the actor's network: "
                "first run GAE with the whole value operator"
            )
        if "time" not in batch.names and not isinstance(self.value_estimator, TD0Estimator):
            self.value_estimator._require_order(batch)
        return self._estimated(batch.copy())

    def _estimated(self, batch: TensorDictBase) -> TensorDictBase:
        old = batch.get(self.tensor_keys.value, None)
        batch = self.value_estimator(batch)
        return batch if old is None else batch.set(self.tensor_keys.value, old)  # for `clip_value`

    def _prepared(self, tensordict: TensorDictBase, needed: Key | None = None) -> TensorDictBase:
        return self._filled(self._in_order(tensordict, needed))

    def _heads(self, batch: TensorDictBase) -> tuple[Heads, Encoded]:
        """The distributions, and as much of the actor's work as the critic can use."""
        actor, critic = self.actor_network, self.critic_network
        shares = critic is not None and not self.separate_losses
        count = (
            shared_steps([actor, critic])
            if shares and type(steps(actor)[-1]) is _sampling.Sampler
            else 0
        )
        start = Encoded(run(steps(actor)[:count], batch) if count else batch, count)
        dist, end = distribution(actor, *start)
        if made := {key: required(end, key) for key in self._from_actor}:  # it is only a head
            given = {key: x.detach() if self.separate_losses else x for key, x in made.items()}
            start = Encoded(run([], batch, given))
        return _sampling.heads(dist, [self._action, *self._actions[1:]]), start

    def _policy_gradient(self, heads: Heads, batch: TensorDictBase) -> Tensor:
        """The term -A log pi(a | s)."""
        log_prob = joint_log_prob(heads, batch)
        return self._term(policy_gradient(log_prob, self._advantage(log_prob, batch)), batch)

    def _advantage(self, log_prob: Tensor, batch: TensorDictBase) -> Tensor:
        """The advantage of each action, in the shape of `log_prob`."""
        key, agents = self.tensor_keys.advantage, self._agents(batch)
        advantage = required(batch, key).detach()
        if agents and advantage.shape in (batch.shape, (*batch.shape, 1)):  # one for the team
            advantage = advantage.reshape(*batch.shape, *[1] * len(agents))
            advantage = advantage.expand(batch.shape + agents)
        if (
            log_prob.shape[: advantage.ndim - 1] == advantage.shape[:-1]
            and log_prob.numel() > advantage.numel()
        ):
            raise ValueError(
                f"an action has {log_prob.shape[-1]} log-probabilities, but one advantage; "
                "use a distribution over whole actions, such as IndependentNormal"
            )
        advantage = shaped(advantage, log_prob.shape, key)
        if not self.normalize_advantage:
            return advantage
        real = real_rows(batch)
        if (present := self._present(batch, advantage)) is not None:
            real = present if real is None else present & align(real, present)
        keep = self.normalize_advantage_exclude_dims
        return standardize(advantage.unsqueeze(-1), real, keep).squeeze(-1)

    def _critic_alone(self, tensordict: TensorDictBase) -> Tensor:
        batch = self._prepared(tensordict, self.tensor_keys.value_target)
        return self._critic(batch, self._heads(batch)[1] if self._from_actor else Encoded(batch))[0]

    def _critic(
        self, batch: TensorDictBase, start: Encoded, out: TensorDictBase | None = None
    ) -> tuple[Tensor, Entries]:
        """The term. Given `out`, also its diagnostics, and the priority is written there."""
        keys, kind, critic = self.tensor_keys, self.loss_critic_type, self.critic_network
        end = run(steps(critic)[start.steps :], start.batch, stop_gradient=self._actors_only)
        value = output(critic, end, keys.value)
        target = shaped(required(batch, keys.value_target).detach(), value.shape, keys.value_target)
        error, metrics = value - target, {}
        if self.clip_value is None:
            loss = distance(error, kind)
        else:
            limit = self.clip_epsilon if self.clip_value is True else self.clip_value
            old = shaped(required(batch, keys.value).detach(), value.shape, keys.value)
            loss = clipped_value_loss(value, old, target, limit, kind)
            if out is not None:
                clipped = ((value.detach() - old).abs() > limit).to(value.dtype)
                metrics["value_clip_fraction"] = self._average(clipped, batch)
        if out is not None:
            out.set(keys.priority, self._per_row(error.detach().abs(), batch))
            metrics |= self._fit(error.detach(), target, batch)
        return self._term(loss, batch), metrics

    def _fit(self, error: Tensor, target: Tensor, batch: TensorDictBase) -> Entries:
        """More diagnostics of the critic."""
        return {}


class ActorCriticLoss(OnPolicyLoss):
    """`loss_objective`, which each algorithm defines, with `loss_entropy` and `loss_critic`."""

    entropy_coeff: Tensor
    critic_coeff: Tensor

    def _set_weights(self, bonus: bool, samples: int, entropy: float, critic: float) -> None:
        if self.critic_network is None:
            raise TypeError(
                f"{type(self).__name__} needs a critic; to leave it untrained, give critic_coeff=0"
            )
        self.entropy_bonus, self.samples_mc_entropy = bonus, samples
        self._setting("entropy_coeff", entropy, -math.inf, math.inf)
        self._setting("critic_coeff", critic, 0, math.inf)

    def forward(self, tensordict: TensorDictBase) -> TensorDict:
        batch = self._prepared(tensordict)
        heads, start = self._heads(batch)
        out: Entries = {}
        metrics: Entries = {}
        out["loss_objective"] = self._objective(heads, batch, metrics)
        if self.entropy_bonus:
            entropy = self._entropy(heads)
            out["loss_entropy"] = -self.entropy_coeff * self._term(entropy, batch)
            out["entropy"] = self._average(entropy, batch)
        term, fit = self._critic(batch, start, tensordict)
        out["loss_critic"] = self.critic_coeff * term
        return self._output(out | metrics | fit, tensordict)

    def loss_objective(self, tensordict: TensorDictBase) -> Tensor:
        batch = self._prepared(tensordict)
        return self._objective(self._heads(batch)[0], batch, None)

    def loss_entropy(self, tensordict: TensorDictBase) -> Tensor:
        batch = self._filled(tensordict)
        return -self.entropy_coeff * self._term(self._entropy(self._heads(batch)[0]), batch)

    def loss_critic(self, tensordict: TensorDictBase) -> Tensor:
        return self.critic_coeff * self._critic_alone(tensordict)

    def _objective(self, heads: Heads, batch: TensorDictBase, metrics: Entries | None) -> Tensor:
        """The actor's term. Its diagnostics go into `metrics`, if that is given."""
        raise NotImplementedError

    def _entropy(self, heads: Heads) -> Tensor:
        first, *rest = (_sampling.entropy(head, self.samples_mc_entropy) for head in heads.values())
        return sum(rest, first)
