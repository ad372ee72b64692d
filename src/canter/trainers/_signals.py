"""Ctrl-C and SIGTERM, put off until the run is between two batches and can be saved."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from canter._clock import CLOCK
from canter.trainers._watchdog import HangError

_ECHO = 0.5  # seconds within which a second Ctrl-C is the first, passed on by a launcher


@contextlib.contextmanager
def deferred(stop: Callable[[], None], talk: bool) -> Iterator[None]:
    """A signal calls `stop`, and takes its usual effect when the block has ended."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    usual: dict[int, Any] = {n: signal.getsignal(n) for n in numbers}
    usual = {n: handler for n, handler in usual.items() if handler not in (signal.SIG_IGN, None)}
    caught: list[tuple[int, float]] = []

    def act(number: int, frame: FrameType | None) -> None:
        if not callable(handler := usual[number]):
            raise SystemExit(128 + number)
        handler(number, frame)

    def catch(number: int, frame: FrameType | None) -> None:
        again = caught and number == signal.SIGINT and time.monotonic() > caught[0][1] + _ECHO
        # Compiling a long graph takes a while. And on a GPU, Inductor's compiler may have got the
        # signal too, and the batch would then run eagerly.
        if again or CLOCK.activity == "compiling":
            act(number, frame)
        elif not caught:
            caught.append((number, time.monotonic()))
            if talk:
                with contextlib.suppress(OSError):
                    os.write(2, b"\nsaving after this batch; Ctrl-C again stops at once\n")
        stop()

    for number in usual:
        signal.signal(number, catch)
    try:
        yield
    except HangError:  # the batch will never be finished
        if caught:
            act(caught[0][0], None)
        raise
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)
    if caught:
        act(caught[0][0], None)
