"""Replay buffers."""

import io
import itertools
import pickle
from functools import lru_cache, partial

import numpy as np
import safetensors.torch
import torch
from tensordict import TensorDict

from .rows import Group, Row, both, compiled_for, part

BATCH = 256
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


@lru_cache(maxsize=1)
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


def make(library, size, device, storage="tensor", sampler="uniform", compilable=False, **options):
    lib, extra = part(library, "data"), {"compilable": True} if compilable else {}
    place = {"device": device} if storage == "tensor" else {}  # the others are in host memory
    return lib.TensorDictReplayBuffer(
        storage=getattr(lib, STORAGES[storage])(size, **extra, **place),
        sampler=SAMPLERS[sampler](lib, size),
        batch_size=BATCH,
        **extra,
        **options,
    )


def filled(library, data, device, storage="tensor", sampler="uniform", compilable=False):
    buffer = make(library, len(data), device, storage, sampler, compilable)
    index = buffer.extend(data.clone())
    if "prioritized" in sampler:
        buffer.update_priority(index, torch.rand(len(data)) + 0.1)
    return buffer


def compiled_if(compile, function):
    return torch.compile(function) if compile else function


def sample(library, rows, storage, sampler, device, compile=False):
    buffer = filled(library, image_rows(rows), device, storage, sampler, compile)
    return compiled_if(compile, buffer.sample)


def sample_objects(library, device):
    lib, data = part(library, "data"), image_rows(10_000)
    buffer = lib.ReplayBuffer(storage=lib.ListStorage(len(data)), batch_size=BATCH)
    buffer.extend(data.clone())
    return buffer.sample


def take_images(device):
    pixels, rng = image_rows(10_000)["pixels"].numpy().copy(), np.random.default_rng(0)
    return lambda: pixels.take(rng.integers(len(pixels), size=BATCH), 0)


def with_compiled(side, *arguments):
    """canter has nothing to gain from compiling here, but TorchRL may have."""

    def compiled(device):
        compiled_for(side, *arguments)
        return side("torchrl", *arguments, device, compile=True)

    ours, eager = both(side, *arguments).values()
    return {"canter": ours, "TorchRL, eager": eager, "TorchRL, compiled": compiled}


def sample_row(name, sides, target):
    # Compiling TorchRL's list storage had not ended after 90 s.
    sides = {k: v for k, v in sides.items() if "list" not in name or "compiled" not in k}
    sides["numpy.take"] = take_images
    return Row(name, sides, {"TorchRL, eager": None, "TorchRL": target})


SAMPLE = [
    sample_row("tensor", with_compiled(sample, 10_000, "tensor", "uniform"), 7),
    sample_row("memmap", with_compiled(sample, 10_000, "memmap", "uniform"), 7),
    sample_row("list", with_compiled(sample, 10_000, "list", "uniform"), 3),
    sample_row("list of objects", with_compiled(sample_objects), 3),
    sample_row("slice", with_compiled(sample, 10_000, "tensor", "slice"), 12),
    sample_row("prioritized", with_compiled(sample, 10_000, "tensor", "prioritized"), 6),
]


def step(library, sampler, device, compile=False):
    data, errors = small_rows(100_000), torch.rand(BATCH, device=device) + 0.1
    buffer, new = filled(library, data, device, "tensor", sampler, compile), data[0].clone()

    def run():
        buffer.add(new)
        batch = buffer.sample()
        if sampler == "prioritized":
            buffer.update_tensordict_priority(batch.set("td_error", errors))

    return compiled_if(compile, run)


def cpprb_step(sampler, device):
    import cpprb

    data, errors = small_rows(100_000), (torch.rand(BATCH) + 0.1).numpy()
    arrays = {"_".join(np.atleast_1d(k)): v.numpy() for k, v in data.items(True, True)}
    layout = {k: {"shape": v.shape[1:] or 1, "dtype": v.dtype} for k, v in arrays.items()}
    kind = cpprb.PrioritizedReplayBuffer if sampler == "prioritized" else cpprb.ReplayBuffer
    buffer, new = kind(len(data), layout), {k: v[0] for k, v in arrays.items()}
    buffer.add(**arrays)

    def run():
        buffer.add(**new)
        batch = buffer.sample(BATCH)
        if sampler == "prioritized":
            buffer.update_priorities(batch["indexes"], errors)

    return run


def step_row(sampler, target):
    sides = with_compiled(step, sampler) | {"cpprb": partial(cpprb_step, sampler)}
    return Row(sampler, sides, {"TorchRL": target, "cpprb": 1})


STEP = [step_row("uniform", 4), step_row("prioritized", 3.5)]


def extend(library, rows, compile, device):
    buffer, new = filled(library, small_rows(rows), device, compilable=compile), small_rows(BATCH)

    def run(batch):
        buffer.extend(batch)
        return buffer.sample()

    if compile:
        compiled_for("extend", rows)
    function = compiled_if(compile, run)
    return lambda: function(new.copy())


def extend_row(rows):
    sides = both(extend, rows, False) | both(extend, rows, True, form="compiled")
    return Row(f"{rows:,} rows", sides, {"TorchRL": None})


EXTEND = [extend_row(rows) for rows in (10_000, 100_000, 1_000_000)]


def step_among(rows, sampler, device):
    buffer = make("canter", rows, device, "tensor", sampler)
    for start in range(0, rows, 10_000):
        buffer.extend(small_rows(10_000, start))
    new = itertools.cycle(small_rows(1000).unbind(0))
    return lambda: (buffer.add(next(new)), buffer.sample())


def scale_row(sampler):
    sizes = 10_000, 100_000, 1_000_000, 10_000_000
    return Row(sampler, {f"canter, {n:,} rows": partial(step_among, n, sampler) for n in sizes})


def iterate(library, rows, storage, sampler, device):
    buffer = filled(library, image_rows(rows), device, storage, sampler)
    return partial(next, itertools.chain.from_iterable(itertools.repeat(buffer)))


def populate(library, rows, storage, sampler, device):
    data = image_rows(rows)
    return lambda: make(library, rows, device, storage, sampler).extend(data.copy())


def grid(side):
    rows = [
        Row(f"{storage}, {sampler}", both(side, 2000, storage, sampler), {"TorchRL": None})
        for storage in STORAGES
        for sampler in SAMPLERS
    ]
    return Group(f"buffers/{side.__name__}", "µs", rows, rounds=3, seconds=0.01)


def to_bytes(method, device):
    return partial(method, torch.randint(256, (4, 84, 84), dtype=torch.uint8))


def our_bytes(rows, device):
    row_bytes = part("canter", "_storage.raw").row_bytes
    batch = torch.randint(256, (rows, 4, 84, 84), dtype=torch.uint8)
    return lambda: list(row_bytes(batch))


METHODS = {
    "pickle": pickle.dumps,
    "torch.save": lambda tensor: torch.save(tensor, io.BytesIO()),
    "untyped storage": lambda tensor: bytes(tensor.untyped_storage()),
    "numpy": lambda tensor: tensor.numpy().tobytes(),
    "safetensors": lambda tensor: safetensors.torch.save({"tensor": tensor}),
}
BYTES = [
    Row(
        "one tensor",
        {"canter": partial(our_bytes, 1)} | {k: partial(to_bytes, v) for k, v in METHODS.items()},
    ),
    Row("each in a batch of 256", {"canter": partial(our_bytes, BATCH)}, units=BATCH),
]

GROUPS = [
    Group("replay/sample", "µs", SAMPLE),
    Group("replay/step", "µs", STEP, rounds=15),
    Group("replay/extend", "µs", EXTEND),
    Group("replay/scale", "µs", [scale_row(sampler) for sampler in SAMPLERS], rounds=5),
    Group("replay/bytes", "µs", BYTES, rounds=5),
    *(grid(side) for side in (sample, iterate, populate)),
]
