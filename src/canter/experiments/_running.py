"""Shares trials out among this process, worker processes or a Ray cluster."""

import contextlib
import dataclasses
import math
import shutil
import signal
import subprocess
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from canter import _ranks
from canter._errors import UsageError
from canter._limits import memory_available, memory_used
from canter._runs import outcomes
from canter._workers.cluster import join
from canter._workers.pool import MAX_WORKERS, Pool, usable_cores
from canter._workers.ray_pool import DEFAULT_START_TIMEOUT, RayPool
from canter._workers.supervision import BasePool, Ticket
from canter.algorithms._configs import OffPolicyConfig
from canter.experiments._progress import Progress
from canter.experiments._trial import (
    Files,
    Server,
    Trial,
    files_in,
    record_failure,
    result_of,
    train,
    write_files,
)
from canter.trainers import Trainer

_NO_LIMIT = 1e9  # a trial's own `timeout` notices a hang
_ATTEMPTS = 3  # of a trial whose worker is lost
_TO_SAVE = 30.0  # seconds that the trials get after Ctrl-C
_HEADROOM = 1.25


@dataclasses.dataclass(frozen=True)
class Needs:
    """Of one trial."""

    cores: float
    memory: float  # in bytes

    @classmethod
    def of(cls, trainer: Trainer) -> "Needs":
        """While it is open. A trial with a GPU or a cluster of its own gets the machine."""
        config, memory = trainer.config, float(memory_used())
        workers = getattr(config, "num_workers", 0)
        if isinstance(config, OffPolicyConfig) and not config.replay.on_disk:
            specs = trainer.algorithm.specs.observations.values()
            row = 64 + sum(spec.shape.numel() * spec.dtype.itemsize for spec in specs)
            rows = min(config.replay.capacity, config.total_frames)
            memory += rows * row * (1 if config.replay.compact else 2)
        is_alone = config.device != "cpu" or getattr(getattr(config, "ray", None), "address", None)
        cores = math.inf if is_alone else max(config._torch_threads, workers)
        return cls(cores, memory + workers * memory_used())


def lanes(needs: Sequence[Needs], workers: int | None, ray: str | None) -> int:
    """How many trials run at once."""
    if workers is not None and not 1 <= workers <= MAX_WORKERS:
        raise UsageError(f"workers must be from 1 to {MAX_WORKERS:,}, not {workers}")
    if workers is not None or _ranks.count() > 1:
        return workers or 1
    cores, memory = max(x.cores for x in needs), _HEADROOM * max(x.memory for x in needs)
    if ray is None:
        return max(int(min(usable_cores() / cores, memory_available() / max(memory, 1))), 1)
    whole = join(ray).cluster_resources()
    if cores == math.inf:
        return max(int(whole.get("GPU", 0)), 1)
    return max(int(min(whole.get("CPU", 0) / cores, whole.get("memory", 0) / max(memory, 1))), 1)


class Runner:
    """`due` gives the trials that can start, and is asked again whenever one has ended."""

    def __init__(self, due: Callable[[], Sequence[Trial]], progress: Progress) -> None:
        self._due, self._progress = due, progress
        self._queue: deque[Trial] = deque()
        self._losses: Counter[Path] = Counter()
        self.first_failure: tuple[Exception | None, str] = None, ""  # with its traceback

    def run(self, count: int, ray: str | None, needs: Needs) -> None:
        self._queue.extend(self._due())
        with self._progress, _exiting_on_sigterm():
            if self._queue and ray is None and count == 1:
                self._in_turn()
            elif self._queue:
                with contextlib.closing(pool := _pool(count, ray, needs)):
                    try:
                        self._in_parallel(pool)
                    except (KeyboardInterrupt, SystemExit):
                        _let_them_save(pool)
                        raise

    def _ended(self, trial: Trial, error: Exception | None) -> None:
        if not self.first_failure[1] and (failure := outcomes.failure_of(trial.folder)):
            self.first_failure = error, failure.traceback
        self._progress.ended(trial, result_of(trial.folder))
        self._queue.extend(self._due())

    def _in_turn(self) -> None:
        while self._queue:
            self._progress.started(trial := self._queue.popleft())
            self._ended(trial, train(trial))

    def _in_parallel(self, pool: BasePool) -> None:
        running: dict[Ticket, Trial] = {}
        most, is_remote = len(pool.workers), isinstance(pool, RayPool)
        while self._queue or running:
            for worker in [own for own in pool.workers if own.failure and self._queue]:
                if worker.index < most:
                    _replace(pool, worker.index)
            busy = {ticket.worker for ticket in running}
            for worker in pool.workers:
                if (
                    self._queue
                    and len(running) < most
                    and not (worker.open or worker.failure or worker in busy)
                ):
                    trial = self._queue.popleft()
                    call = (
                        ("train_copy", trial, files_in(trial.folder))
                        if is_remote
                        else ("train", trial)
                    )
                    running[worker.submit(*call)] = trial
                    self._progress.started(trial)
            pool.wait(
                [x for worker in pool.workers for x in worker.open.values()] + [*running],
                first=True,
            )
            for ticket in [own for own in running if own.done]:
                trial, error = running.pop(ticket), ticket.error
                if error is not None and ticket.worker.failure is None:
                    raise error
                if error is not None:
                    if "SIGKILL" in str(error):  # as when memory runs out
                        most = max(most - 1, 1)
                    self._lost(trial, error)
                elif not is_remote:
                    self._ended(trial, ticket.value)
                else:
                    _install(ticket.value, trial.folder)
                    if result_of(trial.folder).state == "unfinished":
                        self._queue.appendleft(trial)
                    else:
                        self._ended(trial, None)

    def _lost(self, trial: Trial, error: Exception) -> None:
        self._losses[trial.folder] += 1
        if result_of(trial.folder).state != "unfinished":
            self._ended(trial, None)
        elif self._losses[trial.folder] < _ATTEMPTS:
            self._progress.paused(trial)
            self._queue.appendleft(trial)
        else:
            record_failure(trial.folder, error)
            self._ended(trial, error)


def _pool(count: int, ray: str | None, needs: Needs) -> BasePool:
    if ray is None:
        return Pool(Server, lambda index: (), [[]] * count, _NO_LIMIT, 0)
    resources = {"GPU": 1.0} if needs.cores == math.inf else {"CPU": needs.cores}
    return RayPool(
        Server,
        lambda index: (),
        count,
        _NO_LIMIT,
        0,
        address=ray,
        resources=resources,
        start_timeout=DEFAULT_START_TIMEOUT,
    )


def _replace(pool: BasePool, index: int) -> None:
    """On a cluster that has lost a node, the new worker waits for room while the others go on."""
    if isinstance(pool, RayPool):
        others = any(worker.greeting.done and not worker.failure for worker in pool.workers)
        pool._start_timeout = _NO_LIMIT if others else DEFAULT_START_TIMEOUT
    pool._start(index)
    pool.prepare([pool.workers[index].submit(Server)])


def _install(files: Files, folder: Path) -> None:
    """A kill between the renames leaves no run, and the trial then starts again."""
    draft = folder.with_name(f".{folder.name}.tmp")
    shutil.rmtree(draft, ignore_errors=True)
    write_files(files, draft)
    shutil.rmtree(old := folder.with_name(f".{folder.name}.old"), ignore_errors=True)
    folder.rename(old)
    draft.rename(folder)
    shutil.rmtree(old)


def _let_them_save(pool: BasePool) -> None:
    processes = [x.process for x in pool.workers if x.open and hasattr(x, "process")]
    for process in processes:
        process.terminate()
    for process in processes:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_TO_SAVE)


@contextlib.contextmanager
def _exiting_on_sigterm() -> Iterator[None]:
    def leave(number: int, frame: object) -> None:
        raise SystemExit(128 + number)

    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, leave)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
