"""TorchRL's own example scripts on both libraries, with only the imports changed.

python benchmarks/scripts.py FOLDER [--results FILE] [--imports] [NAME ...]

FOLDER is `sota-implementations` of a checkout of TorchRL 0.15. Run it with the peers' Python. Each
script runs under its own Hydra config, with the overrides in `SCRIPTS`. `--imports` only counts
the files under FOLDER whose imports from TorchRL all exist in canter.
"""

import argparse
import ast
import importlib
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import header, remembered, row

SMALL = "env.name=Pendulum-v1 collector.init_random_frames=1000 collector.total_frames=7000"
NARROW = "optim.batch_size=128 optim.lr=1e-3"
SCRIPTS = {  # the script, its overrides, and the end of the name of the training return's log
    "ppo": ("ppo/ppo_mujoco.py", "env.env_name=Hopper-v4 collector.total_frames=20480", "reward"),
    "dqn": ("dqn/dqn_cartpole.py", "collector.total_frames=60000", "episode_reward"),
    "sac": (
        "sac/sac.py",
        f"{SMALL} collector.total_frames=4000 collector.frames_per_batch=200",
        "reward",
    ),
    "a2c": (
        "a2c/a2c_mujoco.py",
        "env.env_name=InvertedPendulum-v4 collector.total_frames=25600",
        "reward",
    ),
    "td3": ("td3/td3.py", f"{SMALL} {NARROW} network.hidden_sizes=[64,64]", "reward"),
    "ddpg": ("ddpg/ddpg.py", f"{SMALL} {NARROW} network.hidden_sizes=[64,64]", "reward"),
    "discrete_sac": (
        "discrete_sac/discrete_sac.py",
        "env.library=gymnasium collector.total_frames=4000 network.hidden_sizes=[64,64] " + NARROW,
        "reward",
    ),
    "iql": ("iql/iql_online.py", f"{SMALL} {NARROW} model.hidden_sizes=[64,64]", "reward"),
    "cql": (
        "cql/cql_online.py",
        f"{SMALL} collector.total_frames=3000 optim.batch_size=32 model.hidden_sizes=[64,64]",
        "reward",
    ),
    "mappo": (
        "multiagent/mappo_ippo.py",
        "collector.frames_per_batch=6000 collector.n_iters=8 train.num_epochs=10 "
        "train.minibatch_size=400 train.lr=3e-4 "
        "eval.evaluation_episodes=1 eval.evaluation_interval=1000",
        "episode_reward_mean",
    ),
}
# That script always films an evaluation, which TorchRL can write only with torchcodec and FFmpeg.
WITHOUT_VIDEO = """
import os, runpy, sys
from {}.record.loggers.csv import CSVLogger
CSVLogger.log_video = lambda *arguments, **options: None
del sys.argv[0]
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def converted(folder, target):
    shutil.copytree(folder, target)
    for file in target.rglob("*.py"):
        text = file.read_text("utf-8")
        file.write_text(re.sub(r"(?m)^(\s*(?:from|import) )torchrl\b", r"\1canter", text), "utf-8")
    return target


def run(folder, name, library):
    """The seconds of the whole process, and the mean return in the first and the last quarter."""
    script, overrides, log = SCRIPTS[name]
    command = [sys.executable, folder / script, "logger.backend=csv", *overrides.split()]
    if name == "mappo":
        command[1:1] = ["-c", WITHOUT_VIDEO.format(library)]
    with tempfile.TemporaryDirectory() as work:
        began = time.perf_counter()
        done = subprocess.run(command, cwd=work, capture_output=True, text=True)
        seconds = time.perf_counter() - began
        if done.returncode:
            sys.exit(f"{script} failed:\n{done.stderr[-3000:]}")
        (file,) = (
            x for x in Path(work).rglob(f"*{log}.csv") if "train" in str(x.relative_to(work))
        )
        returns = [float(line.split(",")[1]) for line in file.read_text().splitlines()]
    quarter = max(len(returns) // 4, 1)
    first, last = statistics.mean(returns[:quarter]), statistics.mean(returns[-quarter:])
    return {"seconds": seconds, "first": first, "last": last}


def resolves(file):
    """None for a file that imports nothing from TorchRL."""
    wanted = []
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and (node.module or "").split(".")[0] == "torchrl":
            wanted += [(node.module, alias.name) for alias in node.names]
    try:
        found = [hasattr(importlib.import_module("canter" + m[7:]), name) for m, name in wanted]
    except ImportError:
        return False
    return all(found) if found else None


def main(folder, names, results, imports):
    if imports:
        found = [resolves(file) for file in folder.rglob("*.py")]
        print(f"{found.count(True)} of {len(found) - found.count(None)} files")
        return
    header("Script", "TorchRL, s", "canter, s", "Speed", "TorchRL's return", "canter's return")
    with tempfile.TemporaryDirectory() as work:
        folders = {"torchrl": folder.absolute(), "canter": converted(folder, Path(work, "canter"))}
        for name in names or SCRIPTS:
            theirs, ours = (
                remembered(results, f"{name} {library}", lambda: run(own, name, library))  # noqa: B023
                for library, own in folders.items()
            )
            times = (f"{own['seconds']:.0f}" for own in (theirs, ours))
            returns = (f"{own['first']:.1f} to {own['last']:.1f}" for own in (theirs, ours))
            row(name, *times, f"{theirs['seconds'] / ours['seconds']:.1f}x", *returns)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--results", type=Path)
    parser.add_argument("--imports", action="store_true")
    main(**vars(parser.parse_intermixed_args()))
