"""GRPO beside TRL's GRPOTrainer: the loss on one batch, the time of a step, and peak memory.

python benchmarks/grpo.py [loss] [lora] [lora+checkpointing] [full] [full+checkpointing]
"""

import argparse
import contextlib
import copy
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import zlib

from common import header, row

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CASES = ("loss", "lora", "lora+checkpointing", "full", "full+checkpointing")
GROUP = 8


def prompts(count):
    text = (
        "A baker makes {} loaves a day and sells each for {} coins. On Sundays she makes half as "
        "many. How much does she earn in a week? Explain each step."
    )
    return [[{"role": "user", "content": text.format(20 + 2 * n, 3 + n)}] for n in range(count)]


def noise(reply):
    """Rewards that differ within every group, so that canter can leave out no reply."""
    return zlib.crc32(reply.encode()) / 2**32


def load(lora):
    import peft
    import torch
    import transformers

    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    if lora:
        config = peft.LoraConfig(
            r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"
        )
        model = peft.get_peft_model(model, config)
    return model, transformers.AutoTokenizer.from_pretrained(MODEL)


def train_trl(model, tokenizer, rows, reward, after_step, **settings):
    """Returns what it logged for each step."""
    import datasets
    import transformers
    import trl

    class Steps(transformers.TrainerCallback):
        def on_step_end(self, *arguments, **keywords):
            after_step()

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        config = trl.GRPOConfig(
            output_dir=folder,
            report_to="none",
            save_strategy="no",
            logging_steps=1,
            disable_tqdm=True,
            use_cpu=True,
            bf16=False,
            lr_scheduler_type="constant",
            shuffle_dataset=False,
            **settings,
        )
        data = datasets.Dataset.from_list([{"prompt": prompt} for prompt in rows])
        trainer = trl.GRPOTrainer(
            model, reward, config, data, processing_class=tokenizer, callbacks=[Steps()]
        )
        trainer.train()
    return [entry for entry in trainer.state.log_history if "loss" in entry]


def measure(side, case, args):
    """Runs in a process of its own, whose peak memory is the result."""
    model, tokenizer = load(case.startswith("lora"))
    rows, checkpointing = prompts(args.prompts * args.steps), case.endswith("checkpointing")
    times, tokens = [], []

    def after_step(*_):
        times.append(time.process_time())

    if side == "trl":

        def reward(completions, completion_ids, **_):
            tokens.append(statistics.fmean(map(len, completion_ids)))
            return [noise(messages[-1]["content"]) for messages in completions]

        train_trl(
            *(model, tokenizer, rows, reward, after_step),
            max_steps=args.steps,
            num_generations=GROUP,
            per_device_train_batch_size=args.micro_batch,
            gradient_accumulation_steps=args.prompts * GROUP // args.micro_batch,
            max_completion_length=args.tokens,
            learning_rate=1e-6,
            activation_checkpointing=checkpointing,
        )
    else:
        from canter.llm import GRPOTrainer

        trainer = GRPOTrainer(
            rows,
            model=model,
            tokenizer=tokenizer,
            reward=noise,
            total_frames=args.steps * args.prompts * GROUP,
            num_prompts=args.prompts,
            group_size=GROUP,
            micro_batch_size=args.micro_batch,
            max_new_tokens=args.tokens,
            lr=1e-6,
            gradient_checkpointing=checkpointing,
            progress=False,
        )
        trainer.add_hook("update", after_step)
        trainer.add_hook("update", lambda trainer: tokens.append(trainer.metrics["tokens"]))
        trainer.train()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20  # GiB, on Linux
    seconds = (times[-1] - times[0]) / (len(times) - 1)  # the first step warms up
    print(json.dumps([seconds, peak, statistics.fmean(tokens[1:])]))


def compare_losses(average, loss_type):
    """Two updates on replies that TRL drew. In the second, clipping and the KL take part."""
    import torch
    from tensordict import TensorDict

    from canter.llm import ChatEnv, ChatPolicy, GRPOLoss

    model, tokenizer = load(lora=True)
    policy = ChatPolicy(copy.deepcopy(model), tokenizer, max_new_tokens=8, temperature=0.8)
    questions = ("Is ice cold? Say yes or no.", "Say hi.")  # whose replies have unlike lengths
    system = {"role": "system", "content": "Be brief."}
    rows, drawn = [[system, {"role": "user", "content": text}] for text in questions], []

    def reward(completions, completion_ids, **_):
        drawn.extend(completion_ids)
        return [noise(messages[-1]["content"]) for messages in completions]

    logged = train_trl(
        *(model, tokenizer, rows, reward, lambda: None),
        max_steps=2,
        num_iterations=2,
        num_generations=4,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        max_completion_length=8,
        temperature=0.8,
        learning_rate=3e-4,
        epsilon=0.2,
        epsilon_high=0.28,
        beta=0.1,
        use_bias_correction_kl=False,
        loss_type=loss_type,
        activation_checkpointing=False,
    )
    env = ChatEnv(rows, policy, noise, num_prompts=2, group_size=4, shuffle=False)
    action = torch.tensor([ids + [0] * (8 - len(ids)) for ids in drawn])
    replies = TensorDict(action=action, action_length=torch.tensor([*map(len, drawn)]))
    batch = env.step(env.reset().update(replies))
    with torch.no_grad():
        batch["action_log_prob"] = policy.log_prob(batch)
    loss = GRPOLoss(policy, clip_epsilon=(0.2, 0.28), kl_coeff=0.1, average=average)
    optimizer = torch.optim.Adam([p for p in policy.parameters() if p.requires_grad], 3e-4)
    for step, theirs in enumerate(logged, 1):
        total = clipped = 0.0
        for part in loss.micro_batches(batch, 4):
            out = loss(part)
            (term := out["loss_objective"] + out["loss_kl"]).backward()
            total, clipped = total + term.item(), clipped + out["clip_fraction"].item()
        norm = torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0).item()
        optimizer.step()
        optimizer.zero_grad()
        numbers = total, theirs["loss"], norm, theirs["grad_norm"]
        row(average, step, f"{clipped:.0%}", *(f"{x:.6f}" for x in numbers))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--prompts", type=int, default=2, help="in each step")
    parser.add_argument("--tokens", type=int, default=64, help="the most in a reply")
    parser.add_argument("--micro-batch", type=int, default=8)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--side", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if set(args.cases) - set(CASES) or args.steps < 2:
        parser.error(f"the cases are {CASES}, and it takes at least 2 steps")
    if args.side:
        measure(args.side, args.cases[0], args)
        return
    packages = ("torch", "transformers", "peft", "trl")
    # First, since a process starts with the peak memory of its parent.
    if cases := [case for case in args.cases if case != "loss"]:
        columns = ("canter, s", "TRL, s", "Ratio", "canter, GiB", "TRL, GiB", "Ratio")
        header("Case", *columns, "Tokens a reply", packages=packages)
    for case in cases:
        sizes = [f"--{k.replace('_', '-')}={x}" for k, x in vars(args).items() if type(x) is int]
        command = [sys.executable, __file__, case, *sizes, "--side"]
        ours, theirs = (
            json.loads(subprocess.check_output([*command, side]).splitlines()[-1])
            for side in ("canter", "trl")
        )
        cells = []
        for a, b, target in zip(ours, theirs, (1, 0.8), strict=False):
            cells += [f"{a:.2f}", f"{b:.2f}", f"{a / b:.2f}" + " (missed)" * (a / b > target)]
        row(case, *cells, f"{ours[2]:.0f}, {theirs[2]:.0f}")
    if "loss" in args.cases:
        columns = ("Loss", "TRL's", "Gradient norm", "TRL's")
        header("Average", "Update", "Clipped", *columns, packages=packages)
        compare_losses("token", "dapo")
        compare_losses("sequence", "grpo")


if __name__ == "__main__":
    main()
