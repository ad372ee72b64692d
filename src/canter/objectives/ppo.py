"""Proximal policy optimisation (Schulman et al. 2017): plain, clipped and KL-penalised."""

import math
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from canter import _ranks
from canter._errors import UsageError
from canter.data.specs.base import Device
from canter.modules import _sampling, set_recurrent_mode
from canter.objectives._base import shaped
from canter.objectives._equations import (
    adapted_kl_weight,
    clipped_surrogate,
    sampled_kl,
)
from canter.objectives._networks import Network
from canter.objectives._on_policy import ActorCriticLoss, Entries, Heads


class _Proximal(ActorCriticLoss):
    """An objective of the ratio between the present policy and the one that collected."""

    def _set_normalization(self, normalize: bool, exclude_dims: tuple[int, ...]) -> None:
        self.normalize_advantage = normalize
        self.normalize_advantage_exclude_dims = tuple(exclude_dims)

    def _log_ratio(self, heads: Heads, batch: TensorDictBase, metrics: Entries | None) -> Tensor:
        total: Any = None
        for (key, head), old_key in zip(heads.items(), self._log_probs, strict=True):
            if len(heads) == 1:
                old_key = self.tensor_keys.sample_log_prob or old_key
            if (old := batch.get(old_key, None)) is None:
                raise KeyError(f"the batch has no {old_key!r}: give the actor return_log_prob=True")
            new = _sampling.log_prob(head, batch, key)
            change = new - shaped(old.detach(), new.shape, old_key)
            total = change if total is None else total + shaped(change, total.shape, old_key)
        if metrics is not None:
            metrics["kl_approx"] = -self._average(total, batch)
        return total

    def _fit(self, error: Tensor, target: Tensor, batch: TensorDictBase) -> Entries:
        unexplained, total = (
            self._average((x - self._average(x, batch)).square(), batch) for x in (error, target)
        )
        return {"explained_variance": 1 - unexplained / total.clamp(min=1e-12)}


class PPOLoss(_Proximal):
    """The importance-weighted objective with no limit on the step (eq. 6). See `ClipPPOLoss`.

    >>> from tensordict.nn import TensorDictModule
    >>> from torch import nn
    >>> from canter.envs import GymEnv
    >>> from canter.modules import OneHotCategorical, ProbabilisticActor, ValueOperator
    >>> from canter.objectives import PPOLoss
    >>> net = TensorDictModule(nn.Linear(4, 2), ["observation"], ["logits"])
    >>> actor = ProbabilisticActor(
    ...     net, ["logits"], distribution_class=OneHotCategorical, return_log_prob=True
    ... )
    >>> loss = PPOLoss(actor, ValueOperator(nn.Linear(4, 1)))
    >>> loss(GymEnv("CartPole-v1").rollout(5, actor))["loss_objective"].backward()
    """

    def __init__(
        self,
        actor_network: Network,
        critic_network: Network,
        *,
        entropy_bonus: bool = True,
        samples_mc_entropy: int = 1,
        entropy_coeff: float = 0.01,
        critic_coeff: float = 1.0,
        loss_critic_type: str = "smooth_l1",
        normalize_advantage: bool = False,
        normalize_advantage_exclude_dims: tuple[int, ...] = (),
        separate_losses: bool = False,
        reduction: str | None = None,
        clip_value: float | None = None,
        device: Device = None,
    ) -> None:
        super().__init__(
            actor_network, critic_network, loss_critic_type, separate_losses, reduction, clip_value
        )
        self._set_weights(entropy_bonus, samples_mc_entropy, entropy_coeff, critic_coeff)
        self._set_normalization(normalize_advantage, normalize_advantage_exclude_dims)
        self._finish(device)

    def _objective(self, heads: Heads, batch: TensorDictBase, metrics: Entries | None) -> Tensor:
        log_ratio = self._log_ratio(heads, batch, metrics)
        return self._term(-log_ratio.exp() * self._advantage(log_ratio, batch), batch)


class ClipPPOLoss(_Proximal):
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

    clip_epsilon: Tensor

    def __init__(
        self,
        actor_network: Network,
        critic_network: Network,
        *,
        clip_epsilon: float = 0.2,
        entropy_bonus: bool = True,
        samples_mc_entropy: int = 1,
        entropy_coeff: float = 0.01,
        critic_coeff: float = 1.0,
        loss_critic_type: str = "smooth_l1",
        normalize_advantage: bool = False,
        normalize_advantage_exclude_dims: tuple[int, ...] = (),
        separate_losses: bool = False,
        reduction: str | None = None,
        clip_value: bool | float | None = None,
        device: Device = None,
    ) -> None:
        limit = None if clip_value is True else clip_value
        super().__init__(
            actor_network, critic_network, loss_critic_type, separate_losses, reduction, limit
        )
        self._set_weights(entropy_bonus, samples_mc_entropy, entropy_coeff, critic_coeff)
        self._set_normalization(normalize_advantage, normalize_advantage_exclude_dims)
        self._setting("clip_epsilon", clip_epsilon, 0, math.inf)
        if clip_value is True:
            self.clip_value = True
        self._finish(device)

    def _objective(self, heads: Heads, batch: TensorDictBase, metrics: Entries | None) -> Tensor:
        log_ratio = self._log_ratio(heads, batch, metrics)
        if metrics is not None:
            ratio = log_ratio.detach().exp()
            clipped = ((ratio - 1).abs() > self.clip_epsilon).to(ratio.dtype)
            metrics |= self._averages({"clip_fraction": clipped, "mean_ratio": ratio}, batch)
            metrics["ESS"] = metrics["mean_ratio"].square() / self._average(ratio.square(), batch)
            metrics["max_ratio"] = self._largest(ratio, batch)
        advantage = self._advantage(log_ratio, batch)
        return self._term(clipped_surrogate(log_ratio, advantage, self.clip_epsilon), batch)


class KLPENPPOLoss(_Proximal):
    """PPO with `beta` times KL(old policy, new policy) in `loss_objective`, not a clip (eq. 8).

    Each call in training mode then multiplies `beta` by `increment` if `"kl"` was above
    1.5 `dtarg`, and by `decrement` if it was below `dtarg` / 1.5. The divergence is exact if the
    batch still has the distribution's parameters from collection, and is otherwise estimated from
    `"action_log_prob"`. The rest is as in `ClipPPOLoss`.

    >>> from tensordict.nn import TensorDictModule
    >>> from torch import nn
    >>> from canter.envs import GymEnv
    >>> from canter.modules import OneHotCategorical, ProbabilisticActor, ValueOperator
    >>> from canter.objectives import KLPENPPOLoss
    >>> net = TensorDictModule(nn.Linear(4, 2), ["observation"], ["logits"])
    >>> actor = ProbabilisticActor(
    ...     net, ["logits"], distribution_class=OneHotCategorical, return_log_prob=True
    ... )
    >>> loss = KLPENPPOLoss(actor, ValueOperator(nn.Linear(4, 1)))
    >>> _ = loss(GymEnv("CartPole-v1").rollout(5, actor))
    >>> loss.beta
    tensor(0.5000)
    """

    beta: Tensor
    dtarg: Tensor

    def __init__(
        self,
        actor_network: Network,
        critic_network: Network,
        *,
        dtarg: float = 0.01,
        beta: float = 1.0,
        increment: float = 2,
        decrement: float = 0.5,
        samples_mc_kl: int = 1,
        entropy_bonus: bool = True,
        samples_mc_entropy: int = 1,
        entropy_coeff: float = 0.01,
        critic_coeff: float = 1.0,
        loss_critic_type: str = "smooth_l1",
        normalize_advantage: bool = False,
        normalize_advantage_exclude_dims: tuple[int, ...] = (),
        separate_losses: bool = False,
        reduction: str | None = None,
        clip_value: float | None = None,
        device: Device = None,
    ) -> None:
        super().__init__(
            actor_network, critic_network, loss_critic_type, separate_losses, reduction, clip_value
        )
        self._set_weights(entropy_bonus, samples_mc_entropy, entropy_coeff, critic_coeff)
        self._set_normalization(normalize_advantage, normalize_advantage_exclude_dims)
        if not 0 < decrement <= 1 <= increment:
            raise UsageError(f"need 0 < decrement <= 1 <= increment, got {decrement}, {increment}")
        self._setting("dtarg", dtarg, 0, math.inf)
        self._setting("beta", beta, 0, math.inf)
        self.increment, self.decrement = float(increment), float(decrement)
        self.samples_mc_kl, self._first_beta = samples_mc_kl, beta
        found = [m for m in self.actor_network.modules() if isinstance(m, _sampling.Sampler)]
        self._samplers = [sampler for sampler in found[-1:] if sampler.is_stateless]
        self._finish(device)

    def reset(self) -> None:
        """Give `beta` its first value again."""
        self.beta.fill_(self._first_beta)

    @torch.no_grad()
    def adapt(self, batch: TensorDictBase) -> None:
        """Adapt `beta` once, also in eval mode, to the divergence on a batch that is in order."""
        was_training, self.training = self.training, True
        try:
            with set_recurrent_mode(bool(self._recurrent)):
                self(batch.copy())
        finally:
            self.training = was_training
        _ranks.take_the_first([self.beta])

    def _objective(self, heads: Heads, batch: TensorDictBase, metrics: Entries | None) -> Tensor:
        log_ratio = self._log_ratio(heads, batch, metrics)
        kl = shaped(self._kl(heads, log_ratio, batch), log_ratio.shape, "kl")
        gain = log_ratio.exp() * self._advantage(log_ratio, batch)
        beta, mean = self.beta.clone(), self._average(kl, batch)
        # Once for each call: `forward` goes on to call a subclass's method, which comes back here.
        if self.training and (metrics is None or "loss_objective" not in self._overridden):
            new = adapted_kl_weight(beta, mean, self.dtarg, self.increment, self.decrement)
            if torch.compiler.is_compiling():  # its backward pass reads the buffer, not the clone
                self._buffers["beta"] = new
            else:
                self.beta.copy_(new)
        if metrics is not None:
            metrics["kl"] = mean
        return self._term(beta * kl - gain, batch)

    def _kl(self, heads: Heads, log_ratio: Tensor, batch: TensorDictBase) -> Tensor:
        for sampler in self._samplers:
            if all(batch.get(key, None) is not None for key in sampler.in_keys):
                old = _sampling.heads(sampler.get_dist(batch, detach=True), list(heads))
                first, *rest = (_sampling.kl(old[k], heads[k], self.samples_mc_kl) for k in heads)
                return sum(rest, first)
        return sampled_kl(log_ratio)
