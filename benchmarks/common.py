"""Timing and reporting shared by the benchmark scripts."""

import os
import platform
import statistics
import time
from importlib.metadata import version
from pathlib import Path


def race(contenders, *, rounds=7, seconds=0.2):
    """Median microseconds per call of each function.

    The contenders take turns, so that a slow moment on the machine hits them all.
    """
    calls = {}
    for name, function in contenders.items():
        function()  # compiles, and fills caches
        start = time.perf_counter()
        function()
        calls[name] = max(1, int(seconds / (time.perf_counter() - start)))
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, function in contenders.items():
            start = time.perf_counter()
            for _ in range(calls[name]):
                function()
            times[name].append((time.perf_counter() - start) / calls[name] * 1e6)
    return {name: statistics.median(values) for name, values in times.items()}


def header(*columns, packages=("torch", "torchrl")):
    """Print the hardware, the versions and the head of a Markdown table."""
    cpu = platform.processor()
    if (info := Path("/proc/cpuinfo")).exists():
        names = [line for line in info.read_text().splitlines() if line.startswith("model name")]
        cpu = names[0].split(":")[1].strip() if names else cpu
    print(f"{cpu}, {os.cpu_count()} cores; " + ", ".join(f"{p} {version(p)}" for p in packages))
    print()
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells):
    print("| " + " | ".join(str(cell) for cell in cells) + " |", flush=True)


def verdict(ratio, target):
    """The cells for a measured ratio and its target."""
    return f"{ratio:.2f}x", f"{target:g}x" + ("" if ratio >= target else " (missed)")


def bare(env, steps):
    """A Gymnasium env alone, with actions that were drawn beforehand."""
    actions = [env.action_space.sample() for _ in range(steps)]

    def run():
        env.reset()
        for action in actions:
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()

    return run
