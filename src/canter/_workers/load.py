"""How many of the usable cores other programs take."""

import os
import time
from collections.abc import Sequence
from pathlib import Path


class LoadMeter:
    """Measures the load from its creation on. Without Linux's counters, it finds none.

    This process does not count, nor do those whose ids are in `workers`.
    """

    def __init__(self, workers: Sequence[int] = ()) -> None:
        self._workers = workers
        self._began, self._before = time.perf_counter(), self._seconds_of_others()

    def busy_cores(self) -> float:
        """The mean number of usable cores that other programs have taken."""
        if self._before is None or (now := self._seconds_of_others()) is None:
            return 0.0
        return max(now - self._before, 0) / (time.perf_counter() - self._began)

    def _seconds_of_others(self) -> float | None:
        try:
            names = {f"cpu{core}" for core in os.sched_getaffinity(0)}
            rows = [line.split(None, 4) for line in Path("/proc/stat").read_text().splitlines()]
            ticks = sum(
                int(x) for row in rows if row[0] in names for x in row[1:4]
            )  # user to system
            for worker in self._workers:
                fields = Path(f"/proc/{worker}/stat").read_bytes().rpartition(b")")[2].split()
                ticks -= int(fields[11]) + int(fields[12])  # user and system
        except (AttributeError, LookupError, OSError, ValueError):
            return None
        return ticks / os.sysconf("SC_CLK_TCK") - time.process_time()
