"""Where the time goes."""

import functools
from collections.abc import Callable
from time import perf_counter
from typing import Any, ClassVar, ParamSpec, Self, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


class timeit:
    """Adds the wall time of a block, or of a function's calls, to the total kept under `name`.

    It does not wait for a GPU, whose work is therefore counted where its result is first read.

    >>> from canter.record import timeit
    >>> timeit.erase()
    >>> for _ in range(3):
    ...     with timeit("sum"):
    ...         total = sum(range(1000))
    >>> 0 < timeit.todict()["sum"] < timeit.todict(percall=False)["sum"]
    True
    """

    __slots__ = ("_began", "name")
    _totals: ClassVar[dict[str, list[float]]] = {}  # seconds and calls
    _rounds: ClassVar[int] = 0

    def __init__(self, name: str) -> None:
        self.name = name

    def __enter__(self) -> Self:
        self._began = perf_counter()
        return self

    start = __enter__

    def __exit__(self, *exception: object) -> None:
        seconds = perf_counter() - self._began
        total = self._totals.get(self.name) or self._totals.setdefault(self.name, [0.0, 0])
        total[0] += seconds
        total[1] += 1

    def elapsed(self) -> float:
        """Seconds since the block was entered, or since `start`."""
        return perf_counter() - self._began

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def timed(*args: Any, **kwargs: Any) -> R:
            with timeit(self.name):  # a fresh one, because calls may overlap
                return function(*args, **kwargs)

        return timed

    @classmethod
    def todict(cls, percall: bool = True, prefix: str | None = None) -> dict[str, float]:
        """The seconds under each name: the mean of a call, or the total."""
        return {
            f"{prefix}/{name}" if prefix else name: seconds / calls if percall else seconds
            for name, (seconds, calls) in cls._totals.items()
        }

    @classmethod
    def print(cls, prefix: str | None = None) -> str:
        """Print a line for each name, and return the text."""
        text = "\n".join(
            f"{f'{prefix} -- ' if prefix else ''}{name} took {1e3 * seconds / calls:.4f} msec "
            f"(total = {seconds:.4f} sec in {calls} calls)"
            for name, (seconds, calls) in sorted(cls._totals.items())
        )
        print(text)
        return text

    @classmethod
    def printevery(
        cls, num_prints: int, total_count: int, *, prefix: str | None = None, erase: bool = False
    ) -> None:
        """Call it in each of `total_count` rounds of a loop, and it prints in `num_prints`."""
        cls._rounds += 1
        if cls._totals and cls._rounds % max(total_count // num_prints, 1) == 0:
            cls.print(prefix)
            if erase:
                cls.erase()

    @classmethod
    def erase(cls) -> None:
        cls._totals.clear()
