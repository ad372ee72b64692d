"""Where a thread's time goes. Each moment counts for one activity: the innermost."""

import functools
import threading
from collections import defaultdict
from collections.abc import Callable
from time import perf_counter
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


class _Clock(threading.local):
    def __init__(self) -> None:
        self.totals: defaultdict[str, float] = defaultdict(float)
        self.activity, self.since = "other", perf_counter()

    def switch(self, activity: str) -> str:
        """Count the time from now on for `activity`, and return the one that it replaces."""
        now, before = perf_counter(), self.activity
        self.totals[before] += now - self.since
        self.activity, self.since = activity, now
        return before

    def move(self, seconds: float, activity: str) -> None:
        """So much of the present activity's time was really another's."""
        self.totals[self.activity] -= seconds
        self.totals[activity] += seconds

    def read(self) -> dict[str, float]:
        self.switch(self.activity)
        return dict(self.totals)


CLOCK = _Clock()


def counted_as(activity: str, *, whole: bool = False) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """A function's time counts for `activity`. With `whole`, so does that of all that it calls."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def counted(*args: P.args, **kwargs: P.kwargs) -> R:
            before = CLOCK.switch(activity)
            try:
                return function(*args, **kwargs)
            finally:
                CLOCK.switch(before)

        @functools.wraps(function)
        def counted_whole(*args: P.args, **kwargs: P.kwargs) -> R:
            totals = CLOCK.read()
            try:
                return counted(*args, **kwargs)
            finally:
                seconds = sum(CLOCK.read().values()) - sum(totals.values())
                CLOCK.totals = defaultdict(float, totals)
                CLOCK.totals[activity] += seconds

        return counted_whole if whole else counted

    return decorate
