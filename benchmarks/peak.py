"""Each workload's update beside the processor's arithmetic peak, and built for AVX2.

Arithmetic is what torch counts for the eager update: its products and convolutions. The time is
that of the native call, with everything else that an update does. The contenders take turns.
"""

import argparse
import contextlib
import ctypes
import os
import statistics
import threading
import time
from unittest import mock

import torch
from common import header, row
from torch.utils.flop_counter import FlopCounterMode
from training import WORKLOADS

from canter._capture import Queue
from canter._capture.cpu import executable
from canter._learner.updates import Job
from canter._llvm import Function, Variable, host, load

CHAINS, STEPS = 12, 2_000_000  # enough independent sums to hide the latency of each


def multiply_adds():
    """A function that keeps one core's arithmetic units full, and its floating-point operations."""
    f, lanes = Function(1), host().vector_bytes // 4
    memory = f.pointer(f.arguments[0], torch.float32)
    x = memory.load(lanes)
    sums = [Variable((memory + i).load(lanes)) for i in range(CHAINS)]
    with f.range(0, STEPS):
        for total in sums:
            total.set(x.fma(x, total.get()))
    memory.store(sum(total.get() for total in sums), lanes)
    f.give()
    library, zeros = load([f]), torch.zeros(64)
    call = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(library.addresses[0])
    return (lambda: library and call(zeros.data_ptr())), 2 * lanes * CHAINS * STEPS


def peak(cores):
    """Floating-point operations a second, with that many cores at once."""
    run, operations = multiply_adds()
    speeds = []

    def on_core(core):
        os.sched_setaffinity(0, {core})
        ready.wait()
        start = time.perf_counter()
        run()
        speeds.append(operations / (time.perf_counter() - start))

    ready = threading.Barrier(cores)
    threads = [threading.Thread(None, on_core, args=[x]) for x in os.sched_getaffinity(0)][:cores]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return sum(speeds)


@contextlib.contextmanager
def started(workload, **settings):
    with contextlib.closing(workload.contenders["canter"]("cpu", **settings)) as steps:
        train = next(steps)
        train()
        yield train.__self__


def arithmetic(workload):
    """Floating-point operations in one update."""

    class Counted(Exception):
        pass

    def counted(job, minibatch, run=Job.run):
        with FlopCounterMode(display=False) as counter:
            run(job, minibatch)
        raise Counted(counter.get_total_flops())

    with started(workload, compile=False) as trainer, mock.patch.object(Job, "run", counted):
        try:
            trainer.train()
        except Counted as count:
            return count.args[0]


def seconds(trainer):
    """For one update, in the next turn of training."""
    spent, before = [], trainer.learner.updates

    def timed(queue, goes_on, run=Queue.run):
        start = time.perf_counter()
        out = run(queue, goes_on)
        spent.append(time.perf_counter() - start)
        return out

    with mock.patch.object(Queue, "run", timed):
        trainer.train()
    return sum(spent) / (trainer.learner.updates - before)


def measure(name, workload, rounds):
    operations, cores = arithmetic(workload), len(os.sched_getaffinity(0))
    with contextlib.ExitStack() as stack:
        trainers = [stack.enter_context(started(workload, num_threads=n)) for n in (1, "auto")]
        if host().vector_bytes == 64:
            avx2 = host()._replace(cpu="haswell", features="", vector_bytes=32, registers=16)
            with mock.patch.object(executable, "host", return_value=avx2):
                trainers.append(stack.enter_context(started(workload, num_threads=1)))
        turns = [[peak(1), peak(cores), *map(seconds, trainers)] for _ in range(rounds)]
    one_peak, all_peak, one, every, *narrow = map(statistics.median, zip(*turns, strict=True))
    cells = [f"{operations / 1e6:,.1f}"]
    for taken, most in (one, one_peak), (every, all_peak):
        cells += [f"{taken * 1e6:,.0f}", f"{operations / taken / most:.0%} of {most / 1e9:.0f}"]
    row(name, *cells, f"{one / narrow[0]:.0%}" if narrow else "no AVX-512")


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="text in the names of the workloads to run")
    parser.add_argument("--rounds", type=int, default=15, help="a fifth as many on Pong")
    args = parser.parse_args(words)
    chosen = [name for name in WORKLOADS if any(text in name for text in args.names or [""])]
    if not chosen or args.rounds < 1:
        parser.error(f"give at least one round, of one of {'; '.join(WORKLOADS)}")
    sides = [f"{where}{what}" for where in ("One core", "All") for what in (", µs", ", of GFLOP/s")]
    header("Update", "MFLOP", *sides, "AVX2 build", packages=["torch"])
    for name in chosen:
        measure(name, WORKLOADS[name], -(-args.rounds // 5) if "Pong" in name else args.rounds)


if __name__ == "__main__":
    main()
