"""Sweeps and reports: their speed, their statistics, and what kills leave of them.

python benchmarks/studies.py [seeds] [overhead] [report] [kills] [coverage] [rliable]

`seeds` and `rliable` need the peers' Python. docs/experiments.md has the results.
"""

import json
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import header, row

SEEDS, FRAMES = 16, 500_000
CANTER = [sys.executable, "-m", "canter"]
REJAX = f"""
import jax, training
train, key = training.rejax_training({FRAMES})
jax.block_until_ready(jax.jit(jax.vmap(train))(jax.random.split(key, {SEEDS})))
"""


def timed(command, cores=None, **options):
    """The seconds and the peak megabytes of a whole process, which starts with empty caches."""
    pinned = cores and (lambda: os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores]))
    with tempfile.TemporaryDirectory() as cache:
        began, quiet = (
            time.perf_counter(),
            {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL},
        )
        env = os.environ | {"CANTER_CACHE_DIR": cache}
        process = subprocess.Popen(command, env=env, preexec_fn=pinned, **quiet, **options)
        peak = 0  # the kernel's own figure would count this process's memory in
        while process.poll() is None:
            if found := re.search(
                r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()
            ):
                peak = int(found[1]) / 1024
            time.sleep(0.05)
    assert process.returncode == 0, command
    return time.perf_counter() - began, peak


def like_rejax():
    import training

    return training.PPO | {"num_envs": training.ENVS, "hidden": [64, 64]}


def seeds(work):
    words = [f"{key}={value}" for key, value in like_rejax().items()]
    command = [*CANTER, "sweep", "ppo", "native/CartPole-v1", f"seeds=0..{SEEDS - 1}", *words]
    header("16 seeds of PPO, 500k frames each", "Seconds", packages=["torch", "rejax"])
    for cores in (2, 1):
        seconds, _ = timed([*command, f"total_frames={FRAMES}", "--out", work / str(cores)], cores)
        row(f"canter, {cores} of 2 cores", f"{seconds:.1f}")
    row(
        "rejax with vmap, 2 cores",
        f"{timed([sys.executable, '-c', REJAX], 2, cwd=Path(__file__).parent)[0]:.1f}",
    )


def overhead(work):
    """In one process, after a first trial. Each has another learning rate."""
    import canter.experiments._trial as trial
    from canter.experiments import sweep

    trainers, resume = [], trial.resume
    trial.resume = lambda *a, **k: trainers.append(resume(*a, **k)) or trainers[-1]
    options = {"seeds": [0], "total_frames": 4096, "compile": True, "workers": 1, "progress": False}
    sweep("ppo", "native/CartPole-v1", out=work / "first", **options)
    began, grid = time.perf_counter(), {"lr": [1e-4 * n for n in range(1, 11)]}
    sweep("ppo", "native/CartPole-v1", grid=grid, out=work / "more", **options)
    whole = (time.perf_counter() - began) / 10
    timings = [own.timings for own in trainers[1:]]
    training = np.mean(
        [sum(own.get(k, 0) for k in ("env", "policy", "env+policy", "update")) for own in timings]
    )
    tracing = np.mean([own.get("compiling", 0) + own.get("checking", 0) for own in timings])
    began = time.perf_counter()
    for own in trainers[1:]:
        own.evaluate(10)
    evaluating = (time.perf_counter() - began) / 10
    header("A further trial", "Seconds", packages=["torch"])
    parts = {
        "training": training,
        "final evaluation": evaluating,
        "tracing and self-checks": tracing,
    }
    for name, seconds in (parts | {"the rest": whole - sum(parts.values())}).items():
        row(name, f"{seconds:.2f}")


def report(work):
    """Runs with a whole config and 1,000 rows of 12 metrics, in settings of 10 seeds on 5 envs."""
    from canter._config.writing import as_yaml
    from canter.trainers import Trainer

    settings, numbers = Trainer("ppo", "CartPole-v1")._settings(), np.random.default_rng(0)
    names = ",".join(
        ["frames", "seconds", "return", "eval_return", *(f"loss_{i}" for i in range(8))]
    )
    header("Runs in a report", "Seconds", "Peak MB", packages=["torch"])
    for first, count in ((0, 100), (100, 1000)):
        for index in range(first, count):
            (run := work / "runs" / str(index // 10) / f"seed-{index % 10}").mkdir(parents=True)
            own = {
                "env": f"Env{index // 10 % 5}-v0",
                "lr": 1e-4 * (1 + index // 50),
                "seed": index % 10,
            }
            (run / "config.yaml").write_text(as_yaml({"version": 2} | settings | own))
            rows = numbers.normal(size=(1000, 12)).cumsum(0)
            rows[:, 0] = np.arange(1, 1001) * 100
            np.savetxt(run / "metrics.csv", rows, "%.7g", ",", header=names, comments="")
            final = {"frames": 100_000, "mean_return": rows[-1, 2], "returns": [0], "lengths": [1]}
            (run / "evaluation.json").write_text(json.dumps({"version": 1, **final}))
        seconds, memory = timed([*CANTER, "report", work / "runs", "--out", work / "report.html"])
        row(f"{count:,}", f"{seconds:.1f}", f"{memory:.0f}")


def kills(work):
    """A search, whose later trials depend on the earlier ones. It fails if any file differs."""
    words = ["sweep", "ppo", "native/CartPole-v1", "--trials", "12", "--workers", "2", "seeds=0..2"]
    words += ["total_frames=1e5", "checkpoint_every=2e4", "eval_episodes=2"]
    timed([*CANTER, *words, "--out", work / "alone"])
    out, moments, count = work / "killed", random.Random(0), 0
    while True:
        command = ["resume", out, "--workers", "2"] if count else [*words, "--out", out]
        process = subprocess.Popen(
            [*CANTER, *command], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        began = time.time()
        while process.poll() is None and not any(
            x.stat().st_mtime > began for x in out.glob("**/metrics.csv")
        ):
            time.sleep(0.1)
        try:
            assert process.wait(moments.uniform(0, 3) if count < 10 else None) == 0
            break
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGKILL)
            process.wait()
            count += 1
    alone, killed = (
        {
            x.relative_to(own): x.read_bytes()
            for name in ("policy", "best")
            for x in own.rglob(f"{name}.safetensors")
        }
        for own in (work / "alone", out)
    )
    differing = {key for key in alone | killed if alone.get(key) != killed.get(key)}
    header("Kills", "Files of weights", "That differ", packages=["torch"])
    row(count, len(alone), len(differing))
    if differing:
        sys.exit(f"these differ: {sorted(differing)}")


def coverage(work):
    """How often the interval holds the true value, in 1,000 simulated studies."""
    from scipy import stats

    from canter.experiments import interquartile_mean, probability_of_improvement

    numbers = np.random.default_rng(0)
    kinds = {
        "normal": lambda size: numbers.normal(size=size),
        "skewed": lambda size: numbers.exponential(size=size),
        "two modes": lambda size: numbers.normal(size=size) + 8 * (numbers.random(size) < 0.7),
    }
    shapes = [(1, 3), (1, 5), (1, 10), (1, 30), (5, 3), (5, 10)]
    header("Scores", *(f"{envs} x {runs}" for envs, runs in shapes), packages=["numpy"])
    for name, draw in kinds.items():
        truth = stats.trim_mean(draw(10**7), 0.25)
        found = ([interquartile_mean(draw(shape)) for _ in range(1000)] for shape in shapes)
        row(
            f"IQM, {name}",
            *(f"{np.mean([x.low <= truth <= x.high for x in own]):.0%}" for own in found),
        )
    draw = kinds["normal"]
    found = ([probability_of_improvement(draw(s), draw(s)) for _ in range(1000)] for s in shapes)
    row(
        "Chance of equal settings",
        *(f"{np.mean([x.low <= 0.5 <= x.high for x in own]):.0%}" for own in found),
    )


def rliable(work):
    """On 5 envs of 40 runs, where widening an interval changes little."""
    from rliable import library, metrics

    from canter.experiments import (
        interquartile_mean,
        performance_profile,
        probability_of_improvement,
    )

    x, y = np.random.default_rng(0).exponential(size=(2, 40, 5)) + np.arange(5) * 0.2
    header("Estimate", "canter", "rliable", packages=["rliable"])
    value, ends = library.get_interval_estimates(
        {"x": x}, lambda s: np.array([metrics.aggregate_iqm(s)]), reps=5000
    )
    pairs = {"IQM": (interquartile_mean(x.T), [value["x"], ends["x"]])}
    value, ends = library.get_interval_estimates(
        {"x,y": (x, y)}, metrics.probability_of_improvement, reps=500
    )
    pairs["Chance"] = probability_of_improvement(x.T, y.T), [value["x,y"], ends["x,y"]]
    value, ends = library.create_performance_profile({"x": x}, [1.0], reps=2000)
    pairs["Profile at 1"] = performance_profile(x.T, [1.0])[:, 0], [value["x"], ends["x"]]
    for name, (ours, theirs) in pairs.items():
        theirs = np.concatenate([np.ravel(part) for part in theirs])
        row(name, *("{:.4f} [{:.3f}, {:.3f}]".format(*own) for own in (ours, theirs)))
        assert np.allclose(ours, theirs, atol=[1e-9, 0.015, 0.015])


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (seeds, overhead, report, kills, coverage, rliable)}
    for name in sys.argv[1:] or jobs:
        with tempfile.TemporaryDirectory() as folder:
            jobs[name](Path(folder))
