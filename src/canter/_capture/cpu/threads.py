"""Runs scripts of calls, with more cores for as long as those make them quicker.

The clock decides only how many threads work, which changes no result.
"""

import contextlib
import ctypes
import functools
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np
import torch

from canter._capture.cpu import driver

_CORES: ContextVar[int | None] = ContextVar("cores", default=None)
_SLICE = 0.05  # seconds in native code, after which Python sees to signals such as Ctrl-C
_WORTH_PARKING = 2e6  # nanoseconds
_WORTH_WAKING = 6e-4  # seconds of work
_GRACE = 1e-3  # seconds by which several threads may fall behind one, while they wake
_SHORTEST_REST, _LONGEST_REST = 0.005, 4.0
_MEASURE_EVERY = 64  # runs with several threads, between those with one


@contextlib.contextmanager
def using_cores(count: int) -> Iterator[None]:
    """The most cores that compiled graphs use. Outside, they use as many as torch has threads."""
    token = _CORES.set(count)
    try:
        yield
    finally:
        _CORES.reset(token)


def allowed_cores() -> int:
    return (_CORES.get() or torch.get_num_threads()) if os.name == "posix" else 1


class _Helpers:
    """Threads that sleep until they get a job, and hold no lock of Python's while they work."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.busy = threading.Lock()
        self._inboxes: list[queue.SimpleQueue[np.ndarray]] = []
        self._threads: list[threading.Thread] = []
        self._cores: set[int] = set()

    def start(self, job: np.ndarray, count: int) -> None:
        while len(self._inboxes) < count:
            inbox: queue.SimpleQueue[np.ndarray] = queue.SimpleQueue()
            arguments = inbox, len(self._inboxes) + 1
            thread = threading.Thread(None, self._serve, "canter-compute", arguments, daemon=True)
            thread.start()
            self._inboxes.append(inbox)
            self._threads.append(thread)
            self._cores = set()
        if sys.platform == "linux":
            self._keep_off_this_core()
        for inbox in self._inboxes[:count]:
            inbox.put(job)

    def _keep_off_this_core(self) -> None:
        """In a virtual machine, Linux tends to wake a thread on its waker's core."""
        cores = os.sched_getaffinity(0)
        cores = cores - {_libc().sched_getcpu()} or cores
        if cores != self._cores:
            self._cores = cores
            for thread in self._threads:
                with contextlib.suppress(OSError):  # a sandbox may forbid it
                    os.sched_setaffinity(thread.native_id or 0, cores)

    @staticmethod
    def _serve(inbox: queue.SimpleQueue[np.ndarray], thread: int) -> None:
        work = driver.driver().work
        while True:
            job = inbox.get()
            work(job.ctypes.data, thread)


_HELPERS = _Helpers()
if os.name == "posix":
    os.register_at_fork(after_in_child=_HELPERS.forget)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


@functools.cache
def _park_openmp() -> Callable[[int], object]:
    """After each parallel operation, torch's threads spin for milliseconds on the cores we need.

    OpenMP's `omp_pause_resource_all(1)` ends them, and its next parallel region starts new ones.
    """
    try:
        return ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD).omp_pause_resource_all
    except (OSError, AttributeError):  # another runtime, such as that of torch on macOS
        return int


@functools.cache
def _system_calls() -> list[int]:
    calls = _libc().sched_yield, _libc().clock_gettime
    return [ctypes.cast(call, ctypes.c_void_p).value or 0 for call in calls]


@dataclass
class Pace:
    """How quickly one graph runs on this machine at present."""

    alone: float | None = None  # seconds for each guessed nanosecond, on one thread
    rest: float = _SHORTEST_REST  # how long to stay on one thread if several lose again
    resting_until: float = 0.0
    runs: int = 0

    def calls(self, nanoseconds: float) -> int:
        """How many calls of that cost to make at once."""
        seconds = _SLICE / 10 / 1e-9 if self.alone is None else _SLICE / self.alone
        return max(int(seconds / nanoseconds), 1)

    def shares(self, nanoseconds: float) -> bool:
        if self.alone is None or nanoseconds * self.alone < _WORTH_WAKING:
            return False
        self.runs += 1
        return self.runs % _MEASURE_EVERY != 2 and time.monotonic() >= self.resting_until

    def record(self, threads: int, seconds: float, nanoseconds: float) -> None:
        taken = seconds / nanoseconds
        if threads == 1 or self.alone is None:
            self.alone = min(taken, 1.2 * (self.alone or taken))
        elif taken < 0.95 * self.alone:
            self.rest = max(self.rest * 0.7, _SHORTEST_REST)
        else:
            self.resting_until = time.monotonic() + self.rest
            self.rest = min(self.rest * 4, _LONGEST_REST)


def run_script(script: np.ndarray, threads: int, pace: Pace, nanoseconds: float) -> tuple[int, int]:
    """The calls that were made, at least one, and the number of an error or 0.

    `nanoseconds` is the guessed cost of one call. With several threads, hold `helpers()`.
    """
    job = np.zeros(driver.PROGRESS + driver.APART * threads, np.int64)
    job[: driver.THREADS + 1] = script.ctypes.data, len(script), threads
    work, address = driver.driver().work, job.ctypes.data
    if threads == 1:
        calls = work(address, 0)
    else:
        assert pace.alone is not None
        deadline = time.clock_gettime_ns(time.CLOCK_MONOTONIC) + int(_GRACE * 1e9)
        each = int(pace.alone * nanoseconds * 1e9)
        job[driver.YIELD : driver.PACE + 1] = *_system_calls(), deadline, each
        if each * len(script) > _WORTH_PARKING and torch.get_num_threads() > 1:
            _park_openmp()(1)
        try:
            _HELPERS.start(job, threads - 1)
            calls = work(address, 0)
        finally:
            job[driver.BEGUN] = driver.OVER  # or after Ctrl-C the helpers would wait for ever
    return calls, int(job[driver.ERROR])


@contextlib.contextmanager
def helpers(wanted: bool) -> Iterator[bool]:
    """Whether the helper threads are wanted and free. They then belong to the caller."""
    busy = _HELPERS.busy
    acquired = wanted and busy.acquire(blocking=False)
    try:
        yield acquired
    finally:
        if acquired:
            busy.release()
