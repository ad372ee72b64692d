"""Proximal policy optimisation (Schulman et al. 2017)."""

import dataclasses
import math
import warnings
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from canter._keys import Key, as_path, sibling, unchecked
from canter.data.specs.base import Device
from canter.modules import _sampling
from canter.modules._sampling import required
from canter.modules.actors import with_distribution
from canter.objectives._base import real_rows, standardize
from canter.objectives.common import (
    DISTANCES,
    LossModule,
    ValueEstimators,
    distance,
    one_of,
    shaped,
)
from canter.objectives.value import TD0Estimator


def clipped_surrogate(log_ratio: Tensor, advantage: Tensor, epsilon: Tensor) -> Tensor:
    """The pessimistic policy loss, one term for each step (eq. 7)."""
    # Clamped before the exponential, whose overflow would give a clipped step a NaN gradient.
    low, high = (-epsilon.clamp(max=1)).log1p(), epsilon.log1p()
    kept = torch.where(advantage >= 0, log_ratio.clamp(max=high), log_ratio.clamp(min=low))
    return -kept.exp() * advantage


def clipped_value_loss(
    value: Tensor, old: Tensor, target: Tensor, limit: Tensor, kind: str
) -> Tensor:
    """The worse of the losses of the new value, and of one kept within `limit` of the old."""
    kept = old + (value - old).clamp(-limit, limit)
    return torch.maximum(distance(value - target, kind), distance(kept - target, kind))


class ClipPPOLoss(LossModule):
    """PPO's clipped objective, with a critic loss and an entropy bonus.

    The batch needs the `"action_log_prob"` that the actor wrote during collection. If it has no
    `"advantage"`, the loss estimates one, so its steps must then be in order. `"td_error"` is
    added to it. A boolean `"mask"` beside a nested action marks the agents that took part.

    `clip_value` limits the change of the critic's value: to that number, or to `clip_epsilon` if
    it is True. Assign to `clip_epsilon` or `entropy_coeff` to change them during a run.

    >>> from tensordict.nn import TensorDictModule
    >>> from torch import nn
    >>> from canter.envs import GymEnv
    >>> from canter.modules import OneHotCategorical, ProbabilisticActor, ValueOperator
    >>> from canter.objectives import ClipPPOLoss
    >>> net = TensorDictModule(nn.Linear(4, 2), ["observation"], ["logits"])
    >>> actor = ProbabilisticActor(
    ...     net, ["logits"], distribution_class=OneHotCategorical, return_log_prob=True
    ... )
    >>> loss = ClipPPOLoss(actor, ValueOperator(nn.Linear(4, 1)))
    >>> out = loss(GymEnv("CartPole-v1").rollout(5, actor))
    >>> [name for name in out.keys() if name.startswith("loss")]
    ['loss_objective', 'loss_entropy', 'loss_critic']
    """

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

    default_value_estimator = ValueEstimators.GAE
    clip_epsilon: Tensor
    entropy_coeff: Tensor
    critic_coeff: Tensor

    def __init__(
        self,
        actor_network: Any,
        critic_network: Any,
        *,
        clip_epsilon: float = 0.2,
        entropy_bonus: bool = True,
        samples_mc_entropy: int = 1,
        entropy_coeff: float = 0.01,
        critic_coeff: float = 1.0,
        loss_critic_type: str = "smooth_l1",
        normalize_advantage: bool = False,
        normalize_advantage_exclude_dims: tuple[int, ...] = (),
        reduction: str | None = None,
        clip_value: bool | float | None = None,
        device: Device = None,
    ) -> None:
        super().__init__(reduction=reduction)
        actor_network = with_distribution(actor_network)
        if critic_network is None:
            raise TypeError("PPO needs a critic; to leave it untrained, give critic_coeff=0")
        if not hasattr(actor_network, "get_dist"):
            raise TypeError("PPO needs a stochastic policy, such as a ProbabilisticActor")
        self.actor_network, self.critic_network = actor_network, critic_network
        self.entropy_bonus, self.samples_mc_entropy = entropy_bonus, samples_mc_entropy
        self.loss_critic_type = one_of("loss_critic_type", loss_critic_type, DISTANCES)
        self.normalize_advantage = normalize_advantage
        self.normalize_advantage_exclude_dims = tuple(normalize_advantage_exclude_dims)
        self._setting("clip_epsilon", clip_epsilon, 0, math.inf)
        self._setting("entropy_coeff", entropy_coeff, -math.inf, math.inf)
        self._setting("critic_coeff", critic_coeff, 0, math.inf)
        self.clip_value: Any
        if clip_value is None or isinstance(clip_value, bool):
            self.clip_value = clip_value or None
        else:
            self._setting("clip_value", clip_value, 0, math.inf)
        self._actions = list(actor_network.dist_sample_keys)
        self._log_probs = list(actor_network.log_prob_keys)
        made = set(actor_network.out_keys) - set(actor_network.in_keys)
        self._critic_is_a_head = bool(made & set(critic_network.in_keys))
        self.to(device or next((p.device for p in self.parameters()), None))

    def forward(self, tensordict: TensorDictBase) -> TensorDict:
        batch = self._prepared(tensordict)
        for_critic = batch if self._critic_is_a_head else batch.copy()  # the actor writes in it
        heads, present = self._heads(batch), self._present(batch)
        log_ratio = self._log_ratio(heads, batch)
        out = {"loss_objective": self._objective(log_ratio, batch)}
        if self.entropy_bonus:
            entropy = self._entropy(heads)
            out["loss_entropy"] = -self.entropy_coeff * self.reduce(entropy, batch, present)
            out["entropy"] = self._average(entropy, batch, present)
        out["loss_critic"], error, target = self._critic(for_critic)

        def mean(x: Tensor) -> Tensor:
            return self._average(x, batch, present if x.ndim > batch.ndim else None)

        with torch.no_grad():
            ratio = log_ratio.exp()
            out["clip_fraction"] = mean(((ratio - 1).abs() > self.clip_epsilon).to(ratio.dtype))
            out["kl_approx"] = -mean(log_ratio)
            out["ESS"] = mean(ratio).square() / mean(ratio.square())
            unexplained, total = (mean((x - mean(x)).square()) for x in (error, target))
            out["explained_variance"] = 1 - unexplained / total.clamp(min=1e-12)
            td_error = _per_row(error.abs(), batch)
        tensordict.set(self.tensor_keys.priority, td_error)
        return unchecked(out, torch.Size())

    def loss_objective(self, tensordict: TensorDictBase) -> Tensor:
        batch = self._prepared(tensordict)
        return self._objective(self._log_ratio(self._heads(batch), batch), batch)

    def loss_entropy(self, tensordict: TensorDictBase) -> Tensor:
        batch = self.fill_padding(tensordict)
        entropy = self._entropy(self._heads(batch))
        return -self.entropy_coeff * self.reduce(entropy, batch, self._present(batch))

    def loss_critic(self, tensordict: TensorDictBase) -> Tensor:
        batch = self._prepared(tensordict, self.tensor_keys.value_target)
        if self._critic_is_a_head:
            self._heads(batch)
        return self._critic(batch)[0]

    def _in_order(self, batch: TensorDictBase, needed: Key | None = None) -> TensorDictBase:
        if batch.get(needed or self.tensor_keys.advantage, None) is not None:
            return batch
        if self._critic_is_a_head and self.value_estimator.value_network is self.critic_network:
            raise KeyError(
                "the batch has no advantage, and the critic is only a head on the actor's network: "
                "first run GAE with the whole value operator"
            )
        in_order = "time" in batch.names or isinstance(self.value_estimator, TD0Estimator)
        if not in_order and not torch.compiler.is_compiling():
            warnings.warn(
                'the batch has no advantage and no dimension named "time", so its rows are taken '
                "for consecutive steps; estimate advantages before shuffling",
                stacklevel=4,
            )
        return self.value_estimator(batch.copy())

    def _prepared(self, tensordict: TensorDictBase, needed: Key | None = None) -> TensorDictBase:
        return self.fill_padding(self._in_order(tensordict, needed))

    def _heads(self, batch: TensorDictBase) -> dict[Key, Any]:
        keys = self._actions
        if len(keys) == 1 and self.tensor_keys.action is not None:
            keys = [self.tensor_keys.action]
        return _sampling.heads(self.actor_network.get_dist(batch), keys)

    def _present(self, batch: TensorDictBase) -> Tensor | None:
        action = self._actions[0]
        agents = self._agents(batch)
        mask = batch.get(sibling(action, "mask"), None) if agents else None
        # With more dimensions it is a mask of actions.
        return mask if mask is not None and mask.shape == batch.shape + agents else None

    def _agents(self, batch: TensorDictBase) -> torch.Size:
        """The dimensions that the actions' group has beyond the batch's."""
        group = as_path(self._actions[0])[:-1]
        return batch.get(group).batch_size[batch.ndim :] if group else torch.Size()

    def _log_ratio(self, heads: dict[Key, Any], batch: TensorDictBase) -> Tensor:
        total: Any = None
        for (key, head), old_key in zip(heads.items(), self._log_probs, strict=True):
            if len(heads) == 1:
                old_key = self.tensor_keys.sample_log_prob or old_key
            if (old := batch.get(old_key, None)) is None:
                raise KeyError(f"the batch has no {old_key!r}: give the actor return_log_prob=True")
            new = _sampling.log_prob(head, batch, key)
            change = new - shaped(old.detach(), new.shape, old_key)
            total = change if total is None else total + shaped(change, total.shape, old_key)
        return total

    def _objective(self, log_ratio: Tensor, batch: TensorDictBase) -> Tensor:
        key, present = self.tensor_keys.advantage, self._present(batch)
        advantage = required(batch, key).detach()
        agents = self._agents(batch)
        if agents and advantage.shape in (batch.shape, (*batch.shape, 1)):  # one for the team
            advantage = advantage.reshape(*batch.shape, *[1] * len(agents)).expand(
                batch.shape + agents
            )
        if (
            log_ratio.shape[: advantage.ndim - 1] == advantage.shape[:-1]
            and log_ratio.numel() > advantage.numel()
        ):
            raise ValueError(
                f"an action has {log_ratio.shape[-1]} log-probabilities, but one advantage; "
                "use a distribution over whole actions, such as IndependentNormal"
            )
        advantage = shaped(advantage, log_ratio.shape, key)
        if self.normalize_advantage:
            real = real_rows(batch)
            if present is not None:
                present = shaped(present, log_ratio.shape, "mask")
                real = (
                    present
                    if real is None
                    else present & real.reshape(*real.shape, *[1] * len(agents))
                )
            keep = self.normalize_advantage_exclude_dims
            advantage = standardize(advantage.unsqueeze(-1), real, keep).squeeze(-1)
        return self.reduce(
            clipped_surrogate(log_ratio, advantage, self.clip_epsilon), batch, present
        )

    def _entropy(self, heads: dict[Key, Any]) -> Tensor:
        first, *rest = (_sampling.entropy(head, self.samples_mc_entropy) for head in heads.values())
        return sum(rest, first)

    def _critic(self, batch: TensorDictBase) -> tuple[Tensor, Tensor, Tensor]:
        """The term, the errors and the targets."""
        keys = self.tensor_keys
        old = None if self.clip_value is None else required(batch, keys.value).detach()
        value = required(self.critic_network(batch), keys.value)
        target = shaped(required(batch, keys.value_target).detach(), value.shape, keys.value_target)
        error = value - target
        if old is None:
            loss = distance(error, self.loss_critic_type)
        else:
            limit = self.clip_epsilon if self.clip_value is True else self.clip_value
            old = shaped(old, value.shape, keys.value)
            loss = clipped_value_loss(value, old, target, limit, self.loss_critic_type)
        present = self._present(batch) if value.ndim > batch.ndim + 1 else None
        return self.critic_coeff * self.reduce(loss, batch, present), error.detach(), target


def _per_row(values: Tensor, batch: TensorDictBase) -> Tensor:
    rows = values.reshape(*batch.shape, -1).mean(-1)
    return rows if (real := real_rows(batch)) is None else rows.where(real, 0)
