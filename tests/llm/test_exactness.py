"""Models and adapters of many kinds, against one plain pass for each token."""

import copy

import peft
import pytest
import torch
import transformers
from llm import tiny
from llm.test_policy import prompts
from llm.test_trainer import ROWS, new

from canter._errors import UsageError
from canter._llm.exactness import PADDABLE
from canter._llm.tokens import token_mask
from canter.llm import ChatEnv, ChatPolicy, GRPOLoss
from canter.trainers import resume

pytestmark = pytest.mark.llm

CAUSAL = {"task_type": "CAUSAL_LM"}


def lora(**options):
    return peft.LoraConfig(r=2, **{"target_modules": ["q_proj", "v_proj"]} | CAUSAL | options)


ADAPTERS = {
    "pissa": lora(init_lora_weights="pissa"),
    "fast pissa": lora(init_lora_weights="pissa_niter_1"),
    "olora": lora(init_lora_weights="olora"),
    "not zero": lora(init_lora_weights=False),
    "biases": lora(bias="all"),
    "head": lora(target_modules=["embed_tokens"], modules_to_save=["lm_head"]),
    "activated": lora(alora_invocation_tokens=[4]),
    "prefix": peft.PrefixTuningConfig(num_virtual_tokens=3, **CAUSAL),
    "prompt": peft.PromptTuningConfig(num_virtual_tokens=3, **CAUSAL),
    "adaption prompt": peft.AdaptionPromptConfig(adapter_len=2, adapter_layers=1, **CAUSAL),
}
FACTORS = {"short_factor": [1.0] * 8, "long_factor": [9.0] * 8, "rope_type": "longrope"}
# The prompts have 19, 22 and 25 tokens: with 6 more, one is below 24, one crosses it, one is above.
LONGROPE = {"original_max_position_embeddings": 24, "rope_parameters": FACTORS}
BY_LENGTH = {
    "phi3": LONGROPE,
    "llama": {
        "max_position_embeddings": 24,
        "rope_parameters": {"rope_type": "dynamic", "factor": 8.0},
    },
    "llama4_text": {
        **{"floor_scale": 21, "attn_scale": 2.0, "no_rope_layers": [1, 0]},
        **{"head_dim": 16, "intermediate_size_mlp": 32, "num_local_experts": 2},
    },
}


def plain_log_prob(model, steps):
    found = []
    for step in steps:
        text = step["prompt"][: step["prompt_length"]]
        for token in step["action"][: step["action_length"]]:
            if hasattr(model.config, "rope_parameters") and len(text) >= 24:
                model(input_ids=text[None, :1])  # or dynamic ones remember a longer text
            logits = model(input_ids=text[None], use_cache=False).logits
            found.append(logits[0, -1].log_softmax(-1)[token])
            text = torch.cat([text, token[None]])
    return torch.stack(found)


def assert_exact(policy, gradients=True):
    policy.end_tokens = []
    steps = policy(prompts(copies=1))
    mask = token_mask(steps["action_length"], policy.max_new_tokens)
    wanted = plain_log_prob(policy.model, steps)
    torch.testing.assert_close(steps["action_log_prob"][mask], wanted, atol=1e-4, rtol=0)
    found = policy.log_prob(steps)[mask]
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)
    if gradients:
        slope = tiny.gradient(wanted.sum(), policy)
        policy.gradient_checkpointing = True
        for value in (found, policy.log_prob(steps)):
            assert (tiny.gradient(value.sum(), policy) - slope).norm() < 1e-4 * slope.norm()
    return steps


def train_a_little(policy):
    for weight in policy.parameters():
        weight.data += 0.1 * weight.requires_grad * torch.randn_like(weight)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    tiny.talker(changes={"attention_bias": True}).save(folder)
    return folder


def adapted(base, name):
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    return peft.get_peft_model(model, copy.deepcopy(ADAPTERS[name]))


@pytest.mark.parametrize("kind", sorted(PADDABLE))
@torch.no_grad()
def test_each_listed_model_shares_exactly(kind):
    sizes = {"head_dim": 16, "sliding_window": 5, "rotary_dim": 4, "ffn_dim": 32}
    sizes |= {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
    latent = {"q_lora_rank": 8, "kv_lora_rank": 8}
    policy = tiny.talker(kind, latent if kind == "deepseek_v3" else sizes, max_new_tokens=2)
    assert policy._decoder.shares
    assert_exact(policy, gradients=False)


@pytest.mark.parametrize("kind", BY_LENGTH)
def test_models_that_change_with_the_length(kind):
    assert_exact(tiny.talker(kind, copy.deepcopy(BY_LENGTH[kind])))


def test_longrope_shares_up_to_its_switch_which_virtual_tokens_bring_nearer():
    policy = tiny.talker("phi3", copy.deepcopy(LONGROPE))
    batches = policy._decoder.batches(torch.tensor([5, 19, 20, 25]), 6)
    assert [rows.tolist() for rows in batches] == [[0, 1], [2], [3]]
    model = peft.get_peft_model(policy.model, copy.deepcopy(ADAPTERS["prompt"]))
    policy = ChatPolicy(model, policy.tokenizer, max_new_tokens=6)
    assert_exact(policy)
    with pytest.raises(UsageError, match="room for 2,045 tokens"):
        ChatEnv(["0"], policy, len, max_prompt_tokens=2040)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x + 0.1 * torch.arange(x.shape[1]).unsqueeze(-1),  # the place in this pass
        lambda x: x + x.mean(1, keepdim=True),  # later tokens
        lambda x: x + x.mean(0),  # other rows
    ],
)
def test_a_listed_model_that_was_altered_is_found_out(change):
    model = tiny.model(vocabulary=8, initializer_range=0.2)
    model.model.embed_tokens.register_forward_hook(lambda _, __, out: change(out))
    policy = ChatPolicy(model, tiny.tokenizer("ua:01"), max_new_tokens=3)
    assert not policy._decoder.shares
    assert_exact(policy)


def test_a_model_that_draws_noise_is_refused():
    model = tiny.model()
    model.model.norm.register_forward_hook(lambda _, __, out: out + torch.randn_like(out))
    with pytest.raises(UsageError, match="same finite logits twice"):
        ChatPolicy(model, tiny.tokenizer())


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_is_exact_keeps_its_start_as_reference_and_loads_again(base, tmp_path, name):
    policy = ChatPolicy(adapted(base, name), base, max_new_tokens=3)
    start = copy.deepcopy(policy.model)
    if name in ("pissa", "fast pissa", "olora", "biases", "head"):
        start = transformers.AutoModelForCausalLM.from_pretrained(base)
    loss = GRPOLoss(policy, kl_coeff=1.0)
    train_a_little(policy)
    steps = assert_exact(policy)
    wanted = plain_log_prob(start, steps).view(3, 3)
    assert (wanted - steps["action_log_prob"]).abs().max() > 0.01
    torch.testing.assert_close(loss._reference_log_prob(steps), wanted, atol=1e-4, rtol=0)
    policy.save(tmp_path)
    found = ChatPolicy(tmp_path).log_prob(steps)
    torch.testing.assert_close(found, steps["action_log_prob"], atol=1e-4, rtol=0)
    assert found.requires_grad


def test_a_kl_and_a_layer_that_are_turned_on_later_still_have_the_start():
    policy = tiny.talker(lora=2)
    loss, steps = GRPOLoss(policy), policy(prompts())
    policy.model.get_output_embeddings().requires_grad_(True)
    for _ in range(2):
        torch.testing.assert_close(loss._reference_log_prob(steps), steps["action_log_prob"])
        train_a_little(policy)


def test_a_run_resumed_with_its_trained_model_keeps_the_reference(base, tmp_path):
    given = {"model": adapted(base, "pissa"), "reward": len, "progress": False}
    first = new(base, out=tmp_path, kl_coeff=0.1, max_new_tokens=4, lr=0.03, **given)
    steps = first.policy(prompts())
    first.train()
    second = resume(tmp_path, env=ROWS, **given)
    assert (second.policy.log_prob(steps) - steps["action_log_prob"]).abs().max() > 0.01
    torch.testing.assert_close(second.loss._reference_log_prob(steps), steps["action_log_prob"])
