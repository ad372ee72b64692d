"""The settings of a GRPO run."""

import os
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from canter.llm._pretrained import located
from canter.trainers._config.base import Code, Count, Number, RunConfig


def _pretrained(value: Any) -> Any:
    if isinstance(value, str | os.PathLike):
        return located(value)
    if value is not None and not hasattr(value, "save_pretrained"):
        raise ValueError("it must be a name, a folder, or an object of transformers or peft")
    return value


def _several(value: Any) -> Any:
    if isinstance(value, str):
        return [name.strip() for name in value.strip("[]").split(",") if name.strip()]
    return [value] if callable(value) else value


Pretrained = Annotated[Any, BeforeValidator(_pretrained)]
Functions = Annotated[tuple[Code, ...], BeforeValidator(_several)]


class GRPOConfig(RunConfig):
    """The settings of `GRPOTrainer`. A frame is one conversation.

    >>> from canter.llm import GRPOConfig
    >>> GRPOConfig(model="HuggingFaceTB/SmolLM2-135M-Instruct", lora=16).group_size
    8
    """

    model: Pretrained = None
    """A name on the Hugging Face Hub, or a folder."""
    tokenizer: Pretrained = None
    """A name or a folder, if it is not the model's."""
    trust_remote_code: bool = False
    """Allow the model to run the code that comes with it."""
    reward: Functions = ()
    """One or more functions, as file.py:name, whose results are added up."""
    tools: Functions = ()
    """Functions that the model may call."""
    parse_tool_calls: Code = None
    """Finds the calls in a reply, if they are not JSON between <tool_call> tags."""
    template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Arguments for the chat template, as in `template_kwargs.enable_thinking=false`."""
    held_out: Count = Field(0, ge=0)
    """How many prompts, from the end, are kept for evaluations and never trained on."""
    total_frames: Count = Field(6400, ge=1, le=10**13)
    """Conversations to train on, rounded up to whole batches."""
    num_prompts: Count = Field(8, ge=1)
    """Prompts in each batch."""
    group_size: Count = Field(8, ge=2)
    """Conversations from each prompt."""
    max_turns: Count | None = Field(None, ge=1)
    """The most replies in a conversation. By default 4 with tools, and else 1."""
    max_prompt_tokens: Count | None = Field(None, ge=1)
    """The most that the model reads before a reply. By default 1,024, or what it has room for."""
    max_new_tokens: Count = Field(256, ge=1)
    """The most tokens of a reply."""
    temperature: Number = Field(1.0, gt=0)
    """What the logits are divided by."""
    top_k: Count | None = Field(None, ge=1)
    """Draw from only so many of the likeliest tokens."""
    top_p: Number = Field(1.0, gt=0, le=1)
    """Draw from only the likeliest tokens that make up this probability."""
    lora: Count = Field(0, ge=0, le=4096)
    """The rank of an adapter to train. With 0, the whole model is trained."""
    dtype: Literal["float32", "bfloat16"] | None = None
    """What to compute in. By default float32, unless a model is passed that is bfloat16."""
    lr: Number = Field(1e-6, gt=0, le=10)
    """Adam's learning rate. With `lora`, the default is 1e-5."""
    max_grad_norm: Number = Field(1.0, gt=0)
    """Gradients are scaled down to this norm."""
    epochs: Count = Field(1, ge=1, le=1000)
    """Steps of the optimiser on each batch."""
    clip_low: Number = Field(0.2, ge=0)
    """How far a token's ratio may fall."""
    clip_high: Number = Field(0.2, ge=0)
    """How far a token's ratio may rise."""
    kl_coeff: Number = Field(0.0, ge=0)
    """The weight of the KL to the model that the run started from."""
    average: Literal["token", "sequence"] = "token"
    """Whether all tokens weigh alike, or all conversations."""
    normalize_advantage: bool = True
    """Divide advantages by the deviation of the group's rewards."""
    micro_batch_size: Count = Field(8, ge=1)
    """Replies in each backward pass. It changes memory and speed, and not the gradient."""
    gradient_checkpointing: bool = False
    """Compute each layer again in the backward pass, to save memory."""
    num_threads: Count = Field(0, ge=0, le=1024)
    """Torch's threads. With 0, as many as it has now."""
