"""Group relative policy optimisation of a language model (Shao et al. 2024)."""

import math
from typing import Literal

import torch
from pydantic import Field
from tensordict import TensorDictBase
from torch import nn
from torch.optim import Adam

from canter._errors import NonFiniteError, UsageError
from canter._llm.backward import accumulate
from canter._llm.loss import GRPOLoss
from canter._llm.policy import ChatPolicy
from canter.algorithms._data.conversations import Conversations, ConversationsConfig
from canter.algorithms._specs import EnvSpecs
from canter.algorithms.base import Algorithm, Metrics


class GRPO(Algorithm):
    """PPO's clipped objective for each token, with no critic. It needs the extra `llm`.

    A conversation's advantage is its reward, less the mean of those from the same prompt, over
    their deviation. `canter.llm.GRPOTrainer` runs it, with prompts in place of an env.

    >>> from canter.algorithms import GRPO
    >>> GRPO.Config(model="HuggingFaceTB/SmolLM2-135M-Instruct", lora=16).group_size
    8
    """

    class Config(ConversationsConfig):
        """GRPO's settings."""

        max_grad_norm: float = Field(1.0, gt=0)
        """Gradients are scaled down to this norm."""
        epochs: int = Field(1, ge=1, le=1000)
        """Steps of the optimiser on each batch."""
        clip_low: float = Field(0.2, ge=0)
        """How far a token's ratio may fall."""
        clip_high: float = Field(0.2, ge=0)
        """How far a token's ratio may rise."""
        kl_coeff: float = Field(0.0, ge=0)
        """The weight of the KL to the model that the run started from."""
        average: Literal["token", "sequence"] = "token"
        """Whether all tokens weigh alike, or all conversations."""
        normalize_advantage: bool = True
        """Divide advantages by the deviation of the group's rewards."""
        micro_batch_size: int = Field(8, ge=1)
        """Replies in each backward pass. It changes memory and speed, and not the gradient."""
        gradient_checkpointing: bool = False
        """Compute each layer again in the backward pass, to save memory."""

    config: Config
    policy: ChatPolicy
    data = Conversations

    def __init__(self, config: Config, specs: EnvSpecs) -> None:
        super().__init__(config, specs)
        self.policy = ChatPolicy(
            config.model,
            config.tokenizer,
            max_new_tokens=config.max_new_tokens,
            temperature=config.temperature,
            top_k=config.top_k,
            top_p=config.top_p,
            lora=config.lora,
            gradient_checkpointing=config.gradient_checkpointing,
            trust_remote_code=config.trust_remote_code,
            device=config.device,
            dtype=config.dtype and getattr(torch, config.dtype),
        )
        self.loss = GRPOLoss(
            self.policy,
            clip_epsilon=(config.clip_low, config.clip_high),
            kl_coeff=config.kl_coeff,
            average=config.average,
            normalize_advantage=config.normalize_advantage,
            device=config.device,
        )
        if not (trained := [p for p in self.policy.model.parameters() if p.requires_grad]):
            raise UsageError("no weight of the model requires a gradient")
        self.optimizer = Adam(trained, config.lr, fused=True)

    def update(self, batch: TensorDictBase) -> Metrics:
        """`epochs` steps, each on the gradient of the whole batch, added up in micro-batches."""
        config, trained = self.config, self.optimizer.param_groups[0]["params"]
        means = {"loss_objective": 0.0, "clip_fraction": 0.0, "grad_norm": 0.0}
        for _ in range(config.epochs):
            try:
                for part in self.loss.micro_batches(batch, config.micro_batch_size):
                    out = self.loss(part)
                    accumulate(out["loss_objective"] + out.get("loss_kl", 0))
                    for name, value in out.items():
                        means[name] = means.get(name, 0) + value.detach() / config.epochs
                norm = nn.utils.clip_grad_norm_(trained, config.max_grad_norm).item()
                if not math.isfinite(norm):
                    raise NonFiniteError(
                        "the gradient is not finite, and was not applied; try a lower learning rate"
                    )
                self.optimizer.step()
            finally:
                self.optimizer.zero_grad()
            means["grad_norm"] += norm / config.epochs
        return means
