"""Worker processes that step the last envs of a batch, and can give them back at any step."""

import contextlib
import os
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from canter._capture.guards import environment
from canter._errors import WorkerError
from canter._workers.memory import Shared
from canter._workers.pool import DEFAULT_TIMEOUT, Pool
from canter._workers.serve import Host
from canter.envs import EnvBase, _inherit
from canter.envs._frame import Frame, Rows
from canter.envs._layout import Layout
from canter.envs._spread.copies import NotTransferableError
from canter.envs._spread.transfer import Transfer
from canter.envs.batched import bind_rows
from canter.envs.parallel import MASKED, RESET, Board

# The wait after a snapshot of the workers' envs: in seconds, and in the time that it took.
_LEAST_WAIT, _WAIT_PER_COST = 1.0, 200
# The audit events of side effects, apart from opening a file to write.
_OUTSIDE = (
    "socket.",
    "subprocess.",
    "os.system",
    "os.exec",
    "os.fork",
    "os.posix_spawn",
    "os.remove",
    "os.rename",
    "os.mkdir",
    "sqlite3.",
    "builtins.input",
)


class _Server:
    """The envs of one worker. Any of their steps may be taken again in the main process."""

    def __init__(
        self, host: Host, transfer: Transfer, layout: Layout, rows: slice, settings: Any
    ) -> None:
        _inherit.adopt(settings)
        self.board, self.transfer, self.rows = Board(layout, host.memories[0]), transfer, rows
        self.chosen = self.board.rows[rows]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the main process has shown them
            self.envs = transfer.arrive(rows.stop - rows.start)
        self.is_stepping, self.refused = False, ""
        sys.dont_write_bytecode = True
        sys.addaudithook(self._refuse_side_effects)

    def _refuse_side_effects(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Their order would change, and a step that is taken again would repeat them."""
        if self.is_stepping and (
            event.startswith(_OUTSIDE)
            or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
        ):
            self.refused = f"it reaches outside its process, with {event}"
            raise NotTransferableError(self.refused)

    def load(self, saved: object, variables: dict[str, str]) -> None:
        os.environ.clear()
        os.environ.update(variables)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self.envs = self.transfer.load(saved, self.envs)
        frame = self.board.frame
        self.calls = bind_rows(self.envs, frame.now, frame.next, self.rows.start)

    def save(self) -> Any:
        return self.transfer.save(self.envs)

    def state_dicts(self) -> list[Any]:
        return [env.state_dict() for env in self.envs]

    def ping(self) -> None:
        command = self.board.command[0]
        self.is_stepping = True
        try:
            self.calls[command & RESET](self.chosen if command & MASKED else None)
        finally:
            self.is_stepping = False
        if self.refused or not self.transfer.is_unchanged():
            raise NotTransferableError(self.refused or "it changes shared state or a generator")

    def close(self) -> None:
        """The main process closes the envs."""


class Helpers:
    """`count` workers, which start in the background. The first `kept` envs are not theirs.

    A snapshot of their envs and a log of the calls since are kept here. So after any failure,
    `give_back` has the envs as they were after the last call that succeeded.
    """

    def __init__(
        self, transfer: Transfer, envs: Sequence[EnvBase], layout: Layout, count: int
    ) -> None:
        transfer.prepare(envs)
        edges = [-(-len(envs) * index // (count + 1)) for index in range(1, count + 2)]
        self.kept, self.parts = edges[0], [slice(*edges[i : i + 2]) for i in range(count)]
        self.transfer, self.layout = transfer, layout
        self.board = Board(layout, memory := Shared())
        self.inputs = [self.board.frame.now[path] for path in layout.actions | layout.states]
        self.snapshot: list[Any] | None = None  # None if the main process's own envs are that
        self.log: list[tuple[int, Rows, list[bytes]]] = []
        self.is_sound = True  # whether the workers' envs have taken just the calls in the log
        self.failure = "an env has changed state that they share"  # why `run` last returned False
        settings = _inherit.settings()
        self.pool = Pool(
            _Server,
            lambda index: (transfer, layout, self.parts[index], settings),
            [[memory]] * count,
            DEFAULT_TIMEOUT,
            0,
            wait=False,
        )

    @property
    def can_answer(self) -> bool:
        return self.is_sound and not self.pool.closed

    def have_started(self) -> bool:
        """Raises if one has failed to."""
        self.pool.drain()
        if not all(ticket.done for ticket in self.pool.starts):
            return False
        self.pool.results(self.pool.starts)
        return True

    def take(self, envs: Sequence[EnvBase]) -> None:
        """Give the workers copies of their envs."""
        self.variables = dict(environment())
        saved = [self.transfer.save(envs[part]) for part in self.parts]
        workers = self.pool.workers
        self.pool.results([w.submit("load", saved[w.index], dict(os.environ)) for w in workers])
        self.rebase(None, _LEAST_WAIT)

    def rebase(self, snapshot: list[object] | None, wait: float = _LEAST_WAIT) -> None:
        self.snapshot, self.log = snapshot, []
        self.snapshot_at = time.perf_counter() + wait

    def ask(self, method: str) -> list[Any]:
        self.is_sound = False
        answers = self.pool.results([worker.submit(method) for worker in self.pool.workers])
        self.is_sound = True
        return answers

    def take_snapshot(self) -> None:
        began = time.perf_counter()
        snapshot = self.ask("save")
        self.rebase(snapshot, max(_LEAST_WAIT, _WAIT_PER_COST * (time.perf_counter() - began)))

    def run(self, command: int, rows: Rows, meanwhile: Callable[[], object]) -> bool:
        """Step or reset on the board. Returns whether the workers did it as this process would."""
        board, pool = self.board, self.pool
        workers = pool.workers
        board.command[0] = command if rows is None else command | MASKED
        if rows is not None:
            board.rows[...] = rows = rows.copy()
            workers = [worker for worker in workers if rows[self.parts[worker.index]].any()]
        self.is_sound = False
        if tickets := pool.ping(workers, meanwhile):
            pool.wait(tickets)
            if errors := [ticket.error for ticket in tickets if ticket.error is not None]:
                self.failure = str(errors[0].original or errors[0])
                return False
        if not self.transfer.is_unchanged():  # by an env of this process, which comes before theirs
            return False
        self.log.append((command, rows, [array.tobytes() for array in self.inputs]))
        self.is_sound = True
        return True

    def give_back(self, envs: Sequence[EnvBase]) -> list[EnvBase]:
        """All the envs, up to date. `envs` are those of the main process."""
        self._shorten_log()
        envs = list(envs)
        for part, saved in zip(self.parts, self.snapshot or (), strict=False):
            envs[part] = self.transfer.load(saved, envs[part])
        if self.log:
            self._replay(envs[self.kept :])
        self.rebase(None)
        return envs

    def _replay(self, envs: Sequence[EnvBase]) -> None:
        frame = Frame(self.layout)
        inputs = [frame.now[path] for path in self.layout.actions | self.layout.states]
        calls = bind_rows(envs, frame.now, frame.next, self.kept)
        with self.transfer.as_before():
            for command, rows, values in self.log:
                for array, value in zip(inputs, values, strict=True):
                    array.reshape(-1).view(np.uint8)[:] = np.frombuffer(value, np.uint8)
                calls[command](None if rows is None else rows[self.kept :])

    def _shorten_log(self) -> None:
        if self.log and self.can_answer:
            with contextlib.suppress(WorkerError):  # the log still leads to the same envs
                self.take_snapshot()

    def close(self) -> None:
        """End the workers. `give_back` still works."""
        self._shorten_log()
        self.pool.close()
