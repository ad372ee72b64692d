"""A tokenizer of single characters, and models small enough to train in a test."""

import string

import tokenizers
import torch
import transformers

from canter.llm import ChatPolicy

END = 2
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "pad_token_id": END,
    "eos_token_id": END,
}


def tokenizer(characters=string.printable, template=TEMPLATE):
    words = ["<unk>", "<start>", "<end>", *characters]
    core = tokenizers.Tokenizer(
        tokenizers.models.BPE({word: i for i, word in enumerate(words)}, [], unk_token="<unk>")
    )
    core.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<end>", pad_token="<end>", chat_template=template
    )


def model(kind="llama", vocabulary=103, **changes):
    config = transformers.AutoConfig.for_model(kind, vocab_size=vocabulary, **SIZES | changes)
    return transformers.AutoModelForCausalLM.from_config(config)


def policy(template=TEMPLATE, **options):
    return ChatPolicy(model(), tokenizer(template=template), **{"max_new_tokens": 6} | options)


def talker(kind="llama", changes=(), **options):
    """It has 8 tokens, so its replies soon end, and weights large enough for context to matter."""
    net = model(kind, 8, **{"initializer_range": 0.2} | dict(changes))
    return ChatPolicy(net, tokenizer("ua:01"), **{"max_new_tokens": 6} | options)


def scripted(policy, *turns):
    """Says the given texts: for each turn, one for each conversation. They end with <end>."""
    turns = iter(turns)

    def say(td):
        replies = [policy.tokenizer.encode(text) for text in next(turns)]
        padded = [ids + [END] * (policy.max_new_tokens - len(ids)) for ids in replies]
        return td.update(
            {"action": torch.tensor(padded), "action_length": torch.tensor([*map(len, replies)])}
        )

    return say


def slow_log_prob(policy, step):
    """One reply, unpadded, through the model's own forward pass with all of its logits."""
    prompt, reply = step["prompt"][: step["prompt_length"]], step["action"][: step["action_length"]]
    logits = policy.model(input_ids=torch.cat([prompt, reply])[None], use_cache=False).logits
    log_probs = (logits[0, len(prompt) - 1 : -1] / policy.temperature).log_softmax(-1)
    return log_probs[torch.arange(len(reply)), reply]


def gradient(value, policy):
    parameters = [p for p in policy.parameters() if p.requires_grad]
    found = torch.autograd.grad(value, parameters, materialize_grads=True)
    return torch.cat([g.flatten() for g in found])
