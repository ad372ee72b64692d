"""Whole programs beside torch: fusion, shared memory and threads must change no result."""

import random

import numpy as np
import pytest
import torch
from graphs import WIDTHS, assert_same, awkward, some_shape

from canter._capture.cpu import threads
from canter._capture.cpu.executable import ALWAYS, Executable
from canter._capture.trace import trace

VIEWS = [
    *("{}.transpose(0, -1)", "{}[1:]", "{}[:-1]", "{}[..., ::2]", "{}[..., :1]", "{}[None]"),
    *("{}.reshape(-1)", "{}.reshape(-1, {}.shape[-1])", "{}.detach()", "{}[-1:]"),
]
UNARY = [
    *("{}.clone()", "{}.contiguous()", "{}.tanh()", "{} * 0.5", "{}.roll(1, 0)", "{}.flip(-1)"),
    *("{}.mean(0, True)", "{}.amax(-1, True)", "{}.mean()[None]", "torch.ones_like({})"),
    *("{}.double().float()", "{}.softmax(-1)", "{}[torch.arange(len({})).flip(0)]"),
]
BINARY = [
    *("{} + {}", "{} * {}.tanh()", "{}.maximum({})", "torch.cat([{}, {}], -1)"),
    *("torch.stack([{}, {}])", "({} @ {}.mT).tanh()", "({}.mT @ {}).tanh()"),
]
WRITES = ["{}.copy_({}.clone())", "{}.add_({}.tanh())", "{}.mul_(-0.5)", "{}.zero_()"]


def random_program(rng, stored, length):
    """Lines that torch accepts. The stored tensors share memory, and some lines write them."""
    names, lines = {"torch": torch} | stored(), []
    while len(lines) < length:
        form = rng.choice(rng.choice([VIEWS, UNARY, BINARY, BINARY, WRITES]))
        known = [name for name in names if name[0] in "sv"]
        a, b = (rng.choice(known[-4:] if rng.random() < 0.6 else known) for _ in range(2))
        line = f"v{len(lines)} = {form.format(a, a if form in VIEWS + UNARY else b)}"
        if form in WRITES and 0 in names[a].stride():
            continue
        try:
            exec(line, trial := dict(names))
        except (RuntimeError, IndexError):
            continue
        if 0 < trial[name := f"v{len(lines)}"].numel() < 50_000 and trial[name].ndim < 5:
            names[name] = trial[name]
            lines.append(line)
    return lines


def random_function(seed, shape=None):
    rng = random.Random(f"{seed} {torch.initial_seed()}")
    shape, odd = shape or some_shape(rng, 1), seed % 4 == 3

    def stored():
        own = random.Random(seed)
        a, b = (awkward(own, shape, odd=odd) for _ in range(2))
        return {
            "s0": a,
            "s1": b,
            "s2": a[..., 1:] if shape[-1] > 1 else a[:],
            "s3": torch.randn(shape),
        }

    lines, tensors = random_program(rng, stored, 50), stored()
    kept = rng.sample(range(len(lines)), 8)

    def function():
        exec("\n".join(lines), names := {"torch": torch} | tensors)
        return {lines[i]: names[f"v{i}"] for i in kept}

    return function


@pytest.mark.parametrize("seed", range(45))
def test_a_random_program_gives_what_torch_gives(seed):
    assert_same(random_function(seed), list(WIDTHS)[seed % 3], tolerance=1e-3)


@pytest.mark.parametrize("seed", range(8))
def test_the_number_of_threads_changes_no_bit(seed):
    found, _ = trace(random_function(seed, [130, 70]), [])
    executable, captured = Executable(found), [x.untyped_storage() for _, x in found.captured]
    first, results = [x.clone() for x in captured], []
    for count in (1, 2, 3, 5):
        for storage, before in zip(captured, first, strict=True):
            storage.copy_(before)
        outputs = [torch.zeros(x.shape, dtype=x.dtype) for x in found.outputs.values()]
        executable.bases[: len(outputs)] = [x.data_ptr() for x in outputs]
        call = [executable.plan(count).regions[0], executable.bases.ctypes.data, ALWAYS]
        with threads.helpers(True):
            made = threads.run_script(np.array([call] * 3), count, threads.Pace(alone=1.0), 1e3)
        assert made == (3, 0)
        stored = [torch.empty(0, dtype=torch.uint8).set_(x) for x in captured]
        results.append([x.numpy().tobytes() for x in outputs + stored])
    assert all(len(steps) for steps in executable._schedule(2).threads)
    assert all(own == results[0] for own in results)
