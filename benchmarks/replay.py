"""Replay buffers beside TorchRL and cpprb. Run it in the peers' environment.

python benchmarks/replay.py                  every table
python benchmarks/replay.py sample step      chosen tables
python benchmarks/replay.py grid:list        the rows of a table whose name has "list" in it
"""

import gc
import io
import logging
import pickle
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from common import header, race, row, verdict
from tensordict import TensorDict

import canter.data as ours
from canter._storage.raw import row_bytes

BATCH = 256
CONTENDERS = "canter", "TorchRL", "TorchRL, compiled"
RATIOS = "Ratio to eager", "Ratio to best", "Target"
STORAGES = {
    "tensor": "LazyTensorStorage",
    "memmap": "LazyMemmapStorage",
    "list": "ListStorage",
    "compressed": "CompressedListStorage",
}
SAMPLERS = {
    "uniform": lambda lib, size: lib.RandomSampler(),
    "without replacement": lambda lib, size: lib.SamplerWithoutReplacement(),
    "prioritized": lambda lib, size: lib.PrioritizedSampler(size, 0.7, 0.5),
    # cache_values is TorchRL at its best: it scans for episodes only after a write.
    "slice": lambda lib, size: lib.SliceSampler(slice_len=8, cache_values=True),
    "prioritized slice": lambda lib, size: lib.PrioritizedSliceSampler(
        size, 0.7, 0.5, slice_len=8, cache_values=True
    ),
}


def torchrl():
    import torchrl.data

    logging.getLogger("torchrl").setLevel(logging.ERROR)
    return torchrl.data


def image_rows(count):
    done = (torch.arange(count) % 100 == 99)[:, None]
    pixels = torch.randint(256, (count, 3, 32, 32), dtype=torch.uint8)
    entries = {"state": torch.randn(count, 5), "pixels": pixels, "next": {"done": done}}
    return TensorDict(entries, [count])


def small_rows(count, start=0):
    """CartPole's transitions, in episodes of 100 steps."""
    steps = torch.arange(start, start + count + 1)
    seen = steps[:, None].float().expand(-1, 4)
    done = (steps[:-1] % 100 == 99)[:, None]
    outcome = {"observation": seen[1:].clone(), "reward": torch.ones(count, 1), "done": done}
    entries = {"observation": seen[:-1].clone(), "action": steps[:-1] % 2, "next": outcome}
    return TensorDict(entries, [count])


def make(lib, size, storage="tensor", sampler="uniform", compilable=False, **options):
    extra = {"compilable": True} if compilable else {}
    return lib.TensorDictReplayBuffer(
        storage=getattr(lib, STORAGES[storage])(size, **extra),
        sampler=SAMPLERS[sampler](lib, size),
        batch_size=BATCH,
        **extra,
        **options,
    )


def filled(lib, data, *args, **options):
    buffer = make(lib, len(data), *args, **options)
    index = buffer.extend(data.clone())
    if isinstance(buffer.sampler, lib.PrioritizedSampler):
        buffer.update_priority(index, torch.rand(len(data)) + 0.1)
    return buffer


def versus(name, target, work, compile=True, **others):
    """Print a row for `work(lib, compilable)`. TorchRL counts with the better of its two times."""
    sides = {"us": work(ours, False), "eager": work(torchrl(), False)}
    if compile:
        torch.compiler.reset()
        sides["compiled"] = torch.compile(work(torchrl(), True))
        for _ in range(3):  # the first calls recompile
            sides["compiled"]()
    t = race(sides | others, rounds=15, seconds=0.05)
    times = [f"{t[k]:,.0f}" if k in t else "" for k in ("us", "eager", "compiled", *others)]
    best = min(t["eager"], t.get("compiled", t["eager"]))
    row(name, *times, f"{t['eager'] / t['us']:.2f}x", *verdict(best / t["us"], target))


def sample(wanted):
    """Sample 256 of 10,000 rows with a 3x32x32 image (us)"""
    header("Buffer", *CONTENDERS, "`numpy.take`", *RATIOS)
    data, rng = image_rows(10_000), np.random.default_rng(0)
    pixels = data["pixels"].numpy().copy()

    def gather():
        return pixels.take(rng.integers(len(pixels), size=BATCH), 0)

    def sampling(storage, sampler):
        return lambda lib, compilable: filled(lib, data, storage, sampler, compilable).sample

    def sampling_objects(lib, compilable):
        storage = lib.ListStorage(len(data), compilable=compilable)
        buffer = lib.ReplayBuffer(storage=storage, batch_size=BATCH, compilable=compilable)
        buffer.extend(data.clone())
        return buffer.sample

    for name, target, work in [
        ("tensor", 7, sampling("tensor", "uniform")),
        ("memmap", 7, sampling("memmap", "uniform")),
        ("list", 3, sampling("list", "uniform")),
        ("list, as objects in a plain `ReplayBuffer`", 3, sampling_objects),
        ("slice", 12, sampling("tensor", "slice")),
        ("prioritized", 6, sampling("tensor", "prioritized")),
    ]:
        if wanted(name):
            # Compiling TorchRL's list storage had not ended after 90 s.
            versus(name, target, work, compile="list" not in name, floor=gather)


def step(wanted):
    """Add 1 row and sample 256 of 100,000 small rows; with priorities, update them too (us)"""
    header("Sampler", *CONTENDERS, "cpprb", *RATIOS)
    data, errors = small_rows(100_000), torch.rand(BATCH) + 0.1

    def stepper(lib, compilable, sampler):
        buffer, new = filled(lib, data, "tensor", sampler, compilable), data[0].clone()

        def run():
            buffer.add(new)
            batch = buffer.sample()
            if sampler == "prioritized":
                buffer.update_tensordict_priority(batch.set("td_error", errors))

        return run

    def cpprb_stepper(sampler):
        import cpprb

        arrays = {"_".join(np.atleast_1d(k)): v.numpy() for k, v in data.items(True, True)}
        layout = {k: {"shape": v.shape[1:] or 1, "dtype": v.dtype} for k, v in arrays.items()}
        kind = cpprb.PrioritizedReplayBuffer if sampler == "prioritized" else cpprb.ReplayBuffer
        buffer, new = kind(len(data), layout), {k: v[0] for k, v in arrays.items()}
        buffer.add(**arrays)

        def run():
            buffer.add(**new)
            batch = buffer.sample(BATCH)
            if sampler == "prioritized":
                buffer.update_priorities(batch["indexes"], errors.numpy())

        return run

    for name, target in ("uniform", 4), ("prioritized", 3.5):
        if wanted(name):
            versus(name, target, partial(stepper, sampler=name), cpprb=cpprb_stepper(name))


def scale(wanted):
    """canter: add 1 small row and sample 256, by the rows in the buffer (us)"""
    sizes = 10_000, 100_000, 1_000_000, 10_000_000
    header("Sampler", *(f"{size:,}" for size in sizes), packages=["torch"])

    def stepper(size, sampler):
        buffer = make(ours, size, "tensor", sampler)
        for start in range(0, size, 10_000):
            buffer.extend(small_rows(10_000, start))
        new, position = small_rows(1000).unbind(0), iter(range(2**62))
        return lambda: (buffer.add(new[next(position) % 1000]), buffer.sample())

    for name in filter(wanted, SAMPLERS):
        t = race({size: stepper(size, name) for size in sizes}, rounds=5)
        row(name, *(f"{value:.0f}" for value in t.values()))
    if wanted("floor"):
        rng = np.random.default_rng(0)

        def gather(size):
            columns = [v.numpy().copy() for v in small_rows(size).values(True, True)]
            return lambda: [c.take(i, 0) for i in [rng.integers(size, size=BATCH)] for c in columns]

        t = race({size: gather(size) for size in sizes}, rounds=5)
        row("floor: `numpy.take` of each entry", *(f"{value:.0f}" for value in t.values()))


def grid(wanted):
    """Every storage and sampler, 2,000 rows with an image: canter / TorchRL (us)"""
    header("Storage, sampler", "Sample 256", "Iterate, per batch", "Populate")
    data = image_rows(2000)

    def operations(lib, storage, sampler):
        buffer = filled(lib, data, storage, sampler)
        buffer.sample()

        def endless():
            while True:
                yield from buffer

        batches = endless()
        return [
            buffer.sample,
            lambda: next(batches),
            lambda: make(lib, len(data), storage, sampler).extend(data.copy()),
        ]

    for storage in STORAGES:
        for sampler in SAMPLERS:
            if wanted(name := f"{storage}, {sampler}"):
                sides = {"us": operations(ours, storage, sampler)}
                try:
                    sides["them"] = operations(torchrl(), storage, sampler)
                except (RuntimeError, TypeError, AttributeError, ValueError) as error:
                    print(f"TorchRL, {name}: {error!r:.100}", file=sys.stderr)
                times = [
                    race({side: calls[i] for side, calls in sides.items()}, rounds=3, seconds=0.1)
                    for i in range(3)
                ]
                theirs = [f"{t['them']:,.0f}" if "them" in t else "fails" for t in times]
                row(name, *(f"{t['us']:,.0f} / {b}" for t, b in zip(times, theirs, strict=True)))


def compiled(wanted):
    """Extend by 256 small rows and sample 256, eager and inside torch.compile (us)"""
    header("Rows", "canter", "canter, compiled", "TorchRL", "TorchRL, compiled")
    new = small_rows(BATCH)

    def stepper(lib, size, compile):
        buffer = filled(lib, small_rows(size), compilable=compile)

        def run(batch):
            buffer.extend(batch)
            return buffer.sample()

        function = torch.compile(run) if compile else run
        for _ in range(3):
            function(new.copy())
        return lambda: function(new.copy())

    for size in 10_000, 100_000, 1_000_000:
        if wanted(f"{size} rows"):
            torch.compiler.reset()
            sides = [(lib, compile) for lib in (ours, torchrl()) for compile in (False, True)]
            t = race({side: stepper(side[0], size, side[1]) for side in sides})
            row(f"{size:,}", *(f"{value:.0f}" for value in t.values()))


def serialize(wanted):
    """A 4x84x84 uint8 tensor to bytes (us)"""
    header("Method", "Time", packages=["torch"])
    tensor = torch.randint(256, (4, 84, 84), dtype=torch.uint8)
    batch = tensor.repeat(BATCH, 1, 1, 1)
    methods = {
        "pickle": lambda: pickle.dumps(tensor),
        "torch.save": lambda: torch.save(tensor, io.BytesIO()),
        "untyped storage": lambda: bytes(tensor.untyped_storage()),
        "numpy": lambda: tensor.numpy().tobytes(),
        "safetensors": lambda: safetensors.torch.save({"tensor": tensor}),
        "canter, one row": lambda: list(row_bytes(batch[:1])),
        "canter, per row of 256": lambda: list(row_bytes(batch)),
    }
    for name, value in race({k: v for k, v in methods.items() if wanted(k)}, rounds=3).items():
        row(name, f"{value / (BATCH if 'per row' in name else 1):,.1f}")


def resident(field="VmRSS"):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def frame_rows(count):
    """One episode of four stacked 84x84 frames, the first repeated to fill the stack."""
    frames = torch.randint(256, (count + 1, 84, 84), dtype=torch.uint8)
    stacks = frames[(torch.arange(count + 1)[:, None] + torch.arange(-3, 1)).clamp(min=0)]
    rows = small_rows(count).exclude("observation", ("next", "observation"))
    return rows.update({"pixels": stacks[:-1], "next": {"pixels": stacks[1:]}})


def measure_memory(name):
    """Print one row of the memory table. A process of its own makes the count exact."""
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

    fill(make(ours, 2000, storage, sampler, **options), 4000)  # loads numba and the kernels
    gc.collect()
    before = resident()
    buffer = make(ours, size, storage, sampler, **options)
    fill(buffer, size)
    full = resident()
    fill(buffer, (laps - 1) * size)
    later = resident()
    with tempfile.TemporaryDirectory() as folder:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        start = time.perf_counter()
        buffer.dumps(folder)
        seconds, peak = time.perf_counter() - start, resident("VmHWM")
    used = (later - before) / size
    row(
        name,
        f"{data.bytes() / len(data):,.0f}",
        f"{(full - before) / size:,.1f}",
        f"{used:,.1f} after {laps * size:,}",
        f"{limit:,.1f}" + ("" if used <= limit else " (missed)"),
        f"{seconds:.2f} s, +{(peak - later) / 1e6:.1f} MB",
    )


def memory(wanted):
    """Resident bytes per row, for 1,000,000 small rows or 50,000 of stacked frames"""
    header("Buffer", "Written", "When full", "Later", "Limit", "`dumps`", packages=["torch"])
    for name in filter(wanted, [*SAMPLERS, "list storage", "compact frames"]):
        subprocess.run([sys.executable, __file__, "--memory", name], check=True)


TABLES = {f.__name__: f for f in (sample, step, scale, memory, grid, compiled, serialize)}

if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    warnings.simplefilter("ignore")
    if sys.argv[1:2] == ["--memory"]:
        measure_memory(sys.argv[2])
        sys.exit()
    for choice in sys.argv[1:] or TABLES:
        table, _, part = choice.partition(":")
        if table not in TABLES:
            sys.exit(f"the tables are {', '.join(TABLES)}")
        print(f"\n### {TABLES[table].__doc__}\n")
        TABLES[table](lambda name, part=part: part in name)
