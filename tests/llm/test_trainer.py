import csv
import json
import math
import runpy
import shutil
import sys

import pages
import peft
import pytest
import torch
import transformers
from llm import tiny
from toys import ROOT

from canter._errors import NonFiniteError, UsageError
from canter.llm import ChatPolicy, GRPOTrainer
from canter.trainers import resume

pytestmark = pytest.mark.llm

# Say the last digit, and stop.
ROWS = [{"prompt": f"{n * 37 % 64:06b}", "answer": str(n % 2)} for n in range(64)]


def correct(reply, answer):
    return reply == answer


def close(reply, answer):
    return reply[:1] == answer


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("base")
    tiny.talker(changes={"initializer_range": 0.1, "tie_word_embeddings": True}).save(folder)
    return folder


def new(base, prompts=ROWS, **settings):
    common = {"reward": [correct, close], "max_new_tokens": 2, "lr": 3e-3, "total_frames": 48}
    common |= {"num_prompts": 2, "micro_batch_size": 64, "progress": False}
    return GRPOTrainer(prompts, **{"model": base} | common | settings)


def rows(out):
    with (out / "metrics.csv").open() as file:
        return [row | {"seconds": ""} for row in csv.DictReader(file)]


def test_a_tiny_model_learns(base):
    trainer = new(base, held_out=20, num_prompts=8, total_frames=64 * 80)
    assert trainer.evaluate().mean_return < 0.7
    metrics = trainer.train()
    assert trainer.evaluate().mean_return > 1.8
    assert metrics["reward/correct"] + metrics["reward/close"] == pytest.approx(metrics["return"])


@pytest.mark.parametrize("lora", [0, 2])
def test_a_resumed_run_is_the_same_and_its_result_loads(base, tmp_path, lora):
    (file := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    settings = {"lora": lora, "kl_coeff": 0.1, "epochs": 2, "held_out": 4, "eval_every": 32}
    whole = new(base, file, out=tmp_path / "whole", **settings)
    whole.add_hook("update", lambda t: best.update(t._recorder.best.weights), every=32)
    best = {}
    whole.train()
    out = tmp_path / "parts"
    new(base, file, out=out, total_frames=16, **settings).train()
    with pytest.raises(UsageError, match=r"pass it again|trust"):
        resume(out)
    resume(out, reward=[correct, close], total_frames=48, progress=False).train()
    assert rows(out) == rows(tmp_path / "whole")
    assert float(rows(out)[-1]["kl"]) > 0

    kind = peft.AutoPeftModelForCausalLM if lora else transformers.AutoModelForCausalLM
    for name, weights in (("policy", whole._data.weights()), ("best", best)):
        loaded = kind.from_pretrained(out / name).state_dict()
        assert all(torch.equal(loaded[key], value) for key, value in weights.items())
    assert not all(torch.equal(best[key], value) for key, value in whole._data.weights().items())
    assert transformers.AutoTokenizer.from_pretrained(out / "policy").chat_template == tiny.TEMPLATE


def test_a_run_goes_on_only_with_its_own_model_and_prompts(base, tmp_path):
    def objects(net):
        return {"model": net, "tokenizer": tiny.tokenizer("ua:01"), "reward": lambda x: len(x)}

    def loaded():
        return transformers.AutoModelForCausalLM.from_pretrained(base)

    new(base, out=tmp_path, lora=2, **objects(loaded())).train()
    assert resume(tmp_path, env=ROWS, **objects(loaded())).frames == 48
    with pytest.raises(UsageError, match="prompts are not"):
        resume(tmp_path, env=ROWS[::-1], **objects(loaded()))
    with pytest.raises(UsageError, match="model is not"):
        resume(tmp_path, env=ROWS, **objects(tiny.model(vocabulary=8, tie_word_embeddings=True)))


@pytest.mark.parametrize("checkpointing", [False, True])
def test_micro_batches_do_not_change_the_gradient(base, checkpointing):
    def gradient(**settings):
        trainer, found = new(base, reward=len, total_frames=16, max_new_tokens=5, **settings), []
        trainer.optimizer.register_step_pre_hook(
            lambda *_: found.extend(p.grad.flatten() for p in trainer.policy.parameters())
        )
        return trainer.train()["grad_norm"] * torch.cat(found)

    whole, parts = gradient(), gradient(micro_batch_size=3, gradient_checkpointing=checkpointing)
    assert (whole - parts).norm() < 1e-4 * whole.norm()


def test_equal_rewards_and_bad_gradients_change_no_weight(base):
    before = ChatPolicy(base).state_dict()
    flat, broken = new(base, reward=lambda reply: 0.1), new(base, reward=len)
    assert flat.train()["loss_objective"] == 0
    broken.policy.model.model.norm.weight.register_hook(lambda gradient: gradient * math.nan)
    with pytest.raises(NonFiniteError, match="was not applied"):
        broken.train()
    for trainer in (flat, broken):
        torch.testing.assert_close(trainer.policy.state_dict(), before, rtol=0, atol=0)


def test_mistakes_leave_no_folder(base, tmp_path):
    for settings, message in [
        ({"reward": ()}, "model and reward"),
        ({"held_out": 64}, "leaves none"),
        ({"group_size": 1}, "group_size"),
        ({"lora_rank": 4}, 'unknown key "lora_rank"'),
        (
            {"prompts": [*ROWS, {"prompt": "0" * 2000, "answer": ""}], "held_out": 1},
            r"prompts\[64\]",
        ),
    ]:
        with pytest.raises(UsageError, match=message):
            new(base, out=tmp_path / "run", **settings)
    assert not any(tmp_path.iterdir())


def test_the_example_runs_on_the_real_model(monkeypatch, tmp_path):
    words = ["--steps", "1", "--held-out", "2", "--out", str(tmp_path)]
    monkeypatch.setattr(sys, "argv", ["grpo.py", *words])
    trainer = runpy.run_path(ROOT / "examples/grpo.py")["trainer"]
    assert trainer.config.model == "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert trainer.metrics["grad_norm"] > 0
    assert trainer.metrics["clip_fraction"] == 0
    step = trainer.batch[0, 0]
    with torch.no_grad(), trainer.policy.model.disable_adapter():
        expected = tiny.slow_log_prob(trainer.policy, step)
    torch.testing.assert_close(
        step["action_log_prob"][: len(expected)], expected, atol=1e-3, rtol=0
    )
    assert (tmp_path / "policy/adapter_model.safetensors").exists()


def test_a_run_of_format_1_still_resumes(tmp_path):
    run = shutil.copytree(ROOT / "tests/fixtures/grpo-run-v1", tmp_path / "run")
    net = tiny.model(vocabulary=8, hidden_size=4, intermediate_size=4, num_hidden_layers=1)
    objects = {"model": net, "tokenizer": tiny.tokenizer("ua:01"), "reward": [correct, close]}
    trainer = resume(run, env=ROWS, total_frames=32, progress=False, **objects)
    assert trainer.frames == 16
    trainer.train()
    assert trainer.batch["group"].unique().tolist() == [2, 3]


def test_the_manual_runs(tmp_path, monkeypatch):
    """On a tiny model, in place of the real one."""
    tiny.policy().save(tmp_path / "tiny")
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/llm.md").read_text().replace("HuggingFaceTB/SmolLM2-135M-Instruct", "tiny")
    pages.run(page)
    assert rows(tmp_path / "runs/doubles")[-1]["frames"] == "192"
    assert (tmp_path / "adder/adapter_model.safetensors").exists()
