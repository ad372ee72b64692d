"""Teach a small chat model to name the last word of a list, from rewards alone.

python examples/grpo.py --out runs/last-word
"""

import argparse
import random
import time

from canter.llm import GRPOTrainer

SEEN = """cat dog sun box car pen cup tree fish milk king road door rain moon book bird ship lamp
salt rock wind farm song hand cake star fire snow ring wall desk corn gold hill frog"""
UNSEEN = (
    "horse bread river chair glass apple train cloud stone paper grass knife shoe bell wolf lake"
)


def questions(words, count, chance):
    for _ in range(count):
        some = chance.sample(words.split(), chance.randint(3, 6))
        messages = [
            {"role": "system", "content": ""},  # or the template adds a long one
            {"role": "user", "content": "Last word: old hat sea leg"},
            {"role": "assistant", "content": "leg"},  # shows the form of an answer
            {"role": "user", "content": f"Last word: {' '.join(some)}"},
        ]
        yield {"prompt": messages, "answer": some[-1]}


def correct(reply, answer):
    return reply.strip() == answer


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--prompts", type=int, default=8, help="in each step")
parser.add_argument("--held-out", type=int, default=200)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--device", default="cpu")
parser.add_argument("--out", help="a folder for the run")
args = parser.parse_args()

# The held-out lists are made of words that training never shows.
chance = random.Random(0)
rows = [*questions(SEEN, 1000, chance), *questions(UNSEEN, args.held_out, chance)]

trainer = GRPOTrainer(
    rows,
    model=args.model,
    reward=correct,
    held_out=args.held_out,
    total_frames=args.steps * args.prompts * 8,
    num_prompts=args.prompts,
    group_size=8,
    micro_batch_size=64,
    max_new_tokens=4,
    lora=8,
    lr=2e-4,
    seed=args.seed,
    device=args.device,
    out=args.out,
)
before = trainer.evaluate().mean_return
trainer.train()
after = trainer.evaluate().mean_return
print(f"{time.process_time():.0f} CPU seconds; held-out reward before and after:")
print(f"{before:.3f} {after:.3f}")
