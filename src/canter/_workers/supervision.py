"""Waiting for workers' calls and replacing failed workers, wherever those run."""

import contextlib
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from canter._errors import UsageError, WorkerError

LOOK_EVERY = 0.1  # seconds between looks for a failure that no message shows
GRACE = 5.0  # for a worker to close its envs, to finish dying, or to say where it is


class Ticket:
    """A call that has been sent. `error` is set if it failed, in whatever way."""

    __slots__ = ("done", "error", "value", "worker")

    def __init__(self, worker: Any) -> None:
        self.worker, self.done = worker, False
        self.value: Any = None
        self.error: WorkerError | None = None


def raised(who: str, original: Exception | None, traceback: str) -> WorkerError:
    """The error for a call that raised `original`."""
    error = WorkerError(f"{who} raised an error:\n{traceback.rstrip()}")
    error.original = original
    return error


class BaseWorker:
    def __init__(self, index: int) -> None:
        self.index = index
        self.open: dict[object, Any] = {}  # the tickets that await an answer
        self.failure: WorkerError | None = None

    def submit(self, target: object, *arguments: Any) -> Ticket:
        """Call the method named `target` of the worker's object."""
        raise NotImplementedError

    def kill(self) -> None:
        raise NotImplementedError

    def _fail(self, error: WorkerError) -> None:
        self.failure = error
        for ticket in self.open.values():
            ticket.done, ticket.error = True, error
        self.open.clear()
        self.kill()


class BasePool:
    _finalizer: weakref.finalize

    def __init__(self, build: Callable[..., object], timeout: float, restarts: float) -> None:
        if not timeout > 0 or restarts < 0:
            raise ValueError("timeout must be above 0, and restart_workers at least 0")
        self._build, self.timeout, self.restarts_left = build, timeout, restarts
        self.workers: list[Any] = []

    def _start(self, index: int) -> None:
        """Put a new worker in that place."""
        raise NotImplementedError

    def _receive(self, block: bool) -> None:
        """Take in answers, and look for failures. With `block`, first wait a moment for one."""
        raise NotImplementedError

    @property
    def closed(self) -> bool:
        return not self._finalizer.alive

    def close(self) -> None:
        self._finalizer()

    @contextlib.contextmanager
    def closing_on_error(self) -> Any:
        try:
            yield
        except BaseException:
            self.close()
            raise

    def wait(self, tickets: Sequence[Ticket], *, first: bool = False) -> None:
        """Return when all the calls have ended, or any one has failed. Or, with `first`, ended."""
        if self.closed:
            raise UsageError("the worker processes have been shut down")
        while True:
            waiting = False
            for ticket in tickets:
                if not ticket.done:
                    waiting = True
                elif first or ticket.error is not None:
                    return
            if not waiting:
                return
            self._receive(True)

    def drain(self) -> None:
        """Take in the answers that are already there, and look for failures."""
        self._receive(False)

    def results(self, tickets: Sequence[Ticket]) -> list[Any]:
        """The calls' values. A call that raised raises here, and a lost worker closes the pool."""
        self.wait(tickets)
        for ticket in tickets:
            if ticket.error is not None:
                if ticket.worker.failure is not None:
                    self.close()
                raise ticket.error
        return [ticket.value for ticket in tickets]

    def settle(self) -> None:
        """Wait for calls that an error or Ctrl-C left behind."""
        while behind := [ticket for worker in self.workers for ticket in worker.open.values()]:
            self.wait(behind, first=True)

    def ask(
        self, submit: Callable[[Any], Ticket], replace: Callable[[Ticket], None] | None
    ) -> list[Any]:
        """The values of `submit(worker)` for every worker, once all are idle.

        While restarts are left, a lost worker is passed to `replace`, and its successor is asked.
        """
        self.settle()
        tickets = [submit(worker) for worker in self.workers]
        while replace is not None and self.restarts_left:
            self.settle()
            lost = next((own for own in tickets if own.error and own.worker.failure), None)
            if lost is None:
                break
            replace(lost)
            tickets[lost.worker.index] = submit(self.workers[lost.worker.index])
        return self.results(tickets)

    def replace(self, ticket: Ticket, arguments: tuple[object, ...]) -> Any:
        """Start a worker in the place of the one whose call failed, or close the pool and raise."""
        assert ticket.error is not None
        index = ticket.worker.index
        with self.closing_on_error():
            if not self.restarts_left:
                raise ticket.error
            self.restarts_left -= 1
            ticket.worker._fail(ticket.error)
            warnings.warn(f"replacing a worker, because {ticket.error}", stacklevel=2)
            self._start(index)
            self.prepare([self.workers[index].submit(self._build, *arguments)])
        return self.workers[index]

    def prepare(self, tickets: Sequence[Ticket]) -> None:
        """See to the calls without which a replacement is of no use."""
        self.results(tickets)
