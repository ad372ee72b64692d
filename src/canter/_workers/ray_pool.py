"""Workers as Ray actors."""

import contextlib
import functools
import os
import pickle
import sys
import time
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import canter
from canter._errors import UsageError, WorkerError
from canter._workers.actor import Actor, Answer, Flat, Message
from canter._workers.cluster import as_options, checked_resources, join, shortage
from canter._workers.pickling import dumps
from canter._workers.supervision import (
    GRACE,
    LOOK_EVERY,
    BasePool,
    BaseWorker,
    Ticket,
    raised,
)

DEFAULT_START_TIMEOUT = 60.0  # seconds
_WARN_AFTER = 15.0
_GONE_WITHIN = 30.0  # a killed actor, unless its node is cut off


def message(target: object, *arguments: object, tensors: Flat | None = None) -> Message:
    return dumps((target, arguments)), None if tensors is None else tensors.array


class RayTicket(Ticket):
    __slots__ = ("outbox", "vital")

    outbox: Flat  # the tensors that came with the value

    def __init__(self, worker: "RayWorker") -> None:
        super().__init__(worker)
        self.vital = False  # whether the worker has failed if this call does


class RayWorker(BaseWorker):
    """An actor. Its open tickets are held by the reference to their answer."""

    def __init__(self, index: int, actor: Any, ray: ModuleType, news: list[Any]) -> None:
        super().__init__(index)
        self.actor, self._ray = actor, ray
        self._news, self._told = news, list[Any]()
        self.greeting = self.submit(
            "greet", canter.__version__, [p or os.getcwd() for p in sys.path]
        )
        self.greeting.vital = True

    def submit(self, target: object, *arguments: Any) -> RayTicket:
        """Call a method of the worker's object, after any news that it has not had."""
        messages, ticket = [message(target, *arguments)], RayTicket(self)
        if self.failure is not None:
            ticket.done, ticket.error = True, self.failure
            return ticket
        if isinstance(target, str) and target != "greet" and self._told != self._news:
            messages, self._told = self._news + messages, list(self._news)
        self.open[self.actor.call.remote(*messages)] = ticket
        return ticket

    def receive(self, reference: object) -> None:
        if (ticket := self.open.get(reference)) is None:  # an earlier call has failed it
            return
        name = f"worker {self.index}"
        try:
            ticket.value, ticket.outbox = opened(self._ray.get(reference), name)
        except self._ray.exceptions.RayError as error:
            return self._fail(WorkerError(f"{name} was lost: {cause_of(error)}"))
        except _HungError as error:
            return self._fail(error)
        except WorkerError as error:
            if ticket.vital:
                return self._fail(error)
            ticket.error = error
        ticket.done = True
        del self.open[reference]
        return None

    def kill(self) -> None:
        self._ray.kill(self.actor)


class _HungError(WorkerError):
    pass


def opened(answer: Answer, name: str) -> tuple[Any, Flat]:
    """The value and the tensors of an actor's answer. Raises if the call did."""
    outcome, data, array = answer
    value = pickle.loads(data)
    if outcome == "hung":
        raise _HungError(f"{name} timed out; it was here:\n{value.rstrip()}")
    if outcome == "raised":
        error = raised(name, *value)
        if isinstance(error.original, ModuleNotFoundError):
            error.add_note("install that on every node, or send it with Ray's runtime_env")
        raise error
    return value, Flat(array)


def cause_of(error: Exception) -> str:
    """Ray's account, without its lists of identifiers."""
    lines = (line for line in str(error).splitlines() if not line.startswith("\t"))
    return f"{' '.join(line.strip() for line in lines):.600}"


class RayPool(BasePool):
    """`count` actors that each hold one object, made by `build(host, *arguments(index))`.

    With `here`, they are put on this machine.
    """

    def __init__(
        self,
        build: Callable[..., object],
        arguments: Callable[[int], tuple[Any, ...]],
        count: int,
        timeout: float,
        restarts: float,
        *,
        address: str,
        resources: Mapping[str, float],
        start_timeout: float,
        here: bool = False,
    ) -> None:
        super().__init__(build, timeout, restarts)
        if not start_timeout > 0:
            raise ValueError(f"start_timeout must be above 0, got {start_timeout}")
        self._resources, self._start_timeout = checked_resources(resources), start_timeout
        self.ray = ray = join(address)
        self._job = _job(ray)
        self._options = as_options(self._resources)
        if here:
            node = ray.get_runtime_context().get_node_id()
            self._options["label_selector"] = {"ray.io/node-id": node}
        self.news: list[object] = []  # references to calls that every worker makes before its next
        self._finalizer = weakref.finalize(self, _close, ray, self._job, self.workers, os.getpid())
        with self.closing_on_error():
            for index in range(count):
                self._start(index)
            self.results([w.submit(build, *arguments(w.index)) for w in self.workers])

    def _start(self, index: int) -> None:
        actor = _actor_class(self.ray).options(**self._options).remote(self.timeout)
        self.workers[index : index + 1] = [RayWorker(index, actor, self.ray, self.news)]
        self._moved, self._warned = time.monotonic(), False

    def publish(self, method: str, *arguments: object, tensors: Flat) -> None:
        """Store one call, for each worker to fetch when it next has work. It ends earlier ones."""
        self.check()
        self.news[:] = [self.ray.put(message(method, *arguments, tensors=tensors))]

    def check(self) -> None:
        """Ray starts a cluster of its own when it is used without one."""
        if _job(self.ray) != self._job:
            self.close()
        if self.closed:
            raise UsageError("the actors have been shut down, or Ray has")

    def prepare(self, tickets: Sequence[Any]) -> None:
        """They are not waited for, so that all the workers of a lost node come back at once."""
        for ticket in tickets:
            ticket.vital = True

    def _receive(self, block: bool) -> None:
        self.check()
        owners = {reference: worker for worker in self.workers for reference in worker.open}
        ray, references = self.ray, list(owners)
        if not owners:
            return
        ready = ray.wait(references, timeout=LOOK_EVERY)[0] if block else references
        if ready and (len(references) > 1 or not block):
            ready = ray.wait(references, num_returns=len(references), timeout=0)[0]
        unplaced = self._unplaced()
        for reference in ready:
            owners[reference].receive(reference)
        if unplaced > self._unplaced():
            self._moved = time.monotonic()
        elif unplaced:
            self._wait_for_room(unplaced)

    def _unplaced(self) -> int:
        return sum(not worker.greeting.done for worker in self.workers)

    def _wait_for_room(self, unplaced: int) -> None:
        waited, count = time.monotonic() - self._moved, len(self.workers)
        if waited < min(self._start_timeout, self._start_timeout if self._warned else _WARN_AFTER):
            return
        what = f"{unplaced} of {count} Ray actors have not started after {waited:.0f} s"
        what = ": ".join(filter(None, [what, shortage(self.ray, self._resources, count)]))
        if waited >= self._start_timeout:
            self.close()
            raise UsageError(f"{what}; add nodes, ask for less, or raise start_timeout")
        self._warned = True
        warnings.warn(f"{what}; waiting up to {self._start_timeout:g} s", stacklevel=1)


@functools.cache
def _actor_class(ray: Any) -> Any:
    return ray.remote(Actor)


def _job(ray: Any) -> str | None:
    return ray.get_runtime_context().get_worker_id() if ray.is_initialized() else None


def _close(ray: Any, job: str | None, workers: list[RayWorker], parent: int) -> None:
    if os.getpid() != parent or _job(ray) != job:  # the actors have ended with their owner
        return
    idle = [worker for worker in workers if worker.failure is None and not worker.open]
    try:
        with contextlib.suppress(ray.exceptions.RayError):
            calls = [worker.actor.call.remote(message("close")) for worker in idle]
            if calls:
                ray.wait(calls, num_returns=len(calls), timeout=GRACE)
    finally:
        for worker in workers:
            worker._fail(WorkerError("the actors have been shut down"))
    _await_deaths(ray, [worker.actor for worker in workers])


def _await_deaths(ray: Any, actors: list[Any]) -> None:
    """`ray.kill` only asks. An actor holds its resources, and answers, until a call to it fails."""
    deadline = time.monotonic() + _GONE_WITHIN
    for actor in actors:
        with contextlib.suppress(ray.exceptions.RayError):  # its death, or the deadline
            while (left := deadline - time.monotonic()) > 0:
                ray.get(actor.__ray_ready__.remote(), timeout=left)
