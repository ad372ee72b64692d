"""Starts workers, waits for their answers, and notices when one fails."""

import contextlib
import itertools
import os
import pickle
import select
import signal
import socket
import struct
import subprocess
import sys
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from canter._errors import UsageError, WorkerError
from canter._workers.channel import PING, SPIN_SECONDS, Channel, wait_readable
from canter._workers.memory import Shared
from canter._workers.pickling import dumps
from canter._workers.serve import LOADING
from canter._workers.supervision import (
    GRACE,
    LOOK_EVERY,
    BasePool,
    BaseWorker,
    Ticket,
    raised,
)

DEFAULT_TIMEOUT = 300.0  # seconds
MAX_WORKERS = 1024
PATIENT_TIMEOUT = 900.0  # the least that starting or compiling is given
_END_OF_STACKS = '"<string>", line 1 in <module>\n'  # the main thread's comes last


class Worker(BaseWorker):
    """A process. Its open tickets are held by number, and a ping has None."""

    def __init__(self, index: int, memories: Sequence[Shared], timeout: float) -> None:
        super().__init__(index)
        self.timeout = timeout
        self.log, self._pulse_memory = Shared(), Shared()
        self._pulse = memoryview(self._pulse_memory.view(8)).cast("q")
        self.started = False  # whether its object has been built
        self._numbers = itertools.count()
        self._last_pulse, self._since = 0, time.monotonic()
        ours, theirs = socket.socketpair()
        ours.setsockopt(
            socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", int(PATIENT_TIMEOUT), 0)
        )
        lifeline, self._lifeline = os.pipe()
        self.channel = Channel(ours)
        shared = (self.log, self._pulse_memory, *memories)
        descriptors = [theirs.fileno(), lifeline, *(memory.descriptor for memory in shared)]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(p or os.getcwd() for p in sys.path)
        }
        environment.setdefault("OMP_NUM_THREADS", "1")
        try:
            self.process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-c",
                    "import canter._workers.serve as s; s.main()",
                    *map(str, descriptors),
                ],
                stdin=subprocess.DEVNULL,
                env=environment,
                pass_fds=descriptors,
                # Ctrl-C is for the parent, which then ends its workers. A new session would do
                # too, but Linux schedules sessions apart, and spinning would not give way.
                process_group=0,
            )
        finally:
            theirs.close()
            os.close(lifeline)

    def submit(self, target: object, *arguments: object) -> Ticket:
        call = dumps((target, arguments))
        number = next(self._numbers)
        ticket = self.expect(number)
        if self.failure is None:
            try:
                self.channel.send((number, call))
            except BlockingIOError:
                self._hung(PATIENT_TIMEOUT)
            except OSError:
                self._died()
        return ticket

    def ping(self) -> Ticket:
        """Call the method `ping`, pickling nothing."""
        ticket = self.expect(None)
        self.channel.ping()
        return ticket

    def expect(self, number: int | None) -> Ticket:
        """Open a call's ticket, and start its time limit."""
        ticket = self.open[number] = Ticket(self)
        self._since = time.monotonic()
        if self.failure is not None:
            self._fail(self.failure)
        return ticket

    def receive(self) -> None:
        try:
            self.channel.read()
        except EOFError:
            return self._died()
        self._since = time.monotonic()  # it may have been waiting for us to read
        for data in self.channel.messages():
            answer: Any = (None, True, None) if data is PING else pickle.loads(data)
            number, ok, value = answer
            ticket = self.open.pop(number)
            ticket.done = True
            if ok:
                ticket.value, self.started = value, True
            else:
                ticket.error = raised(f"worker {self.index}", *value)
        return None

    def check(self) -> None:
        """Notice a death that the socket did not show, and a hang. Call it after `receive`."""
        now, pulse = time.monotonic(), self._pulse[0]
        if pulse != self._last_pulse:
            self._last_pulse, self._since = pulse, now
        limit = self.timeout if self.started and pulse >= 0 else max(self.timeout, PATIENT_TIMEOUT)
        if self.process.poll() is not None:
            self._died()
        elif now - self._since > limit:
            self._hung(limit)

    def _died(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(GRACE)
        code = self.process.returncode
        how = f"exited with status {code}"
        if code is not None and code < 0:
            names = {number.value: number.name for number in signal.Signals}
            how = f"was killed by {names.get(-code, f'signal {-code}')}"
            how += ", perhaps for lack of memory" if -code == signal.SIGKILL else ""
        self._fail(WorkerError(f"worker {self.index} {how}\n{self.log.text()}".rstrip()))

    def _hung(self, limit: float) -> None:
        self.process.send_signal(signal.SIGUSR1)  # it writes where it is into its log
        until = time.monotonic() + GRACE
        while not (text := self.log.text()).endswith(_END_OF_STACKS) and time.monotonic() < until:
            time.sleep(0.02)
        what = f"worker {self.index} timed out: it did not answer within {limit:g} s"
        self._fail(WorkerError(f"{what}; it was here:\n{text.rstrip()}" if text else what))

    def kill(self) -> None:
        """End it now, with any processes that it started. Doing so twice is harmless."""
        if self._lifeline < 0:
            return
        os.close(self._lifeline)
        self._lifeline = -1
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self.channel.connection.close()
        self.log.release()
        self._pulse_memory.release()
        self._pulse = memoryview(bytearray(8)).cast("q")


class Pool(BasePool):
    """Workers that each hold one object, made by `build(host, *arguments(index))`.

    Worker `index` shares `memories[index]` with the parent. Without `wait` they start in the
    background, and `starts` has the tickets for that.
    """

    def __init__(
        self,
        build: Callable[..., object],
        arguments: Callable[[int], tuple[object, ...]],
        memories: Sequence[Sequence[Shared]],
        timeout: float,
        restarts: int,
        *,
        wait: bool = True,
    ) -> None:
        if os.environ.get(LOADING):
            raise UsageError(
                "a module starts worker processes as it is imported, and they import it in turn; "
                'put that code under `if __name__ == "__main__":`'
            )
        if os.name != "posix":
            raise UsageError("worker processes need Linux or macOS")
        if not 1 <= len(memories) <= MAX_WORKERS:
            raise ValueError(f"the number of processes must be from 1 to {MAX_WORKERS:,}")
        super().__init__(build, timeout, restarts)
        self._memories = memories
        self._look_at = 0.0
        self._spin = len(memories) < usable_cores()  # else it would take a worker's core
        self._spin_for_pings = len(memories) <= usable_cores()  # they are soon answered
        self._finalizer = weakref.finalize(self, _close, self.workers, memories, os.getpid())
        with self.closing_on_error():
            self.workers.extend(Worker(i, own, timeout) for i, own in enumerate(memories))
            self._listen()
            self.starts = [w.submit(build, *arguments(w.index)) for w in self.workers]
            if wait:
                self.results(self.starts)

    def ping(
        self, workers: Sequence[Worker], meanwhile: Callable[[], Any] | None = None
    ) -> list[Ticket]:
        """Ping idle workers. Returns tickets to `wait` for, of those that are late or have failed.

        Waking up takes longer than a fast simulator's step. So first spin, if need be on a worker's
        core, which that worker has until it answers. This runs at every step, on cold caches.
        """
        awaited = []
        try:
            for worker in workers:
                awaited.append(worker)
                worker.channel.ping()
            if meanwhile is not None:
                meanwhile()
            spin, until = self._spin_for_pings, time.perf_counter() + SPIN_SECONDS
            while spin and awaited:
                os.sched_yield()
                spin = time.perf_counter() < until
                for descriptor, _ in self._poller.poll(0):
                    if (worker := self._by_descriptor[descriptor]).channel.take_ping():
                        awaited.remove(worker)
                    else:
                        spin = False
        finally:  # after Ctrl-C too, so that `settle` waits for them
            tickets = [worker.expect(None) for worker in awaited]
        return tickets

    def _start(self, index: int) -> None:
        self.workers[index] = Worker(index, self._memories[index], self.timeout)
        self._listen()

    def _listen(self) -> None:
        self._poller = select.poll()
        self._by_descriptor = {w.channel.descriptor: w for w in self.workers if w.failure is None}
        for descriptor in self._by_descriptor:
            self._poller.register(descriptor, select.POLLIN)

    def _receive(self, block: bool) -> None:
        poller = self._poller
        ready = wait_readable(poller, LOOK_EVERY, self._spin) if block else poller.poll(0)
        for descriptor, _ in ready:
            if (worker := self._by_descriptor[descriptor]).failure is not None:
                return self._listen()
            worker.receive()
        if (now := time.monotonic()) > self._look_at:
            self._look_at = now + LOOK_EVERY
            for worker in self.workers:
                if worker.open:
                    worker.check()
        return None


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _close(workers: list[Worker], memories: Sequence[Sequence[Shared]], parent: int) -> None:
    if os.getpid() != parent:  # a fork of the parent, such as a DataLoader's, is exiting
        return
    idle = [worker for worker in workers if worker.failure is None and not worker.open]
    failing = sys.exception() is not None or len(idle) < len(workers)
    until = time.monotonic() + (0.5 if failing else GRACE)
    try:
        for worker in idle:
            with contextlib.suppress(OSError):
                worker.channel.connection.shutdown(socket.SHUT_WR)
        for worker in idle:
            with contextlib.suppress(subprocess.TimeoutExpired):
                worker.process.wait(max(until - time.monotonic(), 0))
    finally:
        for worker in workers:
            worker._fail(WorkerError("the worker processes have been shut down"))
        for memory in itertools.chain(*memories):
            memory.release()
