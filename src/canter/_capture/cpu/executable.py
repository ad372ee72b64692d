"""A trace as machine code, with the memory and the tables that it runs on."""

import copy
import ctypes
import functools
import itertools
import time
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch._C import _DisableAutocast

from canter._capture.cpu import schedule, threads
from canter._capture.cpu.driver import driver
from canter._capture.cpu.fusion import Fused, fuse
from canter._capture.cpu.kernel import Kernel
from canter._capture.cpu.loops import loop_kernel
from canter._capture.cpu.lowering import lower
from canter._capture.cpu.products import product_kernel
from canter._capture.cpu.statements import InTorch, Product
from canter._capture.graph import Op, Trace, View, found_in, mapped
from canter._llvm import Target, host, load
from canter._llvm.machine import Library

_MOST_THREADS = 8
_KEPT = 64  # graphs
_TRUE = np.ones(1, np.uint8)
ALWAYS = _TRUE.ctypes.data  # for a script: the address of a byte that never stops it


class Compiled(NamedTuple):
    tasks: list[Kernel | InTorch]
    sizes: list[int]  # of the buffers, in bytes
    errors: list[Exception]


RECENT: dict[Hashable, tuple[Compiled, Library]] = {}  # the latest comes last


def compile_trace(trace: Trace, target: Target) -> Compiled:
    outer = set(_outer_buffers(trace))
    emitter = lower(trace, outer)
    fused = fuse(emitter.work)
    users = Counter(buffer for task in fused for buffer in {x.buffer for x in task.accesses})
    private = {buffer for buffer, count in users.items() if count == 1} - outer
    tasks: list[Kernel | InTorch] = []
    for task in fused:
        if isinstance(task, Fused):
            tasks.append(loop_kernel(task, private, target))
        else:
            tasks.append(product_kernel(task, target) if isinstance(task, Product) else task)
    return Compiled(tasks, emitter.sizes, emitter.errors)


def _loaded(trace: Trace, target: Target) -> tuple[Compiled, Library]:
    """The runs of a study have equal graphs on other weights, and so share their code."""
    key = trace.form(), tuple(_outer_buffers(trace)), target, torch.get_default_dtype()
    if (found := RECENT.pop(key, None)) is None:
        compiled = compile_trace(trace, target)
        found = (
            compiled,
            load([x.function for x in compiled.tasks if isinstance(x, Kernel)], target),
        )
    if not trace.unhoisted:  # or its tasks would name this trace's own generators
        RECENT[key] = found
        for old in list(RECENT)[:-_KEPT]:
            RECENT.pop(old, None)
    return found


def _outer_buffers(trace: Trace) -> list[int]:
    """Those of the caller. The ones that change from call to call come first."""
    views = [*trace.arguments, *(draw.view for draw in trace.draws), *trace.outputs.values()]
    views += [view for view, _ in (*trace.captured, *trace.constants)]
    return list(dict.fromkeys(view.buffer for view in views))


class _Plan(NamedTuple):
    """A schedule in the driver's form."""

    regions: list[int]  # the driver's plan for the kernels before each of torch's tasks, and after
    scratch: Tensor
    offsets: dict[int, int]  # of the inner buffers in `scratch`
    tables: list[np.ndarray]


class Executable:
    """Its `bases` are the addresses of the arguments, the noise, the outputs, the rest, and 0."""

    def __init__(self, trace: Trace, target: Target | None = None) -> None:
        self._trace, target = trace, target or host()
        (self._tasks, sizes, self._errors), self._library = _loaded(trace, target)
        kernels = {i: x for i, x in enumerate(self._tasks) if isinstance(x, Kernel)}
        self._kernels = kernels
        self._code = dict(zip(kernels, self._library.addresses, strict=True))
        self._left = {i: x.op for i, x in enumerate(self._tasks) if isinstance(x, InTorch)}
        self.in_torch = [str(op.func) for op in self._left.values()]
        self.nanoseconds = 1 + sum(kernel.nanoseconds for kernel in kernels.values())
        self._slots = {buffer: slot for slot, buffer in enumerate(_outer_buffers(trace))}
        self._sizes = {buffer: n for buffer, n in enumerate(sizes) if buffer not in self._slots}
        self._outputs = [
            torch.empty(x.shape, dtype=x.dtype, device="cpu") for x in trace.outputs.values()
        ]
        self.changing = len(trace.arguments) + len(trace.draws) + len(trace.outputs)
        self._bases = (ctypes.c_int64 * (len(self._slots) + 1))()
        self.bases = np.ctypeslib.as_array(self._bases)
        self._schedules = {1: schedule.in_turn(self._tasks)}
        self._plans: dict[int, _Plan] = {}
        self._best: dict[int, int] = {}
        self.pace = threads.Pace()
        self.follow()

    def follow(self) -> None:
        """Take up the memory that the captured tensors have now."""
        captured = (*self._trace.captured, *self._trace.constants)
        self.storages = {view.buffer: x.untyped_storage() for view, x in captured}
        for buffer, storage in self.storages.items():
            self._bases[self._slots[buffer]] = storage.data_ptr()

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """From the arguments and the noise to the outputs."""
        outputs = list(map(torch.empty_like, self._outputs))
        given, bases = [*inputs, *outputs], ctypes.addressof(self._bases)
        self._bases[: self.changing] = list(map(Tensor.data_ptr, given))
        if self.in_torch:
            self._run_regions(given, bases)
        elif self.nanoseconds < 2e5:
            self.raise_for(self.runner()(bases))
        else:
            run_calls([self], [0], [bases], ALWAYS)
        return outputs

    def runner(self) -> Callable[[int], int]:
        """From the address of some bases to the number of an error. For a wholly compiled graph."""
        return functools.partial(driver().run_list, _first_list(self.plan(1).regions[0]))

    def raise_for(self, error: int) -> None:
        if error:
            raise copy.copy(self._errors[error - 1])

    def _run_regions(self, given: Sequence[Tensor], bases: int) -> None:
        wanted = self.pace.shares(self.nanoseconds / (1 + len(self._left)))
        # The trace has its casts already.
        with threads.helpers(wanted and self.best_threads() > 1) as shared, _DisableAutocast():
            count = self.best_threads() if shared else 1
            plan, seconds = self.plan(count), 0.0
            for region, op in zip(plan.regions, [*self._left.values(), None], strict=True):
                began = time.monotonic()
                if count == 1:
                    self.raise_for(driver().run_list(_first_list(region), bases))
                else:
                    script = np.array([[region, bases, ALWAYS]], np.int64)
                    self.raise_for(threads.run_script(script, count, self.pace, 0)[1])
                seconds += time.monotonic() - began
                if op is not None:
                    _run_in_torch(op, functools.partial(self._tensor, plan, given))
        self.pace.record(count, seconds, self.nanoseconds)

    def _tensor(self, plan: _Plan, given: Sequence[Tensor], view: View) -> Tensor:
        slot, skip = self._slots.get(view.buffer), 0
        if slot is None:
            storage, skip = plan.scratch.untyped_storage(), plan.offsets.get(view.buffer, 0)
        elif slot < self.changing:
            storage = given[slot].untyped_storage()
            skip = given[slot].data_ptr() - storage.data_ptr() if given[slot].numel() else 0
        else:
            storage = self.storages[view.buffer]
        blank = torch.empty(0, dtype=view.dtype, device="cpu")
        first = skip // view.dtype.itemsize + view.offset
        return blank.set_(storage, first, view.shape, view.strides)

    def best_threads(self) -> int:
        """How many of the allowed cores are worth using."""
        allowed = min(threads.allowed_cores(), _MOST_THREADS)
        if allowed not in self._best:
            best = 1
            while best < allowed and self._gain(more := min(2 * best, allowed), best) > 1.15:
                best = more
            self._best[allowed] = best
        return self._best[allowed]

    def _gain(self, more: int, fewer: int) -> float:
        return self._schedule(fewer).nanoseconds / (1 + self._schedule(more).nanoseconds)

    def _schedule(self, count: int) -> schedule.Schedule:
        if count not in self._schedules:
            needs = schedule.dependencies(self._tasks, self._left)
            self._schedules[count] = schedule.shared(self._tasks, needs, count)
        return self._schedules[count]

    def plan(self, count: int) -> _Plan:
        if count not in self._plans:
            self._plans[count] = self._planned(self._schedule(count))
        return self._plans[count]

    def _planned(self, chosen: schedule.Schedule) -> _Plan:
        offsets, size = schedule.lay_out(self._tasks, chosen, self._sizes)
        with torch.inference_mode(False):
            scratch = torch.zeros(size, dtype=torch.uint8, device="cpu")
        tables: list[np.ndarray] = []

        def table(numbers: Sequence[int]) -> int:
            tables.append(np.array(numbers, np.int64))
            return tables[-1].ctypes.data

        def operand(buffer: int, byte: int) -> tuple[int, int]:
            if buffer in self._slots:
                return self._slots[buffer], byte
            return len(self._slots), scratch.data_ptr() + offsets[buffer] + byte

        def numbers(step: schedule.Step | schedule.Wait) -> tuple[int, int, int, int]:
            if isinstance(step, schedule.Wait):
                return 0, step.thread, step.steps, 0
            operands = [x for pair in self._kernels[step.task].operands for x in operand(*pair)]
            return self._code[step.task], table(operands), step.start, step.stop

        regions = []
        for before, after in itertools.pairwise([-1, *self._left, len(self._tasks)]):
            lists = schedule.with_waits(chosen, range(before + 1, after))
            lists_at = [table([len(own), *itertools.chain(*map(numbers, own))]) for own in lists]
            regions.append(table(lists_at))
        return _Plan(regions, scratch, offsets, tables)


def _first_list(region: int) -> int:
    return ctypes.c_int64.from_address(region).value


def _run_in_torch(op: Op, tensor: Callable[[View], Tensor]) -> None:
    args, kwargs = mapped((op.args, op.kwargs), View, tensor)
    found = found_in(op.func(*args, **kwargs), Tensor)
    for view, result in zip(found_in(op.out, View), found, strict=True):
        if view not in op.writes:
            tensor(view).copy_(result)


def run_calls(
    graphs: Sequence[Executable],
    which: Sequence[int],
    bases: Sequence[int],
    goes_on: Sequence[int] | int,
) -> None:
    """Calls `graphs[which[i]]` on `bases[i]`, for each i.

    It stops after a call that leaves 0 at its address in `goes_on`.
    """
    script = np.empty((len(which), 3), np.int64)
    script[:, 1], script[:, 2] = bases, goes_on
    costs = [graph.nanoseconds for graph in graphs]
    leader, each, done = (
        graphs[costs.index(max(costs))],
        sum(costs[i] for i in which) / len(which),
        0,
    )
    while done < len(script):
        part = slice(done, min(done + leader.pace.calls(each), len(script)))
        wanted = leader.pace.shares(each * (part.stop - done)) and leader.best_threads() > 1
        with threads.helpers(wanted) as shared:
            count = leader.best_threads() if shared else 1
            plans = [graph.plan(count).regions[0] for graph in graphs]
            script[part, 0] = [plans[i] for i in which[part]]
            began = time.monotonic()
            calls, error = threads.run_script(script[part], count, leader.pace, each)
            leader.pace.record(count, time.monotonic() - began, calls * each)
        done += calls
        graphs[which[done - 1]].raise_for(error)
        if not ctypes.c_uint8.from_address(int(script[done - 1, 2])).value:
            return
