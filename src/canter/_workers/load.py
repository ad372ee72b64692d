"""How many of the usable cores other processes leave idle."""

import os
import time


class LoadMeter:
    """Measures the load from its creation on. Without Linux's counters, it finds none."""

    def __init__(self) -> None:
        self._began, self._others = time.perf_counter(), _seconds_of_others()

    def busy_cores(self) -> float:
        """The mean number of usable cores that other processes have taken."""
        seconds = time.perf_counter() - self._began
        return max(_seconds_of_others() - self._others, 0) / seconds


def _seconds_of_others() -> float:
    """The time that the usable cores have worked, less this process's own."""
    try:
        names = {f"cpu{core}" for core in os.sched_getaffinity(0)}
        with open("/proc/stat") as file:
            rows = [line.split() for line in file if line.startswith("cpu")]
        # The first three columns are user, nice and system time.
        ticks = sum(int(x) for name, *columns in rows if name in names for x in columns[:3])
    except (AttributeError, OSError, ValueError):
        return 0.0
    return ticks / os.sysconf("SC_CLK_TCK") - time.process_time()
