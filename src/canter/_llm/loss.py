"""Group relative policy optimisation (Shao et al. 2024), with parts of DAPO (Yu et al. 2025)."""

import dataclasses
import math
from collections.abc import Iterator

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from canter._errors import NonFiniteError, UsageError
from canter._keys import Key, show, unchecked
from canter._llm.policy import ChatPolicy
from canter._llm.pretrained import frozen_copy, has_adapter, stop_sharing_trained
from canter._llm.tokens import counted, token_mask
from canter.data.specs.base import Device
from canter.modules._sampling import required
from canter.objectives._base import real_rows
from canter.objectives._equations import clipped_surrogate, sampled_kl
from canter.objectives.common import LossModule, one_of, shaped


def group_advantage(reward: Tensor, group: Tensor, normalize: bool) -> Tensor:
    """Each reward less its group's mean, over the group's deviation. Groups are 0, 1, 2, ..."""
    # Taking off the group's best first makes equal rewards exactly 0, as their mean might not.
    best = reward.new_zeros(len(reward)).scatter_reduce(
        0, group, reward, "amax", include_self=False
    )
    # In float32, the square of 1e20 is infinite.
    reward, group = (reward - best[group]).cpu().double(), group.cpu()
    count = _totals(torch.ones_like(reward), group)
    centred = reward - _totals(reward, group) / count
    variance = _totals(centred.square(), group) / (count - 1).clamp(min=1)
    return (centred / (variance.sqrt() + 1e-4) if normalize else centred).to(best.dtype).to(best)


def _totals(value: Tensor, index: Tensor) -> Tensor:
    """For each element, the sum over all that have its index."""
    return torch.zeros_like(value).index_add(0, index, value)[index]


class GRPOLoss(LossModule):
    """PPO's clipped objective on each token, with advantages from groups in place of a critic.

    A batch is whole conversations, as a `ChatEnv` and a `ChatPolicy` make them. Only the tokens of
    `"action"` count. An `"advantage"` in the batch, one for each reply, replaces the loss's own.

    Args:
        clip_epsilon: how far a token's ratio may move, or a pair: down, and up.
        kl_coeff: the weight of the KL to `reference`. By default that is a frozen copy of the
            policy as it is now. With an adapter, the two share the weights that are not trained.
        average: "token" weighs all tokens alike, and "sequence" all conversations.
        normalize_advantage: divide by the deviation of the group's rewards.

    >>> from canter.llm import ChatEnv, ChatPolicy, GRPOLoss
    >>> policy = ChatPolicy("HuggingFaceTB/SmolLM2-135M-Instruct", max_new_tokens=2, lora=4)
    >>> env = ChatEnv(["Name a colour."], policy, lambda reply: len(reply), num_prompts=1)
    >>> loss = GRPOLoss(policy, clip_epsilon=(0.2, 0.28))
    >>> for part in loss.micro_batches(env.rollout(1, policy), 8):
    ...     loss(part)["loss_objective"].backward()
    """

    @dataclasses.dataclass
    class _AcceptedKeys:
        reward: Key = "reward"
        advantage: Key = "advantage"

    _traceable = False  # its shapes depend on the data

    clip_low: Tensor
    clip_high: Tensor
    kl_coeff: Tensor

    def __init__(
        self,
        policy: ChatPolicy,
        *,
        clip_epsilon: float | tuple[float, float] = 0.2,
        kl_coeff: float = 0.0,
        reference: ChatPolicy | None = None,
        average: str = "token",
        normalize_advantage: bool = True,
        reduction: str | None = None,
        device: Device = None,
    ) -> None:
        super().__init__(reduction=reduction)
        pair = clip_epsilon if isinstance(clip_epsilon, tuple | list) else (clip_epsilon,) * 2
        for name, value in zip(("clip_low", "clip_high"), pair, strict=True):
            self._setting(name, value, 0, math.inf)
        self._setting("kl_coeff", kl_coeff, 0, math.inf)
        self.average = one_of("average", average, ("token", "sequence"))
        self.normalize_advantage = normalize_advantage
        self._shares_weights = reference is None and has_adapter(getattr(policy, "model", policy))
        if reference is None and (kl_coeff or self._shares_weights):
            shared = [
                p for p in policy.parameters() if self._shares_weights and not p.requires_grad
            ]
            reference = frozen_copy(policy, [policy.tokenizer, *shared])
        self.policy, self.reference = policy, reference
        self.to(device)

    def forward(self, batch: TensorDictBase) -> TensorDict:
        """`"loss_objective"` and `"clip_fraction"`, and with a KL, `"loss_kl"` and `"kl"`."""
        batch = self.fill_padding(self._in_order(batch))
        old = required(batch, "action_log_prob")
        mask = self._present(batch, old)
        advantage = self._column(batch, self.tensor_keys.advantage).unsqueeze(-1)
        weight = batch["reply_weight"].unsqueeze(-1)
        reference = self._reference_log_prob(batch) if self.kl_coeff else None
        log_prob = self.policy.log_prob(batch)
        log_ratio = log_prob - old.where(mask, 0)
        epsilon = torch.where(advantage >= 0, self.clip_high.to(old), self.clip_low.to(old))
        objective = clipped_surrogate(log_ratio, advantage, epsilon)
        clipped = log_ratio.expm1() * advantage.sign() > epsilon
        out = {
            "loss_objective": self._term(objective * weight, batch),
            "clip_fraction": self._average(clipped * weight, batch),
        }
        if reference is not None:
            kl = sampled_kl(reference - log_prob) * weight
            out["loss_kl"] = self._term(self.kl_coeff.to(kl) * kl, batch)
            out["kl"] = self._average(kl, batch)
        return unchecked(out, torch.Size())

    def _present(self, batch: TensorDictBase, values: Tensor) -> Tensor:
        return token_mask(batch["action_length"], values.shape[-1])

    def micro_batches(self, batch: TensorDictBase, size: int) -> Iterator[TensorDictBase]:
        """Parts of at most `size` replies, whose losses and gradients add up to the batch's.

        Replies that cannot change either, with advantage 0 and no KL, are left out.
        """
        counted("the size of a micro-batch", size)
        flat = self._in_order(batch).reshape(-1)
        real = _real(flat)
        matters = (self._column(flat, self.tensor_keys.advantage) != 0) | bool(self.kl_coeff)
        rows = (real & matters).nonzero().squeeze(-1)
        # This keeps the replies to one prompt together, and saves padding.
        rows = rows[flat["prompt_length"][rows].argsort(stable=True)]
        for start in range(0, len(rows), size):
            part = flat[rows[start : start + size]]
            if self.reduction == "mean":
                part["reply_weight"] = part["reply_weight"] * (len(part) / real.sum())
            yield part

    def _in_order(self, batch: TensorDictBase) -> TensorDictBase:
        """Add what only the whole batch can tell: each reply's advantage, and its weight."""
        key = self.tensor_keys.advantage
        if "reply_weight" in batch and batch.get(key, None) is not None:
            return batch
        batch, real = batch.copy(), _real(batch)
        if not real.any():
            raise UsageError("the batch has no replies")
        ids, conversation = self._column(batch, "conversation")[real].unique(return_inverse=True)
        tokens = self._column(batch, "action_length")[real].float()
        if self.average == "token":
            found = {"reply_weight": tokens / tokens.mean()}
        else:
            found = {
                "reply_weight": tokens / _totals(tokens, conversation) * len(tokens) / len(ids)
            }
        if batch.get(key, None) is None:
            found[key] = self._advantage(batch, real, conversation, len(ids))[conversation]
        for name, value in found.items():
            batch.set(name, value.new_zeros(real.shape).masked_scatter(real, value))
        return batch

    def _advantage(self, batch: TensorDictBase, real: Tensor, index: Tensor, count: int) -> Tensor:
        """One for each of the `count` conversations, which `index` gives for each reply."""
        key = ("next", self.tensor_keys.reward)
        reward, done, group = (
            self._column(batch, k)[real] for k in (key, ("next", "done"), "group")
        )
        if not reward.isfinite().all():
            raise NonFiniteError(f"{show(key)} is not finite")
        if not (index[done].bincount(minlength=count) == 1).all():
            raise UsageError(
                "each conversation of a batch must end in it, once: collect several turns with "
                "env.rollout(env.max_turns, policy, break_when_all_done=True)"
            )
        groups, group = group.new_zeros(count).scatter(0, index, group).unique(return_inverse=True)
        if len(groups) == count:
            raise UsageError(
                "every group of the batch has one conversation, so none has an advantage: "
                "raise group_size, and split a batch only with micro_batches"
            )
        returns = reward.new_zeros(count).float().index_add(0, index, reward.float())
        return group_advantage(returns, group, self.normalize_advantage)

    @torch.no_grad()
    def _reference_log_prob(self, batch: TensorDictBase) -> Tensor:
        if self.reference is None:
            raise UsageError("the loss was made without a KL, so it has no reference")
        if self._shares_weights:
            stop_sharing_trained(self.reference)
        return self.reference.log_prob(batch)

    @staticmethod
    def _column(batch: TensorDictBase, key: Key) -> Tensor:
        return shaped(required(batch, key), batch.batch_size, key)


def _real(batch: TensorDictBase) -> Tensor:
    real = real_rows(batch)
    return (
        torch.ones_like(required(batch, "action_length"), dtype=torch.bool)
        if real is None
        else real
    )
