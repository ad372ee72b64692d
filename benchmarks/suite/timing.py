"""Sets up one side of a row, and times it."""

import contextlib
import inspect
import logging
import os
import time
import warnings
from pathlib import Path

import torch

CORES = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
FIRST_CALLS = 3  # torch.compile may compile again in the second and third
SLOW_ROUNDS = 3


def settle():
    """For a process that does nothing but run benchmarks."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    # Every library keeps its compiled code on disk, which JAX does only if asked.
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache / "canter-benchmarks"))
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # for torch.compile


@contextlib.contextmanager
def placed(group):
    """On one core, unless the group is parallel: nothing else holds JAX to one thread."""
    if CORES and not group.parallel:
        os.sched_setaffinity(0, {min(CORES)})
    try:
        yield
    finally:
        if CORES:
            os.sched_setaffinity(0, CORES)


@contextlib.contextmanager
def opened(side, device):
    """The side's function, which on a GPU returns only when its work is done."""
    torch.manual_seed(0)
    torch.set_num_threads(1)
    with contextlib.ExitStack() as stack:
        if inspect.isgeneratorfunction(side):
            run = stack.enter_context(contextlib.contextmanager(side)(device))
        else:
            run = side(device)

        def waiting():
            result = run()
            torch.cuda.synchronize(device)
            return result

        yield waiting if device.type == "cuda" else run


class Timer:
    """Times a function in turns that last about `seconds`, once it has warmed it up."""

    def __init__(self, run, seconds, clock=time.perf_counter, first_calls=FIRST_CALLS):
        self.run, self.seconds, self.clock = run, seconds, clock
        for _ in range(first_calls):
            self.calls = 1
            self.turn()

    def turn(self):
        """Seconds a call."""
        torch.set_num_threads(1)  # a side that wants more asks for them
        run, start = self.run, self.clock()
        for _ in range(self.calls):
            run()
        each = max(self.clock() - start, 1e-9) / self.calls
        self.calls = max(1, round(self.seconds / each))
        return each


def take_turns(turns, rounds, slow=()):
    """Each one's times. They alternate, so that a slow moment on the machine hits them all.

    Those that are `slow` take part only in the first rounds.
    """
    times, order = {label: [] for label in turns}, list(turns)
    for done in range(rounds):
        for label in order:
            if done < SLOW_ROUNDS or label not in slow:
                times[label].append(turns[label]())
        order.reverse()
    return times


def device_named(name):
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise ValueError(f"the device is cpu, cuda or cuda:N, not {name!r}")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"torch finds no device {name} on this machine")
    return device
