"""Whole commands and first compilations, with empty caches and no compiler on the PATH.

Run it in the peers' environment, as `make bench-commands` does. Times are medians.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import header, row, table

HERE = Path(__file__).resolve().parent
CANTER = [sys.executable, "-m", "canter"]
TRAIN = [*CANTER, "train", "ppo", "CartPole-v1"]
# Stable-Baselines3 with the settings of its RL Zoo for CartPole-v1.
PEER = """
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
model = PPO("MlpPolicy", make_vec_env("CartPole-v1", 8), n_steps=32, batch_size=256, n_epochs=20,
    gamma=0.98, gae_lambda=0.8, learning_rate=lambda left: left * 1e-3,
    clip_range=lambda left: left * 0.2, seed=0).learn(100_000)
print("mean return", evaluate_policy(model, make_vec_env("CartPole-v1", 10), 10)[0])
"""
# Both compile the PPO workload of training.py, and print the seconds that it took.
OUR_COMPILATION = """
import sys
from training import BATCH, ENVS, PPO, new_trainer
with new_trainer("PPO", sys.argv[1], num_envs=ENVS, **PPO) as trainer:
    trainer.add_hook("update", lambda t: t.stop(), every=4 * BATCH)
    trainer.train()
    print(trainer.timings["compiling"] if trainer.learner.captured else sys.exit("not captured"))
"""
REJAX_COMPILATION = """
import time
from training import NATIVE_FRAMES, rejax_training
train, key = rejax_training(NATIVE_FRAMES)
start = time.perf_counter()
train.lower(key).compile()
print(time.perf_counter() - start)
"""


def run(command, folder):
    """Seconds and output. Every cache is in `folder`, so a new folder makes a first run."""
    env = {name: x for name, x in os.environ.items() if name not in ("CC", "CXX")}
    for name in "CANTER_CACHE_DIR", "NUMBA_CACHE_DIR", "JAX_COMPILATION_CACHE_DIR", "PATH":
        env[name] = os.path.join(folder, name)
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), str(HERE)]))
    start = time.perf_counter()
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stderr}")
    return time.perf_counter() - start, done.stdout


def first_run(command):
    with tempfile.TemporaryDirectory() as folder:
        return run(command, folder)


def report(label, runs):
    """Print the row of a training command, and return its median seconds."""
    seconds = statistics.median(seconds for seconds, _ in runs)
    row(label, f"{seconds:.1f}", re.findall(r"mean return ([-\d.]+\d)", runs[-1][1])[-1])
    return seconds


def verdict(target, met):
    return f"{target}, {'met' if met else '**missed**'}"


def first_runs(repeats):
    train, first, second, eager = [*TRAIN, "total_frames=300000"], [], [], []
    header("300,000 frames of CartPole-v1", "Seconds", "Return", packages=["torch"])
    for _ in range(repeats):  # in turns, so that a slow moment on the machine hits them all
        with tempfile.TemporaryDirectory() as folder:
            first.append(run(train, folder))
            second.append(run(train, folder))
        eager.append(first_run([*train, "compile=false"]))
    cold = report("Default, first run", first)
    slowdown = cold / report("Default, second run", second)
    speedup = report("`compile=false`, first run", eager) / cold
    lines = [
        ("Speed over `compile=false`", f"{speedup:.2f}x", verdict("1.5x", speedup >= 1.5)),
        ("Time over the second run", f"{slowdown:.2f}x", verdict("at most 1.6x", slowdown <= 1.6)),
    ]
    print(f"\n{table(['The first run', 'Ratio', 'Target'], lines)}")


def compiling(repeats):
    def seconds(*words):
        outputs = (first_run([sys.executable, "-c", *words])[1] for _ in range(repeats))
        return statistics.median(float(out.split()[-1]) for out in outputs)

    columns = "Tracing and compiling PPO", "Seconds", "Share of rejax's", "Target"
    header(*columns, packages=("torch", "rejax", "jax"))
    theirs = seconds(REJAX_COMPILATION)
    row("rejax", f"{theirs:.1f}", "", "")
    for env in "CartPole-v1", "native/CartPole-v1":
        share = (ours := seconds(OUR_COMPILATION, env)) / theirs
        row(f"canter, {env}", f"{ours:.1f}", f"{share:.2f}", verdict("at most 0.5", share <= 0.5))


def tuned(repeats):
    packages = "torch", "stable-baselines3"
    header("100,000 frames of CartPole-v1, first run", "Seconds", "Return", packages=packages)
    for label, command in [
        ("`canter train ppo CartPole-v1`", TRAIN),
        ("`examples/ppo.py`", [sys.executable, HERE.parent / "examples/ppo.py"]),
        ("Stable-Baselines3, tuned", [sys.executable, "-c", PEER]),
    ]:
        report(label, [first_run(command) for _ in range(repeats)])


def help_time(repeats):
    times = sorted(first_run([*CANTER, "--help"])[0] for _ in range(21 * repeats))
    median, count = statistics.median(times), len(times)
    print(f"`canter --help`, {count} runs: median {median:.2f} s, slowest {times[-1]:.2f} s")


PARTS = {"first": first_runs, "compiling": compiling, "tuned": tuned, "help": help_time}


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; by default, all")
    parser.add_argument("--repeats", type=int, default=1, help="runs of each command")
    args = parser.parse_args(words)
    if unknown := [name for name in args.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}; there are {', '.join(PARTS)}")
    if args.repeats < 1:
        parser.error("--repeats is at least 1")
    for name in args.parts or PARTS:
        PARTS[name](args.repeats)
        print(flush=True)


if __name__ == "__main__":
    main()
