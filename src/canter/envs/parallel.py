"""Several envs as one, stepped in worker processes through shared memory."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from canter._errors import UsageError, WorkerError
from canter._torchrl.keywords import ignores_tuning
from canter._trees import GivenOptions, State
from canter._workers.memory import Shared
from canter._workers.pool import DEFAULT_TIMEOUT, Pool, Worker, usable_cores
from canter._workers.serve import Host
from canter._workers.supervision import Ticket
from canter.data import Categorical
from canter.data.specs.base import Device
from canter.envs import _inherit
from canter.envs._core import derive_seed
from canter.envs._frame import Arrays, Frame, Rows, Stepper, row_of, widen
from canter.envs._layout import LOST, Layout
from canter.envs.batched import (
    BatchedEnv,
    EnvCreator,
    Factory,
    SerialEnv,
    _set_seed,
    _train,
    bind_rows,
    creators,
    description,
)

STEP, RESET, MASKED = 0, 1, 2  # the bits of a command


class Board:
    """What the parent and the workers share: a frame, a command, and the rows that it is for."""

    def __init__(self, layout: Layout, memory: Shared) -> None:
        count = layout.batch_size.numel()
        self.frame = Frame(layout, lambda size: memory.view(size + count + 1))
        size = self.frame.size
        tail = np.frombuffer(memory.view(size + count + 1), np.uint8, count + 1, size)
        self.rows, self.command = tail[1:].view(bool).reshape(layout.batch_size), tail.data


class _Server:
    """The envs of one worker."""

    def __init__(
        self, host: Host, make: Sequence[EnvCreator], first: int, settings: _inherit.Settings
    ) -> None:
        _inherit.adopt(settings)
        self.host, self.rows = host, slice(first, first + len(make))
        self.env = SerialEnv(len(make), make)
        self.close = self.env.close

    def bind(self, layout: Layout) -> None:
        self.board = board = Board(layout, self.host.memories[0])
        self.chosen = board.rows[self.rows]
        now, next = dict(board.frame.now), dict(board.frame.next)
        for arrays in (now, next):
            arrays.pop(LOST, None)  # the parent's to write
        self.calls = bind_rows(self.env._envs, now, next, self.rows.start)

    def ping(self) -> None:
        command = self.board.command[0]
        self.calls[command & RESET](self.chosen if command & MASKED else None)

    def ping_with(self, objects: Arrays) -> Arrays:
        """A ping for envs with non-tensor entries, which shared memory cannot hold."""
        own = row_of(self.board.frame.objects, self.rows)
        for path, array in objects.items():
            own[path][...] = array
        self.ping()
        return own

    def each(
        self, function: Callable[..., object], arguments: Sequence[object] | None
    ) -> list[Any]:
        return self.env._each(function, arguments)


class ParallelEnv(BatchedEnv):
    """`num_workers` envs in worker processes, with the data that a `SerialEnv` of them gives.

    Args:
        create_env_fn: a function that makes an env, or a list of them. Lambdas, and classes
            defined in a notebook, are fine.
        create_env_kwargs: its arguments, or a list of them.
        num_processes: by default one for each core, and no more than there are envs.
        timeout: seconds after which a worker that has not answered counts as hung.
        restart_workers: how many failed workers to replace before raising. The step that was
            lost becomes a row of padding that truncates the episodes and has `"worker_lost"` set.

    >>> from canter.envs import GymEnv, ParallelEnv
    >>> with ParallelEnv(4, lambda: GymEnv("Pendulum-v1")) as env:
    ...     env.rollout(10).shape
    torch.Size([4, 10])
    """

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        count = arguments[0] if arguments else keywords.get("num_workers")
        needs_process = keywords.keys() & {"num_processes", "timeout", "restart_workers"}
        if (
            cls is ParallelEnv
            and count == 1
            and keywords.get("serial_for_single")
            and not needs_process
        ):
            return SerialEnv(*arguments, **keywords)
        return super().__new__(cls)

    @ignores_tuning("ParallelEnv")
    def __init__(
        self,
        num_workers: int,
        create_env_fn: Factory | Sequence[Factory],
        *,
        create_env_kwargs: GivenOptions | Sequence[GivenOptions] | None = None,
        device: Device = None,
        num_processes: int | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        restart_workers: int = 0,
    ) -> None:
        super().__init__(device=device)
        self._make = creators(num_workers, create_env_fn, create_env_kwargs)
        count = min(num_workers, usable_cores() if num_processes is None else num_processes)
        if count < 1:
            raise ValueError(f"num_processes must be at least 1, got {num_processes}")
        edges = [num_workers * index // count for index in range(count + 1)]
        self._parts = [slice(*edges[index : index + 2]) for index in range(count)]
        self._seed: int | None = None
        self._lost: Rows = None  # envs whose worker was replaced since their last reset
        memory = Shared()
        self._pool = Pool(_Server, self._arguments, [[memory]] * count, timeout, restart_workers)
        with self._pool.closing_on_error():
            self._describe(self._each(description))
            if restart_workers:
                lost = Categorical(2, (*self.batch_size, 1), dtype=torch.bool)
                self.observation_spec = self.observation_spec.clone().set(LOST, lost)
            self._shared_layout = Layout(
                {r: s.to("cpu") for r, s in self._role_specs.items()}, self.batch_size
            )
            self._board = Board(self._shared_layout, memory)
            self._pool.results([w.submit("bind", self._shared_layout) for w in self._pool.workers])

    def _arguments(self, index: int) -> tuple[object, ...]:
        part = self._parts[index]
        return self._make[part], part.start, _inherit.settings()

    def _each(
        self, function: Callable[..., object], arguments: Sequence[object] | None = None
    ) -> list[Any]:
        def submit(worker: Worker) -> Ticket:
            own = arguments and arguments[self._parts[worker.index]]
            return worker.submit("each", function, own)

        try:
            answers = self._pool.ask(submit, self._replace if "_board" in vars(self) else None)
        except WorkerError as error:
            if error.original is None or self._pool.closed:
                raise
            raise error.original from error  # as a `SerialEnv` would, so that `hasattr` works
        return [value for values in answers for value in values]

    def _set_seed(self, seed: int) -> None:
        self._seed = seed
        super()._set_seed(seed)

    def _bind(self, now: Arrays, next: Arrays) -> Stepper:
        frame, layout = self._board.frame, self._step_layout
        inputs = [(frame.now[path], now[path]) for path in layout.actions | layout.states]
        outputs = [(next[path], frame.next[path]) for path in frame.next]
        firsts = [(now[path], frame.now[path]) for path in layout.carried]

        def step(rows: Rows) -> None:
            self._ready()
            for shared, array in inputs:
                shared[...] = array
            self._run(STEP, rows)
            for array, shared in outputs:
                array[...] = shared
            if self._lost is not None:
                self._close_episodes(now, next, self._lost if rows is None else self._lost & rows)

        def reset(rows: Rows) -> None:
            self._ready()
            self._run(RESET, rows)
            for array, shared in firsts:
                np.copyto(array, shared, where=widen(rows, array))
            if self._lost is not None:
                self._lost = (
                    None if rows is None or not (self._lost & ~rows).any() else self._lost & ~rows
                )

        return Stepper(step, reset)

    def _ready(self) -> None:
        if self._pool.closed:
            raise UsageError("the env is closed, or its worker processes have failed")
        for worker in self._pool.workers:
            if worker.open:
                self._pool.settle()

    def _run(self, command: int, rows: Rows) -> None:
        """Have the workers step or reset their share of `rows`."""
        board, pool = self._board, self._pool
        board.command[0] = command if rows is None else command | MASKED
        workers = pool.workers
        if rows is not None:
            board.rows[...] = rows
            workers = [worker for worker in workers if rows[self._parts[worker.index]].any()]
        if board.frame.objects:
            tickets = [self._order(worker) for worker in workers]
        elif not (tickets := pool.ping(workers)):
            return
        pool.wait(tickets)
        if pool.restarts_left:
            pool.settle()  # after a failure, the others must finish before the command changes
        for ticket in tickets:
            if ticket.error is not None:
                self._replace(ticket)
            elif ticket.value is not None:
                self._take_objects(ticket)

    def _order(self, worker: Worker) -> Ticket:
        if not (objects := self._board.frame.objects):
            return worker.ping()
        return worker.submit("ping_with", row_of(objects, self._parts[worker.index]))

    def _take_objects(self, ticket: Ticket) -> None:
        for path, array in (ticket.value or {}).items():
            self._board.frame.objects[path][self._parts[ticket.worker.index]] = array

    def _replace(self, ticket: Ticket) -> None:
        """Start a new worker, and reset its envs."""
        pool, index = self._pool, ticket.worker.index
        worker, part = pool.replace(ticket, self._arguments(index)), self._parts[index]
        with pool.closing_on_error():
            calls = [worker.submit("bind", self._shared_layout)]
            calls.append(worker.submit("each", _train, [self.training] * len(self._make[part])))
            if self._seed is not None:
                self._seed = derive_seed(self._seed, len(self))
                seeds = [derive_seed(self._seed, row) for row in range(part.start, part.stop)]
                calls.append(worker.submit("each", _set_seed, seeds))
            pool.results(calls)
            self._board.command[0] = RESET
            pool.results([reset := self._order(worker)])
            self._take_objects(reset)
        self._lost = np.zeros(self.batch_size, bool) if self._lost is None else self._lost
        self._lost[part] = True

    def _close_episodes(self, now: Arrays, next: Arrays, rows: np.ndarray) -> None:
        """Write a step in which nothing happens, except that the episodes are truncated."""
        layout = self._step_layout
        for path in layout.carried | layout.rewards:
            next[path][rows] = 0 if path in layout.rewards else now[path][rows]
        for group in layout.flag_groups:
            next[(*group, "done")][rows] = next[(*group, "truncated")][rows] = True
        next[LOST][rows] = True

    def close(self) -> None:
        self._pool.close()
        self.__dict__.pop("_board", None)
        self.__dict__.pop("_own", None)
        super().close()

    def __getstate__(self) -> State:
        raise TypeError("a ParallelEnv cannot be copied or pickled: pass a function that makes it")
