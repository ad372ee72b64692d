"""What is known of models and adapters, where a check on a few tokens could not tell.

Such a check misses what begins only after thousands of tokens, as Llama 4's attention scale, and
what an adapter will do once it is no longer zero.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

# Their attention depends on position ids and the mask, and not on a token's place in the cache.
_WINDOWED = {
    *("cohere2", "exaone4", "gemma2", "gemma3_text", "gpt_oss", "ministral", "mistral", "mixtral"),
    *("olmo3", "phi3", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "smollm3", "starcoder2"),
}
PADDABLE = {
    *("cohere", "deepseek_v3", "gemma", "glm", "glm4", "glm4_moe", "gpt2", "gpt_bigcode"),
    *("gpt_neox", "gptj", "granite", "granitemoe", "llama", "olmo", "olmo2", "olmoe", "opt"),
    *("phi", "stablelm", *_WINDOWED),
}
# They change a layer in the same way for every token.
_TOKENWISE = {
    *("ADALORA", "BOFT", "FOURIERFT", "HRA", "IA3", "LN_TUNING", "LOHA", "LOKR", "LORA", "OFT"),
    *("RANDLORA", "TRAINABLE_TOKENS", "VBLORA", "VERA"),
}


class Known(NamedTuple):
    """What a model may be trusted with, if it also passes the check. Lengths are in tokens."""

    padding: bool
    windowed: bool  # others ignore a `sliding_window` in their config, which a cache would obey
    cache: bool
    causal: bool  # later tokens never change the states of earlier ones
    virtual_tokens: int  # which prompt learning puts before the text
    switches: tuple[int, ...]  # a longer text has other rotary frequencies, at all of its places
    stretch: float  # and beyond this, so has each length


def known_of(model: Any, inner: Any) -> Known:
    """`inner` is the transformers model in `model`, which may be peft's."""
    adapters = list(getattr(model, "peft_config", {}).values())
    prompts = [x for x in adapters if x.is_prompt_learning]
    # Activated LoRA starts at the last place where its tokens stand, which a reply can move.
    is_activated = any(getattr(x, "alora_invocation_tokens", None) for x in adapters)
    is_tokenwise = not is_activated and all(
        x.is_prompt_learning or x.peft_type.value in _TOKENWISE for x in adapters
    )
    config = inner.config.get_text_config()
    virtual = model.active_peft_config.num_virtual_tokens if prompts else 0
    switches, stretch = [], math.inf
    for rope in _ropes(config):
        kind = rope.get("rope_type") or rope.get("type") or ""
        if "dynamic" in kind:
            stretch = config.max_position_embeddings - virtual
        elif kind in ("longrope", "su") or "long_mscale" in rope:
            name = "original_max_position_embeddings"
            switches.append((rope.get(name) or getattr(config, name)) - virtual)
    is_listed = config.model_type in PADDABLE and type(inner).__module__.startswith("transformers.")
    return Known(
        padding=is_listed and is_tokenwise and not prompts,
        windowed=config.model_type in _WINDOWED,
        cache=is_tokenwise,
        causal=not is_activated,
        virtual_tokens=virtual,
        switches=tuple(switches),
        stretch=stretch,
    )


def _ropes(config: object) -> Iterator[Mapping[str, Any]]:
    """The settings of the rotary embedding: one, or one for each kind of layer."""
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    return (x for x in (rope, *rope.values()) if isinstance(x, Mapping))
