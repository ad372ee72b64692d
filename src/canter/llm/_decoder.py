"""Running any causal model of transformers, without making logits that nobody needs."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from canter._errors import UsageError
from canter.llm._tokens import distinct, left_padded

_CACHES = ("cache", "past_key_values", "cache_params")
_WORTH_A_PASS = 32  # tokens saved


class Decoder:
    """A model, and the short cuts that are exact for it. A few one-token passes find those."""

    def __init__(self, model: Any) -> None:
        from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

        self.model, self.head = model, model.get_output_embeddings()
        inner = model.get_base_model() if hasattr(model, "get_base_model") else model
        if self.head is None or inner.config.is_encoder_decoder:
            raise UsageError(f"{type(inner).__name__} is no causal language model")
        is_padding = getattr(inner.config, "pad_token_id", None) == 0  # which may embed as zeros
        one = torch.full((1, 1), int(is_padding), device=model.device)
        hidden, out = self.run(one, use_cache=True)
        self.vocabulary: int = out.logits.shape[-1]
        inputs = inspect.signature(inner.forward).parameters
        self.cache_name = next((name for name in _CACHES if name in inputs and name in out), "")
        cache = out.get(self.cache_name)
        # Whether rows can be padded on the left, and can go on from one pass over their prompt.
        # A recurrent state would take in the padding, and is overwritten in place.
        self.shares = (
            type(cache) is DynamicCache
            and all(type(x) in (DynamicLayer, DynamicSlidingWindowLayer) for x in cache.layers)
            and "position_ids" in inputs
            and torch.equal(hidden, self.run(one, use_cache=True, position_ids=one * 0)[0])
        )
        self.keeps_all = self.shares and all(
            type(x) is DynamicLayer and x.is_initialized for x in cache.layers
        )
        # Some models scale or cap their logits after the head.
        self.ends_with_head = False
        loud = torch.linspace(-100, 100, hidden.shape[-1]).to(hidden).unsqueeze(0)
        self.ends_with_head = torch.equal(self.logits(loud).float(), self.head(loud).float())

    def run(
        self, tokens: Tensor, to_head: Callable[[Tensor], Tensor] | None = None, **inputs: Any
    ) -> tuple[Tensor, Any]:
        """The last hidden states, and the model's output. Its head sees only what `to_head` gives.

        By default that is the last place.
        """
        seen = []

        def intercept(_: Any, arguments: tuple[Tensor, ...]) -> Tensor:
            seen.append(arguments[0])
            part = seen[0][:, -1:] if to_head is None else to_head(seen[0])
            # With a slice's strides, torch would copy the head's weight for each row.
            return part.clone(memory_format=torch.contiguous_format)

        with self.head.register_forward_pre_hook(intercept):
            out = self.model(input_ids=tokens, return_dict=True, **inputs)
        if not seen:
            raise UsageError("the model does not make its logits with `get_output_embeddings()`")
        return seen[0], out

    def logits(self, hidden: Tensor) -> Tensor:
        """[tokens, vocabulary] from [tokens, width]."""
        if self.ends_with_head:
            return self.head(hidden)
        one = hidden.new_zeros(1, 1, dtype=torch.int64)
        return self.run(one, lambda _: hidden.unsqueeze(0), use_cache=False)[1].logits.squeeze(0)

    def batches(self, length: Tensor) -> list[Tensor]:
        """The rows that can run together, given the lengths of their prompts."""
        if self.shares:
            return [torch.arange(len(length), device=length.device)]
        return [(length == n).nonzero().squeeze(-1) for n in length.unique()]

    def reply_states(
        self, prompt: Tensor, length: Tensor, reply: Tensor, recompute: bool
    ) -> Tensor:
        """The hidden state from which each token of `reply` is predicted."""
        reading = Reading(self, lambda hidden: hidden[:, :0], recompute)
        if not self.shares:
            tokens = torch.cat([prompt[:, : length[0]], reply[:, :-1]], -1)
            return reading.run(tokens, use_cache=False)[0][:, -reply.shape[-1] :]
        states = [reading.start(prompt, length)[0]]
        if reply.shape[-1] > 1:
            states.append(reading.add(reply[:, :-1])[0])
        reading.cache.layers = []  # the graph may hold the cache, and such a cycle is never freed
        return torch.cat(states, 1)


class Reading:
    """Rows that a model is going through, with its cache. Steps give (hidden states, logits)."""

    def __init__(
        self,
        decoder: Decoder,
        to_head: Callable[[Tensor], Tensor] | None = None,
        recompute: bool = False,
    ) -> None:
        self.decoder, self.to_head, self.recompute = decoder, to_head, recompute
        self.cache: Any = None

    def start(self, prompt: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
        """Read the prompts, each different one once if the model allows. Gives the last place."""
        if not self.decoder.shares:
            self.tokens = prompt[:, :0]
            hidden, logits = self.add(prompt[:, : length[0]])
            return hidden[:, -1:], logits
        from transformers import DynamicCache

        rows, kind = distinct((prompt, length))
        prompt, length = prompt[rows], length[rows]
        tokens, mask = left_padded(prompt, length)
        self.cache = DynamicCache(config=self.decoder.model.config)
        same = (prompt == prompt[0])[:, : int(length.min()) - 1].all(0)
        common = int(same.cumprod(0).sum()) if self.decoder.keeps_all else 0
        if common * (len(rows) - 1) >= _WORTH_A_PASS:
            self._read_once(prompt[:1, :common], tokens.shape[-1] - length)
            tokens = tokens[:, common:]
        self.mask = mask
        hidden, logits = self._masked(tokens)
        self.keep(kind)
        return hidden[:, -1:].index_select(0, kind), logits.index_select(0, kind)

    def _read_once(self, opening: Tensor, padding: Tensor) -> None:
        """Read what all prompts open with. Each row's cache gets what fits behind its padding."""
        self.mask = torch.ones_like(opening, dtype=torch.bool)
        self._masked(opening)
        places = torch.arange(opening.shape[-1], device=opening.device) - padding.unsqueeze(-1)
        for layer in self.cache.layers:  # [rows, heads, places, width]
            layer.keys, layer.values = (
                x[0]
                .index_select(1, places.clamp(min=0).flatten())
                .unflatten(1, places.shape)
                .transpose(0, 1)
                for x in (layer.keys, layer.values)
            )

    def add(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        if self.decoder.shares:
            self.mask = torch.cat([self.mask, torch.ones_like(tokens, dtype=torch.bool)], -1)
            return self._masked(tokens)
        if not (name := self.decoder.cache_name):
            self.tokens = torch.cat([self.tokens, tokens], -1)
            hidden, out = self.run(self.tokens)
        else:
            hidden, out = self.run(tokens, use_cache=True, **{name: self.cache})
            self.cache = out[name]
        return hidden, out.logits

    def keep(self, rows: Tensor) -> None:
        """Go on with these rows, which may repeat. Only for a model that shares."""
        self.cache.reorder_cache(rows)
        self.mask = self.mask[rows]

    def _masked(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        positions = (self.mask.cumsum(-1) - 1).clamp(min=0)[:, -tokens.shape[-1] :]
        hidden, out = self.run(
            tokens,
            attention_mask=self.mask.long(),
            position_ids=positions,
            use_cache=True,
            **{self.decoder.cache_name: self.cache},
        )
        return hidden, out.logits

    def run(self, tokens: Tensor, **inputs: Any) -> tuple[Tensor, Any]:
        with self._recomputed_layers() if self.recompute else contextlib.nullcontext():
            return self.decoder.run(tokens, self.to_head, **inputs)

    @contextlib.contextmanager
    def _recomputed_layers(self) -> Iterator[None]:
        """The switch that transformers has for this needs dropout on, and the cache off."""
        from transformers.modeling_layers import GradientCheckpointingLayer

        modules = self.decoder.model.modules()
        layers = {
            x: vars(x).get("forward") for x in modules if isinstance(x, GradientCheckpointingLayer)
        }
        if not layers:
            raise UsageError("this model does not support gradient_checkpointing")
        for layer in layers:
            layer.forward = partial(_recomputed, layer.forward, self.cache)
        try:
            yield
        finally:
            for layer, own in layers.items():
                del layer.forward
                if own is not None:
                    layer.forward = own


def _recomputed(
    forward: Callable[..., Any], cache: Any, /, *arguments: Any, **keywords: Any
) -> Any:
    """A layer that keeps no activations. When it runs again, the cache is put back as it was."""
    before = None

    def run(*arguments: Any) -> Any:
        nonlocal before
        if cache is not None:
            if before is None:
                before = [*map(copy.copy, cache.layers)]
            else:
                cache.layers = [*map(copy.copy, before)]
        return forward(*arguments, **keywords)

    return checkpoint(run, *arguments, use_reentrant=False, preserve_rng_state=False)
