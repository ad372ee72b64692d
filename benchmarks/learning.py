"""What each algorithm learns with its default settings.

python benchmarks/learning.py [--results FILE] [WORD ...]

runs the rows whose names hold all the words. With `--results`, finished runs are kept in that
file and not made again, so several processes can share the work.
"""

import argparse
import os
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from common import header, remembered, row

from canter.collectors import Collector
from canter.data import write_minari
from canter.envs import GymEnv
from canter.trainers import Trainer

EXAMPLES = Path(__file__).parent.parent / "examples"
RECALL, DATASET = f"{EXAMPLES}/memory_env.py:Recall", "pendulum/mixed-v0"
ROWS = [  # algorithm, env, the settings that are given, seeds, target
    *((name, "CartPole-v1", {}, 3, 475) for name in ("ppo", "a2c", "reinforce", "dqn", "sac")),
    *((name, "Pendulum-v1", {}, 3, -200) for name in ("sac", "td3", "ddpg", "redq")),
    ("ppo", "Pendulum-v1", {}, 3, -250),
    ("ppo", "LunarLander-v3", {"total_frames": 1_000_000}, 3, 200),
    ("dqn", "LunarLander-v3", {}, 3, 200),
    *(
        (name, "Pendulum-v1", {"dataset": DATASET}, 3, "the dataset's mean")
        for name in ("iql", "cql")
    ),
    ("ppo", RECALL, {"total_frames": 40_000}, 3, None),
    *(
        ("ppo", RECALL, {"recurrent": kind, "total_frames": 40_000}, 3, 0.95)
        for kind in ("lstm", "gru")
    ),
    ("dqn", RECALL, {"recurrent": "gru", "total_frames": 10_000}, 3, 0.95),
    ("ppo", f"{EXAMPLES}/my_env.py:MyEnv", {}, 3, None),
    ("ppo", "Hopper-v5", {"total_frames": 1_000_000}, 1, 2000),
    ("sac", "HalfCheetah-v5", {}, 1, 4000),
]
PUBLISHED = {  # RL Baselines3 Zoo's benchmark: return and frames
    ("ppo", "CartPole-v1"): "500 at 100k",
    ("a2c", "CartPole-v1"): "500 at 500k",
    ("dqn", "CartPole-v1"): "500 at 50k",
    ("sac", "Pendulum-v1"): "-157 at 20k",
    ("td3", "Pendulum-v1"): "-152 at 20k",
    ("ddpg", "Pendulum-v1"): "-152 at 20k",
    ("ppo", "Pendulum-v1"): "-172 at 100k",
    ("ppo", "LunarLander-v3"): "242 at 1M",
    ("dqn", "LunarLander-v3"): "154 at 100k",
    ("ppo", "Hopper-v5"): "2,410 at 1M",
    ("sac", "HalfCheetah-v5"): "9,535 at 1M",
}


def swing_up(observation):
    """A controller for Pendulum: it pumps energy in, and balances near the top."""
    cos, sin, speed = observation.unbind(-1)
    pump = -speed.sign() * (speed.square() / 2 + 15 * (cos - 1))
    hold = -10 * sin.atan2(cos) - 2 * speed
    return hold.where(cos > 0.85, pump).clamp(-2, 2).unsqueeze(-1)


def make_dataset():
    """50 episodes each in which 100%, 60% and 10% of the controller's actions are random."""
    torch.manual_seed(0)
    batches = []
    for seed, chance in enumerate((1.0, 0.6, 0.1)):

        def policy(td, chance=chance):
            random = torch.rand(()) < chance
            action = 4 * torch.rand(1) - 2 if random else swing_up(td["observation"])
            return td.set("action", action)

        env = GymEnv("Pendulum-v1")
        with Collector(env, policy, frames_per_batch=10_000, compile_policy=False) as collector:
            collector.set_seed(seed)
            batches.append(collector.next())
    write_minari(DATASET, batches, env_id="Pendulum-v1")
    return sum(batch["next", "reward"].sum().item() for batch in batches) / 150


def run(algorithm, env, settings, seed):
    began = time.process_time()
    with Trainer(algorithm, env, seed=seed, eval_every=0, progress=False, **settings) as trainer:
        trainer.train()
        seconds = time.process_time() - began
        score = trainer.evaluate(100).mean_return
    return {"frames": trainer.frames, "seconds": seconds, "return": score}


def main(words, results):
    columns = "Algorithm", "Env", "Frames", "Median", "Seeds", "Target", "Published", "CPU seconds"
    header(*columns, packages=["torch"])
    mean = None
    for algorithm, env, settings, seeds, target in ROWS:
        command = " ".join([algorithm, *(f"{key}={x}" for key, x in settings.items())])
        label = env.rpartition(":")[2]
        if not all(word in [label, *command.split()] for word in words):
            continue
        if "dataset" in settings:
            target = mean = round(make_dataset()) if mean is None else mean
        runs = [
            remembered(
                results, f"{command} {label} {seed}", partial(run, algorithm, env, settings, seed)
            )
            for seed in range(seeds)
        ]
        scores = [found["return"] for found in runs]
        median = statistics.median(scores)
        digits = 2 if max(map(abs, scores)) <= 1 else 0
        row(
            f"`{command}`",
            label,
            f"{runs[0]['frames']:,}",
            f"{median:,.{digits}f}",
            " / ".join(f"{score:.{digits}f}" for score in scores),
            "" if target is None else f"{target:,}" + (" (missed)" if median < target else ""),
            PUBLISHED.get((algorithm, label), ""),
            f"{statistics.median(found['seconds'] for found in runs):.0f}",
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--results", type=Path)
    with tempfile.TemporaryDirectory() as os.environ["MINARI_DATASETS_PATH"]:
        main(**vars(parser.parse_args()))
