"""The machine code that walks through lists of kernels, on one thread or on several.

All its tables are arrays of int64.

| Table | Holds |
|---|---|
| A list | Its count of steps, and then four numbers for each |
| A step | A kernel, its operands, start and stop. A wait is 0, a thread, its steps, 0 |
| A plan | One list for each thread |
| A script | For each call: a plan, the bases of its buffers, and a byte that is 0 after the last |
| A job | What the threads of one script share, at the places below |
"""

import ctypes
import functools
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from canter._llvm import Function, Pointer, Target, Value, Variable, host, load

SCRIPT, CALLS, THREADS, YIELD, CLOCK, DEADLINE, PACE = range(7)
# What threads write lies 128 bytes apart, or their cores would fight over it.
ERROR, BEGUN, PROGRESS, APART = 16, 32, 48, 16
_CALL = 1 << 32  # a thread's progress is its calls times this, plus its steps
OVER = 1 << 62  # in BEGUN, which otherwise counts the calls that may begin
_SPINS = 2000  # after which a waiting thread offers its core to others


class Driver(NamedTuple):
    run_list: Callable[[int, int], int]  # (list, bases) -> error
    work: Callable[[int, int], int]  # (job, thread) -> calls made, from thread 0
    library: object


@functools.cache
def driver() -> Driver:
    library = load(functions(host()))
    kind = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)
    run_list, work = map(kind, library.addresses)
    return Driver(run_list, work, library)


def functions(target: Target) -> list[Function]:
    return [_run_list(), _work(target)]


def _run_list() -> Function:
    f = Function(2)
    steps, bases = f.pointer(f.arguments[0]), f.arguments[1]
    with f.range(0, steps[0]) as i:
        step = steps + (4 * i + 1)
        error = f.call(step[0], bases, step[1], step[2], step[3])
        with f.when(error.ne(0)):
            f.give(error)
    f.give()
    return f


def _work(target: Target) -> Function:
    f = Function(2)
    job, me = f.pointer(f.arguments[0]), f.arguments[1]
    script, threads, now = f.pointer(job[SCRIPT]), job[THREADS], f.array(2, torch.int64)

    def progress(thread: Value | int) -> Pointer:
        return job + (PROGRESS + APART * thread)

    def wait(counter: Pointer, least: Value) -> None:
        spins = Variable(f.constant(0))
        with f.repeat(lambda: counter.acquire() < least):
            spins.set(spins.get() + 1)
            _pause(f, target)
            with f.when(spins.get() > _SPINS):
                f.call(job[YIELD])

    def stop(calls: Value) -> None:
        (job + BEGUN).release(OVER)
        f.give(calls)

    with f.when(me.eq(0)):
        (job + BEGUN).release(1)
    with f.range(0, job[CALLS]) as call:
        done = f.as_value(call, torch.int64) + 1
        wait(job + BEGUN, done)
        with f.when((job + BEGUN).acquire().eq(OVER)):
            f.give()
        plan, bases, goes_on = (script[3 * call + i] for i in range(3))
        steps = f.pointer(f.pointer(plan)[me])
        with f.range(0, steps[0]) as i:
            step = steps + (4 * i + 1)
            with f.when(step[0].eq(0)):
                wait(progress(step[1]), call * _CALL + step[2])
            # After an error the threads still go through their steps, so that none waits for ever.
            with f.when(step[0].ne(0) & (job + ERROR).acquire().eq(0)):
                error = f.call(step[0], bases, step[1], step[2], step[3])
                with f.when(error.ne(0)):
                    (job + ERROR).release(error)
            progress(me).release(call * _CALL + i + 1)
        progress(me).release(done * _CALL)
        with f.when(me.eq(0)):
            with f.range(1, threads) as other:
                wait(progress(other), done * _CALL)
            failed = (job + ERROR).acquire().ne(0) | ~f.pointer(goes_on, torch.bool)[0]
            with f.when(failed | done.eq(job[CALLS])):
                stop(done)
            with f.when(threads > 1):  # they must keep the pace of one thread
                f.call(job[CLOCK], f.constant(getattr(time, "CLOCK_MONOTONIC", 0)), now.address())
                with f.when(now[0] * 10**9 + now[1] > job[DEADLINE] + done * job[PACE]):
                    stop(done)
            (job + BEGUN).release(done + 1)
    f.give()
    return f


def _pause(f: Function, target: Target) -> None:
    if target.triple.startswith("x86"):
        f.declarations.add("declare void @llvm.x86.sse2.pause()")
        f.emit("call void @llvm.x86.sse2.pause()")
