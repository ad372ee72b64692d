import gc
import json
import math
import weakref

import peft
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from llm import tiny
from tensordict import TensorDict
from torch.utils._python_dispatch import TorchDispatchMode

from canter._errors import NonFiniteError, UsageError
from canter._llm.tokens import draw, log_prob_among, token_mask
from canter.envs import ExplorationType, set_exploration_type
from canter.llm import ChatPolicy

pytestmark = pytest.mark.llm

# For each architecture: whether prompts can share a pass, and its settings.
MODELS = {
    "llama": (True, {}),
    "gpt2": (True, {}),  # dropout, and learned positions
    "gemma2": (True, {"sliding_window": 4, "final_logit_softcapping": 1.0, "pad_token_id": 0}),
    "bloom": (False, {}),  # takes no positions
    "lfm2": (False, {"layer_types": ["conv", "full_attention"]}),
    "mamba": (False, {"state_size": 4}),
    "openai-gpt": (False, {}),  # has no cache
}


def prompts(lengths=(19, 22, 25), copies=2):
    """They open with the same 17 tokens."""
    tokens = torch.randint(3, 8, (len(lengths), 26))
    tokens[:, :17] = tokens[0, :17].clone()
    rows = TensorDict(prompt=tokens, prompt_length=torch.tensor(lengths), batch_size=len(lengths))
    return rows[torch.arange(len(lengths)).repeat(copies)]


@pytest.mark.parametrize("kind", MODELS)
def test_the_short_cuts_agree_with_plain_passes(kind, monkeypatch):
    monkeypatch.setattr("canter._llm.policy._CHUNK", 4)
    shares, changes = MODELS[kind]
    policy = tiny.talker(kind, changes, temperature=0.7).train()
    assert policy._decoder.shares == shares
    steps = policy(prompts())
    mask = token_mask(steps["action_length"], 6)
    expected = torch.cat([tiny.slow_log_prob(policy, step) for step in steps])
    torch.testing.assert_close(steps["action_log_prob"][mask], expected, atol=1e-4, rtol=0)
    weights = torch.randn_like(expected)
    wanted = tiny.gradient(expected @ weights, policy)
    for policy.gradient_checkpointing in (False, kind != "openai-gpt"):
        found = policy.log_prob(steps)
        assert not found[~mask].any()
        torch.testing.assert_close(found[mask], expected, atol=1e-4, rtol=0)
        error = tiny.gradient(found[mask] @ weights, policy) - wanted
        assert error.norm() < 1e-4 * wanted.norm()


def test_greedy_replies_are_those_of_transformers():
    policy = tiny.talker()
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        steps = policy(prompts((1, 5, 9, 26), 1))
    for step in steps:
        prompt = step["prompt"][None, : step["prompt_length"]]
        whole = policy.model.generate(prompt, max_new_tokens=6, do_sample=False)
        assert (
            whole[0, prompt.shape[1] :].tolist() == step["action"][: step["action_length"]].tolist()
        )


def test_a_reply_stops_at_its_end_token_which_counts():
    steps = tiny.talker()(prompts(copies=10))
    assert len(steps["action_length"].unique()) > 3
    for reply, length in zip(steps["action"].tolist(), steps["action_length"], strict=True):
        assert length == (reply.index(tiny.END) + 1 if tiny.END in reply else 6)


def test_case_28_padding_is_told_by_length_and_not_by_id():
    policy, step = tiny.talker(), prompts((4,), 1)
    step.update({"action": torch.tensor([[5, 2, 2, 2]]), "action_length": torch.tensor([2])})
    assert policy.tokenizer.pad_token_id == policy.tokenizer.eos_token_id == 2
    assert (policy.log_prob(step) != 0).tolist() == [[True, True, False, False]]


def test_case_26_log_probabilities_are_of_the_tempered_distribution():
    policy = tiny.talker(temperature=0.5, max_new_tokens=1)
    logits = torch.tensor([0, math.log(2), *[-math.inf] * 6])
    policy.model.lm_head.register_forward_hook(lambda _, __, out: logits.expand_as(out))
    steps = policy(prompts((2,), 2000))
    assert steps["action"].float().mean() == pytest.approx(0.8, abs=0.03)
    expected = torch.tensor([0.2, 0.8])[steps["action"]]
    torch.testing.assert_close(steps["action_log_prob"].exp(), expected)
    torch.testing.assert_close(policy.log_prob(steps).exp(), expected)


@pytest.mark.parametrize("options", [{"top_k": 3}, {"top_p": 0.6}, {"top_k": 4, "top_p": 0.8}])
def test_case_26_the_ratio_is_1_when_tokens_are_cut_off(options):
    policy = tiny.talker(**options)
    policy.model.generation_config.repetition_penalty = 5.0  # which must not count
    steps = policy(prompts())
    assert steps["action_choices"].max() < 8
    torch.testing.assert_close(policy.log_prob(steps), steps["action_log_prob"], atol=1e-5, rtol=0)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.lists(st.integers(-40, 40), min_size=2, max_size=6, unique=True),
    st.integers(1, 7),
    st.sampled_from([0.33, 0.9, 1.0]),
)
def test_draws_follow_the_truncated_distribution(tenths, top_k, top_p):
    logits = torch.tensor([tenths]) / 10
    kept = transformers.TopKLogitsWarper(top_k)(None, logits)
    wanted = transformers.TopPLogitsWarper(top_p)(None, kept).softmax(-1)[0]
    token, log_prob, choices = draw(logits.expand(4000, -1), top_k, top_p, False)
    assert (token.bincount(minlength=len(tenths)) / 4000 - wanted).abs().max() < 0.04
    torch.testing.assert_close(log_prob.exp(), wanted[token])
    torch.testing.assert_close(log_prob_among(logits.expand(4000, -1), token, choices), log_prob)


def test_a_token_that_would_now_be_cut_off_keeps_a_finite_score():
    found = log_prob_among(
        torch.tensor([[1.0, 2, 3, 6]]).log(), torch.tensor([0]), torch.tensor([2])
    )
    assert found.exp().item() == pytest.approx(1 / 7)


def test_no_more_than_a_chunk_of_logits_is_made_or_kept(monkeypatch):
    monkeypatch.setattr("canter._llm.policy._CHUNK", 5)
    policy = ChatPolicy(tiny.model(vocabulary=999), tiny.tokenizer(), max_new_tokens=6, lora=2)
    steps, made, kept = policy(prompts()), [], []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            out = function(*args, **kwargs or {})
            if isinstance(out, torch.Tensor) and out.shape[-1:] == (999,) and not out._is_view():
                made.append(out.numel() // 999)
            return out

    with (
        Watch(),
        torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x),
    ):
        policy.log_prob(steps).sum().backward()
    assert max(set(made) - {32}) == 5  # the head's own weight is 32 wide
    assert not [x.shape for x in kept if x.shape[-1:] == (999,) and len(x) != 32]


def test_a_graph_that_is_dropped_frees_its_cache():
    policy, caches = tiny.talker(gradient_checkpointing=True), []
    policy.model.register_forward_hook(lambda _, __, out: caches.append(weakref.ref(out.cache)))
    policy.log_prob(policy(prompts()))
    gc.collect()
    assert [cache() for cache in caches] == [None] * len(caches) != []


def test_what_prompts_share_is_read_once():
    policy, shapes = tiny.talker(max_new_tokens=1), []
    policy.model.model.embed_tokens.register_forward_hook(
        lambda _, x, __: shapes.append(x[0].shape)
    )
    steps = prompts(copies=8)
    steps["prompt"][:, 17] = steps["prompt_length"] % 5 + 3
    policy.log_prob(policy(steps))
    assert shapes == [(1, 17), (3, 8)] * 2


def test_trained_weights_are_float32_under_bfloat16():
    for lora in (None, 2):
        policy = ChatPolicy(tiny.model().bfloat16(), tiny.tokenizer(), max_new_tokens=3, lora=lora)
        assert policy.dtype == torch.bfloat16
        for p in policy.parameters():
            assert p.dtype == (torch.float32 if p.requires_grad else torch.bfloat16)
        steps = policy(prompts())
        torch.testing.assert_close(
            policy.log_prob(steps), steps["action_log_prob"], atol=0.02, rtol=0
        )


def test_a_saved_model_and_a_saved_adapter_load_anywhere(tmp_path):
    whole = tiny.talker(changes={"tie_word_embeddings": True})
    whole.save(tmp_path / "whole")
    adapted = ChatPolicy(tmp_path / "whole", max_new_tokens=6, lora=2)
    steps = adapted(prompts())
    torch.testing.assert_close(whole.log_prob(steps), steps["action_log_prob"])
    for _ in range(2):  # the second save replaces the first
        for p in adapted.parameters():
            p.data += 0.1 * p.requires_grad * torch.randn_like(p)
        adapted.save(tmp_path / "adapter")
    with pytest.raises(UsageError, match="holds an adapter"):
        whole.save(tmp_path / "adapter")
    with pytest.raises(UsageError, match="holds a whole model"):
        adapted.save(tmp_path / "whole")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["adapter", "whole"]
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    torch.testing.assert_close(
        theirs(steps["prompt"]).logits, adapted.model(steps["prompt"]).logits
    )
    again = ChatPolicy(tmp_path / "adapter")
    torch.testing.assert_close(again.log_prob(steps), adapted.log_prob(steps))
    assert {"lora" in name for name, p in again.named_parameters() if p.requires_grad} == {True}


def test_a_models_own_code_stays_off_and_pickles_unread(tmp_path):
    tiny.talker().save(tmp_path)
    config = json.loads(text := (tmp_path / "config.json").read_text())
    config |= {
        "model_type": "own",
        "auto_map": {"AutoConfig": "own.A", "AutoModelForCausalLM": "own.B"},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text("raise SystemExit('it ran')")
    with pytest.raises(UsageError, match=r"code of its own.*trust_remote_code=True"):
        ChatPolicy(tmp_path)
    (tmp_path / "config.json").write_text(text)
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(UsageError, match=r"cannot load the model.*safetensors"):
        ChatPolicy(tmp_path)


def test_mistakes_are_named():
    for options, message in [
        ({"temperature": 0}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"top_k": 0}, "top_k"),
        ({"max_new_tokens": 10**9}, "max_new_tokens"),
        ({"dtype": torch.float16}, "dtype"),
        ({"lora": "yes"}, "lora must be"),
    ]:
        with pytest.raises(UsageError, match=message):
            tiny.policy(**options)
    with pytest.raises(UsageError, match="no such folder"):
        ChatPolicy("./no/such/model")
    with pytest.raises(UsageError, match="pass its tokenizer"):
        ChatPolicy(tiny.model())
    policy = tiny.talker()
    policy.model.lm_head.weight.data[0] = math.nan
    with pytest.raises(NonFiniteError, match="logits are not finite"):
        policy(prompts())
