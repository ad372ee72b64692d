"""What a run survives, and what that costs.

`python benchmarks/runs.py kills [ALGO ENV KEY=VALUE ...]` kills 30 runs, each at a random moment,
resumes them, and compares them with one left alone. `... cost` gives the share of a run that its
checkpoints take.
"""

import csv
import multiprocessing
import os
import random
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from common import header, row

from canter import trainers
from canter.cli import main

# Forked from a process that has imported canter, so that no kill is spent on Python's start.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["canter.cli", "canter.trainers", "torch._dynamo", "numba"])
KILLS = 30
KILLED = [
    *("dqn", "CartPole-v1", "total_frames=2000", "warmup_frames=500", "replay.capacity=1200"),
    *("replay.prioritized=true", "replay.n_steps=3", "checkpoint_every=64", "eval_every=500"),
    "eval_episodes=1",
]
# Updates are rare here, so that the time goes to filling the buffer and saving weighs the most.
FULL = {"total_frames": 1_500_000, "warmup_frames": 1_000_000, "num_envs": 16}
FULL |= {
    "compile": False,
    "frames_per_batch": 256,
    "updates_per_frame": 1 / 256,
    "replay": {"capacity": 10**6},
}


def command(words):
    with open(os.devnull, "w") as sys.stdout:
        main(words)


def quietly(words):
    with open(os.devnull, "w") as sys.stderr:
        command(words)


def run(*words, seconds=None):
    """Whether the command was still running after `seconds`, and so was killed."""
    process = PROCESSES.Process(target=quietly, args=([str(word) for word in words],))
    process.start()
    process.join(seconds)
    process.kill()
    process.join()
    if process.exitcode > 0:
        command([str(word) for word in words])  # again, to show the error
    return process.exitcode < 0


def result(out):
    rows = csv.DictReader((out / "metrics.csv").read_text().splitlines())
    policies = [(out / f"{name}.safetensors").read_bytes() for name in ("policy", "best")]
    return policies, [row | {"seconds": None} for row in rows]


def kills(folder):
    train, draw = ["train", *(sys.argv[2:] or KILLED)], random.Random(0)
    run(*train, "--out", folder / "warming")
    began = time.perf_counter()
    run(*train, "--out", folder / "alone")
    seconds, expected = time.perf_counter() - began, result(folder / "alone")
    print(*train, "\n")
    header("Kill", "After, s", "Checkpoint", "While saving", "Identical", packages=("torch",))
    same = []
    while len(same) < KILLS:
        out, moment = Path(tempfile.mkdtemp(dir=folder)), draw.uniform(0, seconds)
        if not run(*train, "--out", out, seconds=moment):
            continue
        newest = max((int(path.name) for path in out.glob("checkpoints/[0-9]*")), default="none")
        saving = any(out.rglob("*.tmp"))
        if (out / "config.yaml").exists():
            run("resume", out, "--trust-code")
        else:
            run(*train, "--out", out)
        same.append(result(out) == expected)
        row(len(same), f"{moment:.2f}", newest, "yes" if saving else "", same[-1])
    print(f"\n{sum(same)} of {KILLS} identical")
    sys.exit(not all(same))


def saving_cost(out, name, env, settings):
    with getattr(trainers, name)(env, out=out, progress=False, **settings) as trainer:
        seen = set()
        trainer.add_hook(
            "update", lambda t: seen.update(os.listdir(out / "checkpoints")), every=999
        )
        trainer.train()
    newest = max((out / "checkpoints").iterdir())
    size = sum(file.stat().st_size for file in newest.rglob("*") if file.is_file())
    total = sum(trainer.timings.values())
    share = f"{trainer.timings['saving'] / total:.1%}"
    return (
        f"{trainer.frames:,}",
        f"{total:.0f}",
        len(seen | {newest.name}) - 1,
        f"{size / 1e6:.1f}",
        share,
    )


def cost(folder):
    header("Run", "Frames", "Seconds", "Checkpoints", "Last, MB", "Saving", packages=("torch",))
    for index, (label, *job) in enumerate(
        [
            ("PPO, CartPole-v1", "PPOTrainer", "CartPole-v1", {}),
            ("PPO, native CartPole", "PPOTrainer", "native/CartPole-v1", {"total_frames": 3e6}),
            ("DQN, CartPole-v1, a million rows", "DQNTrainer", "CartPole-v1", FULL),
            ("SAC, HalfCheetah-v5, a million rows", "SACTrainer", "HalfCheetah-v5", FULL),
        ]
    ):
        row(label, *apart(saving_cost, folder / str(index), *job))


def apart(function, *arguments):
    with ProcessPoolExecutor(1, PROCESSES) as pool:
        return pool.submit(function, *arguments).result()


if __name__ == "__main__":
    if sys.argv[1:2] not in (["kills"], ["cost"]):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        {"kills": kills, "cost": cost}[sys.argv[1]](Path(scratch))
