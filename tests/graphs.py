"""Runs a function both ways, and makes awkward tensors for it."""

import torch

from canter._capture.cpu.executable import Executable
from canter._capture.trace import trace
from canter._llvm import host

# Any processor runs these widths, since LLVM splits a vector that its registers cannot hold.
WIDTHS = {"avx512": (64, 32), "avx2": (32, 16), "neon": (16, 32)}
ODD = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, torch.nan, 1.0, -1.0, 1e-40, 3e38])


def with_width(name):
    vector_bytes, registers = WIDTHS[name]
    return host()._replace(vector_bytes=vector_bytes, registers=registers)


def both(function, width="avx2", in_torch=()):
    """What the machine code gives, and what torch does. `function` returns a dict."""
    found, eager = trace(function, [])
    executable = Executable(found, with_width(width))
    assert sorted(set(executable.in_torch)) == sorted(in_torch)
    outputs = dict(zip(found.outputs, executable([]), strict=True))
    written = {view: x.detach() for view, x in found.captured if view.buffer in found.written}
    return outputs | written, eager


def assert_same(function, width="avx2", in_torch=(), tolerance=2e-5):
    found, eager = both(function, width, in_torch)
    assert found.keys() == eager.keys()
    for key, x in eager.items():
        torch.testing.assert_close(
            found[key],
            x,
            equal_nan=True,
            msg=lambda text, key=key: f"{key}: {text}",
            **({"atol": tolerance, "rtol": tolerance} if x.is_floating_point() else {}),
        )


def awkward(rng, shape, dtype=torch.float32, odd=False):
    """Random values in a random layout: permuted, with gaps, at an offset or broadcast."""
    order = rng.sample(range(len(shape)), len(shape))
    steps = [rng.choice([1, 1, 1, 2]) for _ in shape]
    sizes = [shape[d] * steps[d] + rng.choice([0, 0, 3]) for d in order]
    whole = 3 * torch.randn(sizes, dtype=torch.float64)
    if odd and dtype.is_floating_point:
        whole = whole.where(torch.rand(sizes) < 0.8, ODD[torch.randint(len(ODD) - 2, sizes)])
    whole = whole > 0 if dtype is torch.bool else whole if dtype.is_floating_point else whole.long()
    x = whole.to(dtype).permute([order.index(d) for d in range(len(shape))])
    for dim, (size, step) in enumerate(zip(shape, steps, strict=True)):
        x = x[(slice(None),) * dim + (slice(x.shape[dim] - size * step, None, step),)]
    if shape and rng.random() < 0.1:
        x = x.narrow(rng.randrange(len(shape)), 0, 1).expand(shape)
    return x


def some_shape(rng, least=0):
    sizes = [1, 2, 3, 5, 8, 17, 33, 70]
    shape = [rng.choice(sizes) for _ in range(rng.randint(least, 3))]
    return shape if torch.Size(shape).numel() < 20_000 else some_shape(rng, least)
