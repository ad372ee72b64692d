"""Resident memory, on Linux. Each row has a process of its own, which makes the count exact."""

import gc
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from .replay import SAMPLERS, make, small_rows
from .rows import Group, Row, part


def resident(field="VmRSS"):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def frame_rows(count):
    """One episode of four stacked 84x84 frames, the first repeated to fill the stack."""
    frames = torch.randint(256, (count + 1, 84, 84), dtype=torch.uint8)
    stacks = frames[(torch.arange(count + 1)[:, None] + torch.arange(-3, 1)).clamp(min=0)]
    rows = small_rows(count).exclude("observation", ("next", "observation"))
    return rows.update({"pixels": stacks[:-1], "next": {"pixels": stacks[1:]}})


def buffer_bytes(name):
    storage = "list" if name == "list storage" else "tensor"
    if name == "compact frames":
        size, data, laps = 50_000, frame_rows(100), 20
        options = {"compact": True, "frame_stacks": {"pixels": 4}}
        sampler, limit = "prioritized", 7500
    else:
        size, data, laps, options = 1_000_000, small_rows(1000), 3, {}
        sampler = name if name in SAMPLERS else "uniform"
        limit = 1.1 * data.bytes() / len(data) + 40

    def fill(buffer, count):
        for _ in range(count // len(data)):
            buffer.extend(data)
            buffer.sample(32)

    fill(make("canter", 2000, "cpu", storage, sampler, **options), 4000)  # loads numba's kernels
    gc.collect()
    before = resident()
    buffer = make("canter", size, "cpu", storage, sampler, **options)
    fill(buffer, size)
    full = resident()
    fill(buffer, (laps - 1) * size)
    later = resident()
    with tempfile.TemporaryDirectory() as folder:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        buffer.dumps(folder)
        peak = resident("VmHWM")
    return {
        "Written": data.bytes() / len(data),
        "Added by dumps": (peak - later) / size,
        "When full": (full - before) / size,
        "Later": (later - before) / size,
        "Limit": limit,
    }


def run_mebibytes(algorithm, settings):
    """A million frames, with checkpoints and evaluations. Flat is within 2% of the first figure."""
    sizes, recipe = [], getattr(part("canter", "trainers"), f"{algorithm}Trainer")
    usual = {"total_frames": 1e6, "checkpoint_every": 2e4, "eval_every": 1e5, "num_envs": 32}
    with (
        tempfile.TemporaryDirectory() as out,
        recipe("CartPole-v1", out=out, progress=False, compile=False, **usual, **settings) as run,
    ):
        run.add_hook("update", lambda _: sizes.append(resident() / 2**20), every=200_000)
        run.train()
    found = {f"{200_000 * n:,} frames": size for n, size in enumerate(sizes, 1)}
    return found | {"Limit": 1.02 * sizes[0]}


def on_one_thread(function, *arguments):
    torch.set_num_threads(1)
    return function(*arguments)


def row(name, *job):
    def apart():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(on_one_thread, *job).result()

    return Row(name, {"canter": lambda device: apart})


DQN = {"frames_per_batch": 256, "updates_per_frame": 1 / 256}
DQN |= {"replay": {"capacity": 100_000, "prioritized": True}}
BUFFERS = [row(name, buffer_bytes, name) for name in (*SAMPLERS, "list storage", "compact frames")]
RUNS = [row("PPO", run_mebibytes, "PPO", {"epochs": 1}), row("DQN", run_mebibytes, "DQN", DQN)]

GROUPS = [
    Group("memory/buffers", "bytes a row", BUFFERS, timed=False, parallel=True),
    Group("memory/runs", "MiB", RUNS, timed=False, parallel=True),
]
