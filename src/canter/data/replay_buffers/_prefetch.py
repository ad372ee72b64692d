"""Making the next samples on a background thread."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeAlias

Sample: TypeAlias = tuple[Any, dict[Any, Any], bool]  # batch, info, whether it ends an epoch


class Prefetcher:
    """Keeps up to `depth` samples ready, but none from beyond the end of an epoch.

    One thread makes them in order, and the buffer calls `wait` before any change. So what is
    sampled never depends on timing.
    """

    def __init__(self, depth: int) -> None:
        self.depth = depth
        self.lock = threading.RLock()
        self._queue: deque[Future[Sample | None]] = deque()
        self._pool = ThreadPoolExecutor(1, "canter-prefetch")
        self._worker: int | None = None
        self._epoch_over = False

    def __reduce__(self) -> tuple[object, ...]:
        return Prefetcher, (self.depth,)

    def next(self, make: Callable[[], Sample]) -> Sample:
        with self.lock:
            try:
                sample = (self._queue.popleft().result() if self._queue else None) or make()
            except BaseException:
                self.replace([])
                raise
            if sample[2]:
                self.replace([])
            else:
                while len(self._queue) < self.depth:
                    self._queue.append(self._pool.submit(self._make_ahead, make))
            return sample

    def _make_ahead(self, make: Callable[[], Sample]) -> Sample | None:
        self._worker = threading.get_ident()
        if self._epoch_over:
            return None
        sample = make()
        self._epoch_over = sample[2]
        return sample

    def wait(self) -> None:
        if self._queue and threading.get_ident() != self._worker:  # a transform may write, too
            wait(self._queue.copy())

    def ready(self) -> list[Sample]:
        self.wait()
        results = (future.result() for future in self._queue if not future.exception())
        return [sample for sample in results if sample]

    def replace(self, samples: list[Sample]) -> None:
        with self.lock:
            self.wait()
            self._queue.clear()
            for sample in samples:
                self._queue.append(Future())
                self._queue[-1].set_result(sample)
            self._epoch_over = any(sample[2] for sample in samples)
