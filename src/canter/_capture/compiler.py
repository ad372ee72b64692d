"""Compiles a traced graph to a shared library, which is cached on disk."""

import contextlib
import hashlib
import os
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from canter._capture import flat, packaged, rewrites
from canter._capture.packaged import Runner
from canter._capture.trace import Trace
from canter._capture.tracing import processor
from canter._storage.atomic import atomic_write

_OPTIONS = {
    # Random operations that stay in the graph use torch's generators, not Inductor's own stream.
    "fallback_random": True,
    "pattern_matcher": False,  # it is slow to load, and would undo `rewrites`
    "cpp.enable_floating_point_contract_flag": "fast",  # fused multiply-adds
    "cpp.enable_unsafe_math_opt_flag": False,  # tanh.h depends on the order of its sums
    "disabled_passes": "reinplace_inplaceable_ops",  # it gets x[1:] = x[:-1].clone() wrong
    "compile_threads": 1,  # no pool of helper processes
}
# A cached library depends on the code that built it.
_RECIPE = [
    Path(__file__).with_name(name).read_text()
    for name in ("calls.py", "flat.py", "product.h", "rewrites.py", "tanh.h")
]


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("CANTER_CACHE_DIR") or Path(home) / "canter")


def compile_trace(trace: Trace) -> Runner:
    """A function from the graph's inputs to its outputs. It changes written inputs in place."""
    device = next((x.device for x in trace.inputs if x.device.type != "cpu"), torch.device("cpu"))
    cached = cache_folder() / f"{_digest(trace, device)}.so"
    runner = None
    with contextlib.suppress(OSError, RuntimeError):  # a missing or damaged file is built again
        if cached.with_suffix(".sha256").read_bytes() == _checksum(cached):
            runner = _load(cached, trace, device)
    if runner is None:
        built = _build(trace)
        runner = _load(built, trace, device)
        _rehearse(runner, trace.inputs, device)
        # Operations that run through the dispatcher are listed in a file beside the library.
        with contextlib.suppress(OSError):
            cached.parent.mkdir(parents=True, exist_ok=True)
            for suffix in (".json", ".so"):
                if built.with_suffix(suffix).exists():
                    with atomic_write(cached.with_suffix(suffix)) as file:
                        file.write(built.with_suffix(suffix).read_bytes())
            with atomic_write(cached.with_suffix(".sha256")) as file:
                file.write(_checksum(built))
    if device.type != "cuda":
        return runner
    _rehearse(runner, trace.inputs, device)
    return packaged.as_cuda_graph(runner, trace, device)


def _checksum(library: Path) -> bytes:
    return hashlib.sha256(library.read_bytes()).hexdigest().encode()


def _build(trace: Trace) -> Path:
    """A flat library where that can be, and otherwise a packaged one."""
    options = _OPTIONS | {"post_grad_custom_pre_pass": rewrites.keep_old_values}
    with warnings.catch_warnings(), torch.no_grad(), torch.random.fork_rng(devices=[]):
        warnings.simplefilter("ignore")
        if all(x.is_cpu for x in trace.inputs):
            # Beside `NotFlat`, a later Inductor may raise anything: that must cost only speed.
            with contextlib.suppress(Exception):
                return flat.build(trace, [_copy(x) for x in trace.inputs], options)
        return packaged.build(trace, [_copy(x) for x in trace.inputs], options)


def _load(library: Path, trace: Trace, device: torch.device) -> Runner:
    return flat.Flat(library, trace) if flat.is_flat(library) else packaged.load(library, device)


def _copy(tensor: Tensor) -> Tensor:
    """A copy with the same strides, which compiled code takes for granted."""
    span = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    flat = tensor.detach().as_strided((span if tensor.numel() else 0,), (1,))
    return flat.clone().as_strided(tensor.shape, tensor.stride())


def _rehearse(runner: Runner, inputs: Sequence[Tensor], device: torch.device) -> None:
    """Run once on copies, so that a library that fails does so before it touches anything."""
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        runner([_copy(x) for x in inputs])


def _digest(trace: Trace, device: torch.device) -> str:
    """Everything that the compiled code depends on. The tensors' values are not among it."""
    layouts = [(x.shape, x.stride(), x.dtype, x.device) for x in trace.inputs]
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else None
    settings = (
        torch.get_num_threads(),
        torch.get_default_dtype(),
        torch.are_deterministic_algorithms_enabled(),
        torch.get_float32_matmul_precision(),
        torch.backends.cpu.get_cpu_capability(),
    )
    # The code is built for this very CPU, and a home folder may be shared among several.
    code = trace.module.code, _RECIPE
    parts = (code, layouts, settings, _OPTIONS, torch.__version__, processor(), gpu)
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:40]
