"""A language model as a policy."""

import math
import os
from pathlib import Path
from typing import Any, Self

import torch
from tensordict import TensorDictBase
from tensordict.nn import InteractionType, interaction_type
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from canter._errors import UsageError, require
from canter._llm import pretrained
from canter._llm.decoder import Decoder, Reading
from canter._llm.tokens import counted, distinct, draw, log_prob_among, token_mask
from canter.data.specs.base import Device
from canter.modules._sampling import required
from canter.objectives._base import real_rows

_CHUNK = 128  # tokens whose logits are held at a time


class ChatPolicy(nn.Module):
    """A causal language model that writes a reply to each prompt, and scores replies again.

    It reads `"prompt"` and `"prompt_length"`. It writes the reply's tokens as `"action"`, with
    `"action_length"`, `"action_log_prob"` and `"action_choices"` (how many tokens each was drawn
    from). Dropout is always off, and of the model's generation settings only its end tokens count.

    Args:
        model: a name on the Hugging Face Hub, a folder, or a transformers or peft model, which is
            then changed in place.
        tokenizer: a name, a folder or a tokenizer. By default, the model's.
        lora: train only an adapter: its rank, or a `peft.LoraConfig`.
        dtype: float32 or bfloat16, to compute in. Weights that are trained are always float32.
        gradient_checkpointing: compute each layer again in the backward pass, to save memory.
        trust_remote_code: allow a model to run the code that comes with it.

    >>> from canter.llm import ChatEnv, ChatPolicy
    >>> policy = ChatPolicy("HuggingFaceTB/SmolLM2-135M-Instruct", max_new_tokens=2)
    >>> env = ChatEnv(["Hello!"], policy, lambda reply: len(reply), num_prompts=1, group_size=2)
    >>> steps = env.rollout(1, policy)
    >>> steps["action_log_prob"].shape
    torch.Size([2, 1, 2])
    """

    _traceable = False  # its loops end by the data

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        *,
        max_new_tokens: int = 256,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        lora: Any = None,
        dtype: torch.dtype | None = None,
        gradient_checkpointing: bool = False,
        trust_remote_code: bool = False,
        device: Device = None,
    ) -> None:
        super().__init__()
        require("transformers", "llm")
        if not (0 < temperature < math.inf and 0 < top_p <= 1):
            raise UsageError("temperature must be above 0, and top_p above 0 and at most 1")
        if dtype not in (None, torch.float32, torch.bfloat16):
            raise UsageError(f"dtype must be torch.float32 or torch.bfloat16, not {dtype!r}")
        if not isinstance(trust_remote_code, bool):
            raise TypeError(f"trust_remote_code is True or False, not {trust_remote_code!r}")
        self.max_new_tokens = counted("max_new_tokens", max_new_tokens)
        self.top_k = None if top_k is None else counted("top_k", top_k)
        self.temperature, self.top_p = temperature, top_p
        self.gradient_checkpointing = gradient_checkpointing

        if isinstance(model, str | os.PathLike):
            name = pretrained.located(model)
            model = pretrained.load_model(
                name, dtype or torch.float32, bool(lora), trust_remote_code
            )
        elif hasattr(model, "get_output_embeddings"):
            name = model.name_or_path
        else:
            raise TypeError(f"model must be a name, a folder or a model, not {model!r:.60}")
        if tokenizer is None or isinstance(tokenizer, str | os.PathLike):
            name = name if tokenizer is None else pretrained.located(tokenizer)
            tokenizer = pretrained.load_tokenizer(name, trust_remote_code)
        self.dtype = dtype or (model.dtype if model.dtype == torch.bfloat16 else torch.float32)
        self.model = pretrained.with_lora(model, lora) if lora else model
        self.tokenizer = tokenizer
        for parameter in self.model.parameters():
            # A step of 1e-6 on a 16-bit weight would be rounded away.
            if parameter.is_floating_point() and (
                parameter.requires_grad or self.dtype.itemsize > 2
            ):
                parameter.data = parameter.data.float()
        self.eval().to(device)
        with torch.no_grad(), self._precision():
            self._decoder = Decoder(self.model)
        ends = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
        ends = [*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id]
        self.end_tokens: list[int] = sorted(set(ends) - {None})
        self.in_keys = ["prompt", "prompt_length"]
        self.out_keys = ["action", "action_length", "action_log_prob", "action_choices"]

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.model.eval()
        return self

    @torch.no_grad()
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Sample replies, or take the likeliest tokens if exploration is off."""
        size, at = tensordict.batch_size, required(tensordict, "prompt").device
        prompt, length = self._flat(tensordict, *self.in_keys)
        action = prompt.new_zeros(len(prompt), self.max_new_tokens)
        out = action, torch.zeros_like(length), torch.zeros_like(action).float(), action.clone()
        done = self._flat(tensordict, "done")[0] if "done" in tensordict else length < 0
        if len(rows := (~done).flatten().nonzero().squeeze(-1)):
            with self._precision():
                for part in self._decoder.batches(length[rows], self.max_new_tokens):
                    self._generate(prompt, length, rows[part], out)
        for key, value in zip(self.out_keys, out, strict=True):
            tensordict.set(key, value.reshape(size + value.shape[1:]).to(at))
        return tensordict

    def _generate(
        self, prompt: Tensor, length: Tensor, rows: Tensor, out: tuple[Tensor, ...]
    ) -> None:
        action, action_length, log_prob, choices = out
        greedy = interaction_type() not in (None, InteractionType.RANDOM)
        shares = self._decoder.can_share(length[rows], self.max_new_tokens)
        reading, ends = Reading(self._decoder, shares), rows.new_tensor(self.end_tokens)
        logits = reading.start(prompt[rows], length[rows])[1]
        going = torch.ones_like(rows, dtype=torch.bool)
        for place in range(self.max_new_tokens):
            drawn = draw(self._tempered(logits[:, -1]), self.top_k, self.top_p, greedy)
            for column, value in zip((action, log_prob, choices), drawn, strict=True):
                column[rows, place] = value * going
            action_length[rows] += going
            token = drawn[0]
            going &= ~torch.isin(token, ends)
            if place + 1 == self.max_new_tokens or not going.any():
                break
            if shares and not going.all():
                reading.keep(kept := going.nonzero().squeeze(-1))
                rows, token, going = rows[kept], token[kept], going[kept]
            logits = reading.add(token.unsqueeze(-1))[1]

    def log_prob(self, tensordict: TensorDictBase) -> Tensor:
        """Of each token of `"action"`, under the present weights. It is 0 on padding."""
        like = required(tensordict, "action")
        keys = (*self.in_keys, "action", "action_length")
        prompt, length, action, action_length = self._flat(tensordict, *keys)
        if "action_choices" in tensordict:
            (choices,) = self._flat(tensordict, "action_choices")
        elif self.top_p < 1:
            raise UsageError(
                'with top_p, a reply needs the "action_choices" that it was drawn with'
            )
        else:
            choices = torch.full_like(action, self.top_k or self._decoder.vocabulary)
        if (real := real_rows(tensordict)) is not None:
            action_length = action_length * real.flatten().to(action.device)
        out = torch.zeros_like(action, dtype=torch.float32)
        if len(rows := action_length.nonzero().squeeze(-1)):
            with self._precision():
                for part in self._decoder.batches(length[rows], int(action_length.max())):
                    own = (x[rows[part]] for x in (prompt, length, action, action_length, choices))
                    out[rows[part]] = self._score(*own)
        return out.reshape(like.shape).to(like.device)

    def _score(
        self, prompt: Tensor, length: Tensor, action: Tensor, action_length: Tensor, choices: Tensor
    ) -> Tensor:
        # Short replies to one prompt are often the same.
        rows, kind = distinct((prompt, length), (action, action_length), (choices, action_length))
        mask, width = token_mask(action_length[rows], action.shape[-1]), int(action_length.max())
        action = action[rows].where(mask, 0)
        recompute = self.gradient_checkpointing and torch.is_grad_enabled()
        hidden = self._decoder.reply_states(
            prompt[rows], length[rows], action[:, :width], recompute
        )
        columns = hidden[mask[:, :width]], action[mask], choices[rows][mask]
        scores = [
            checkpoint(self._chunk, *chunk, use_reentrant=False, preserve_rng_state=False)
            for chunk in zip(*(column.split(_CHUNK) for column in columns), strict=True)
        ]
        out = torch.zeros_like(action, dtype=torch.float32).masked_scatter(mask, torch.cat(scores))
        return out.index_select(0, kind)

    def _chunk(self, hidden: Tensor, token: Tensor, choices: Tensor) -> Tensor:
        return log_prob_among(self._tempered(self._decoder.logits(hidden)), token, choices)

    def _tempered(self, logits: Tensor) -> Tensor:
        return logits.float() if self.temperature == 1 else logits.float() / self.temperature

    def _flat(self, tensordict: TensorDictBase, *keys: str) -> list[Tensor]:
        values = (required(tensordict, key) for key in keys)
        return [x.reshape(-1, *x.shape[tensordict.ndim :]).to(self.model.device) for x in values]

    def _precision(self) -> Any:
        return torch.autocast(self.model.device.type, torch.bfloat16, self.dtype == torch.bfloat16)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the model, or its adapter, and the tokenizer, for `from_pretrained` to load."""
        pretrained.save(self.model, self.tokenizer, Path(folder).expanduser().resolve(), None)
