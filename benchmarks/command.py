"""The wall time of whole commands, start-up included."""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import header, row

EXAMPLES = Path(__file__).parent.parent / "examples"
CANTER = [sys.executable, "-m", "canter"]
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


def run(command, folder, **env):
    start = time.perf_counter()
    options = {"cwd": folder, "env": os.environ | env, "capture_output": True, "text": True}
    out = subprocess.run(command, check=True, **options).stdout
    return time.perf_counter() - start, out


def times(folder):
    train, example = [*CANTER, "train", "ppo", "CartPole-v1"], [sys.executable, EXAMPLES / "ppo.py"]
    caches = {
        name: f"{folder}/{name}"
        for name in ("CANTER_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "NUMBA_CACHE_DIR")
    }
    header(
        "100,000 frames of CartPole-v1",
        "Seconds",
        "Return",
        packages=("torch", "stable-baselines3"),
    )
    for label, command in [
        ("default (`compile=auto`), cold cache", train),
        ("default (`compile=auto`), warm cache", train),
        ("`compile=false`", [*train, "compile=false"]),
        ("`compile=true`, cold cache", [*train, "compile=true"]),
        ("`compile=true`, warm cache", [*train, "compile=true"]),
        ("`examples/ppo.py`", example),
        ("Stable-Baselines3, tuned", [sys.executable, "-c", PEER]),
    ]:
        seconds, out = run(command, folder, **caches)
        row(label, f"{seconds:.1f}", re.findall(r"mean return ([-\d.]+\d)", out)[-1])


def help_time(folder):
    times = sorted(run([*CANTER, "--help"], folder)[0] for _ in range(21))
    print(f"\n`canter --help`, 21 runs: median {times[10]:.2f} s, slowest {times[-1]:.2f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        times(scratch)
        help_time(scratch)
