"""Running any causal model of transformers, without making logits that nobody needs."""

import contextlib
import copy
import inspect
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from canter._errors import UsageError
from canter._llm.exactness import known_of
from canter._llm.tokens import distinct, left_padded

_CACHES = ("cache", "past_key_values", "cache_params")
_WORTH_A_PASS = 32  # tokens saved


class Decoder:
    """A model, and the short cuts that are exact for it.

    Exact is what the model gives at the last place of one unpadded row, with no cache. A short cut
    is taken if nothing known speaks against it, and if it gives that on a few tokens.
    """

    def __init__(self, model: Any) -> None:
        from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

        self.model, self.head = model, model.get_output_embeddings()
        self.inner = inner = model.get_base_model() if hasattr(model, "get_base_model") else model
        if self.head is None or inner.config.is_encoder_decoder:
            raise UsageError(f"{type(inner).__name__} is no causal language model")
        self.known = known = known_of(model, inner)
        hidden, out = self.run(self._one_token(), use_cache=True)
        self.vocabulary: int = out.logits.shape[-1]
        wrapped = model.get_input_embeddings().modules()  # an adapter may be around the embedding
        self.input_vocabulary: int = next(
            x.num_embeddings for x in wrapped if hasattr(x, "num_embeddings")
        )
        inputs = inspect.signature(inner.forward).parameters
        names = (name for name in _CACHES if name in inputs and name in out)
        self.cache_name = next(names, "") if known.cache else ""
        cache = out.get(self.cache_name)
        # Whether rows can be padded on the left, and can go on from one pass over their prompt.
        self.shares = (
            known.padding
            and type(cache) is DynamicCache
            and all(type(x) in (DynamicLayer, DynamicSlidingWindowLayer) for x in cache.layers)
        )
        self.keeps_all = self.shares and all(
            type(x) is DynamicLayer and x.is_initialized for x in cache.layers
        )
        self.is_causal, self.is_rowwise = known.causal, True
        # Some models scale or cap their logits after the head.
        self.ends_with_head = False
        loud = torch.linspace(-100, 100, hidden.shape[-1]).to(hidden).unsqueeze(0)
        self.ends_with_head = torch.equal(self.logits(loud).float(), self.head(loud).float())
        self._drop_inexact_short_cuts()

    def _one_token(self) -> Tensor:
        return torch.zeros(1, 1, dtype=torch.int64, device=self.model.device)

    def _drop_inexact_short_cuts(self) -> None:
        words = min(self.input_vocabulary, 997)
        generator = torch.Generator().manual_seed(0)
        tokens = torch.randint(words, (2, 12), generator=generator, device="cpu").to(
            self.model.device
        )
        tokens[1, :3] = tokens[0, :3]
        length = tokens.new_tensor([9, 5 if self.shares else 9])
        reply = tokens[:, -3:]
        texts = [torch.cat([tokens[i, : length[i]], reply[i, :n]]) for i in (0, 1) for n in (0, 2)]
        plain = []
        for text in texts:
            self.forget_length(len(text))
            plain.append(self.model(input_ids=text[None], use_cache=False).logits[0, -1])
        wanted = torch.stack(plain).unflatten(0, (2, 2))  # [rows, places 0 and 2, vocabulary]

        def agrees(states: Callable[[Tensor, Tensor, Tensor], Tensor]) -> bool:
            for rows in self.batches(length, 3):
                hidden = states(tokens[rows], length[rows], reply[rows])[:, ::2]
                if not _close(self.logits(hidden.flatten(0, 1)), wanted[rows].flatten(0, 1)):
                    return False
            return True

        def sampled(prompt: Tensor, length: Tensor, reply: Tensor) -> Tensor:
            reading = Reading(self, self.can_share(length, 3), worth_a_pass=1)
            steps = [reading.start(prompt, length), *map(reading.add, reply[:, :2].split(1, -1))]
            return torch.cat([hidden[:, -1:] for hidden, _ in steps], 1)

        if self.shares and agrees(sampled):
            return
        self.shares = self.keeps_all = False
        scored = partial(self.reply_states, recompute=False)
        for choice in itertools.product((self.known.causal, False), (True, False)):
            self.is_causal, self.is_rowwise = choice
            if agrees(scored):
                break
        else:
            raise UsageError(
                f"{type(self.inner).__name__} does not give the same finite logits twice for one "
                "text, or does not make them from its head alone, so its replies cannot be scored"
            )
        try:
            is_exact = self.is_causal and agrees(sampled)
        except (RuntimeError, ValueError, TypeError, IndexError):  # its cache needs other inputs
            is_exact = False
        if not is_exact:
            self.cache_name = ""

    def regime(self, length: int) -> int:
        """Texts in one regime have the same states at the places that they have in common."""
        if not self.is_causal or length > self.known.stretch:
            return -length
        return sum(length > switch for switch in self.known.switches)

    def forget_length(self, length: int) -> None:
        """Dynamic rotary embeddings stay stretched for the longest text, until a short one."""
        if length >= self.known.stretch:
            self.model(input_ids=self._one_token(), use_cache=False)

    def run(
        self, tokens: Tensor, to_head: Callable[[Tensor], Tensor] | None = None, **inputs: object
    ) -> tuple[Tensor, Any]:
        """The last hidden states, and the model's output. Its head sees only what `to_head` gives.

        By default that is the last place.
        """
        seen = []

        def intercept(_: object, arguments: tuple[Tensor, ...]) -> Tensor:
            seen.append(arguments[0])
            part = seen[0][:, -1:] if to_head is None else to_head(seen[0])
            # With a slice's strides, torch would copy the head's weight for each row.
            return part.clone(memory_format=torch.contiguous_format)

        model = self.model
        if self.known.virtual_tokens and any(inputs.get(name) is not None for name in _CACHES):
            model = self.inner  # they are in the cache, and peft would put them in again
        with self.head.register_forward_pre_hook(intercept):
            out = model(input_ids=tokens, return_dict=True, **inputs)
        if not seen:
            raise UsageError("the model does not make its logits with `get_output_embeddings()`")
        return seen[0], out

    def logits(self, hidden: Tensor) -> Tensor:
        """[tokens, vocabulary] from [tokens, width]."""
        if self.ends_with_head:
            return self.head(hidden)
        one = self._one_token()
        return self.run(one, lambda _: hidden.unsqueeze(0), use_cache=False)[1].logits.squeeze(0)

    def can_share(self, length: Tensor, reply_width: int) -> bool:
        return bool(self._fits(length, reply_width).all())

    def _fits(self, length: Tensor, reply_width: int) -> Tensor:
        """Which prompts can be padded to run together, with replies of so many tokens."""
        reach = min((self.known.stretch - 1, *self.known.switches)) if self.shares else 0
        return length + reply_width - 1 <= reach

    def batches(self, length: Tensor, reply_width: int) -> list[Tensor]:
        """The rows that can run together, given the lengths of their prompts."""
        if not self.is_rowwise:
            return list(torch.arange(len(length), device=length.device).split(1))
        kind = length.where(~self._fits(length, reply_width), 0)
        return [(kind == n).nonzero().squeeze(-1) for n in kind.unique()]

    def reply_states(
        self, prompt: Tensor, length: Tensor, reply: Tensor, recompute: bool
    ) -> Tensor:
        """The hidden state from which each token of `reply` is predicted."""
        shares = self.can_share(length, reply.shape[-1])
        reading = Reading(self, shares, lambda hidden: hidden[:, :0], recompute and self.is_causal)
        if not shares:
            tokens = torch.cat([prompt[:, : length[0]], reply[:, :-1]], -1)
            lengths = range(int(length[0]), tokens.shape[-1] + 1)
            passes = [list(same) for _, same in itertools.groupby(lengths, self.regime)]

            def last_states(same: list[int]) -> Tensor:
                self.forget_length(same[-1])
                hidden = reading.run(tokens[:, : same[-1]], use_cache=False)[0]
                return hidden[:, -len(same) :].clone()  # a view would keep all places

            if len(passes) > 2 or not self.is_causal:  # the activations of them all would not fit
                return torch.cat(
                    [checkpoint(last_states, x, use_reentrant=False) for x in passes], 1
                )
            return torch.cat([*map(last_states, passes)], 1)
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
        shares: bool,
        to_head: Callable[[Tensor], Tensor] | None = None,
        recompute: bool = False,
        worth_a_pass: int = _WORTH_A_PASS,
    ) -> None:
        self.shares, self.worth_a_pass = shares, worth_a_pass
        self.decoder, self.to_head, self.recompute = decoder, to_head, recompute
        self.cache: Any = None

    def start(self, prompt: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
        """Read the prompts, each different one once if the model allows. Gives the last place."""
        if not self.shares:
            self.tokens = prompt[:, :0]
            hidden, logits = self.add(prompt[:, : length[0]])
            return hidden[:, -1:], logits
        from transformers import DynamicCache

        rows, kind = distinct((prompt, length))
        prompt, length = prompt[rows], length[rows]
        tokens, mask = left_padded(prompt, length)
        self.cache = DynamicCache(
            config=self.decoder.inner.config if self.decoder.known.windowed else None
        )
        same = (prompt == prompt[0])[:, : int(length.min()) - 1].all(0)
        common = int(same.cumprod(0).sum()) if self.decoder.keeps_all else 0
        if common * (len(rows) - 1) >= self.worth_a_pass:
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
        if self.shares:
            self.mask = torch.cat([self.mask, torch.ones_like(tokens, dtype=torch.bool)], -1)
            return self._masked(tokens)
        decoder, before = self.decoder, self.tokens.shape[-1]
        self.tokens = torch.cat([self.tokens, tokens], -1)
        name, length = decoder.cache_name, self.tokens.shape[-1]
        if self.cache is not None and decoder.regime(before) == decoder.regime(length):
            hidden, out = self.run(tokens, use_cache=True, **{name: self.cache})
        else:
            decoder.forget_length(length)
            hidden, out = self.run(self.tokens, use_cache=bool(name))
        self.cache = out.get(name)
        return hidden, out.logits

    def keep(self, rows: Tensor) -> None:
        """Go on with these rows, which may repeat. Only for rows that share."""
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

    def run(self, tokens: Tensor, **inputs: object) -> tuple[Tensor, Any]:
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
            layer.forward = partial(_recomputed, layer.forward)
        try:
            yield
        finally:
            for layer, own in layers.items():
                del layer.forward
                if own is not None:
                    layer.forward = own


def _close(found: Tensor, wanted: Tensor) -> bool:
    """Whether logits [places, vocabulary] differ by no more than rounding explains."""
    is_rough = found.dtype != torch.float32 or torch.is_autocast_enabled(found.device.type)
    is_rough |= not found.is_cpu and torch.get_float32_matmul_precision() != "highest"
    found, wanted = (x.float().nan_to_num(torch.nan, 0, 0) for x in (found, wanted))
    error = (found - wanted).norm(dim=-1) / wanted.norm(dim=-1).clamp(min=1e-6)
    # In few bits, rounding may send the odd token to another expert.
    return bool(error.median() < 0.05 if is_rough else error.max() < 2e-4)


def _recomputed(
    forward: Callable[..., object], /, *arguments: object, **keywords: object
) -> object:
    """A layer that keeps no activations. When it runs again, the cache is put back as it was."""
    from transformers import Cache

    cache = next((x for x in (*arguments, *keywords.values()) if isinstance(x, Cache)), None)
    before = None

    def run(*arguments: object) -> Any:
        nonlocal before
        if cache is not None:
            if before is None:
                before = [*map(copy.copy, cache.layers)]
            else:
                cache.layers = [*map(copy.copy, before)]
        return forward(*arguments, **keywords)

    return checkpoint(run, *arguments, use_reentrant=False, preserve_rng_state=False)
