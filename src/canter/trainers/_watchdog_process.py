"""The watchdog's own program. It runs apart, since a call that hangs may be holding the GIL.

Its input has a byte for each look at the trainer's stack, and the number of each signal that the
trainer gets. It is run by its path and imports little, so that it starts in milliseconds.
"""

import contextlib
import os
import select
import signal
import sys
import time

MOVING, EXCUSED = b"\xfe", b"\xff"  # on the second, it is stuck where no timeout applies
INTERRUPT, SHOW_STACK = signal.SIGURG, signal.SIGVTALRM  # which few programs have a use for
_TICK = 0.1  # seconds


def main(parent: int, timeout: float, patience: float, grace: float) -> None:
    """`patience` takes the place of `timeout` after SIGTERM. An interruption has `grace` to act."""
    stuck, told_to_end, then = 0.0, False, time.monotonic()
    while stuck < (limit := min(patience, timeout) if told_to_end else timeout):
        if (news := _news(parent)) is None:
            return
        now = time.monotonic()
        stuck, then = stuck + (0 if _is_stopped(parent) else min(now - then, 1)), now
        if signal.SIGTERM in news and not told_to_end:
            stuck, told_to_end = 0, True
        if MOVING in news or (EXCUSED in news and not told_to_end):
            stuck = 0
    os.kill(parent, INTERRUPT)
    while time.monotonic() < then + grace:
        if _news(parent) is None:
            return
    with contextlib.suppress(OSError):
        cause = f"a call has not returned for {limit:g} s and cannot be interrupted"
        os.write(2, f"\nerror: {cause}, so the process is killed. It was here:\n".encode())
    os.kill(parent, SHOW_STACK)
    time.sleep(0.5)
    if os.getppid() == parent:
        os.kill(parent, signal.SIGKILL)


def _news(parent: int) -> bytes | None:
    """What has come within a tick. None once the parent has ended."""
    news = (os.read(0, 4096) or None) if select.select([0], [], [], _TICK)[0] else b""
    return news if os.getppid() == parent else None


def _is_stopped(process: int) -> bool:
    """By a scheduler or a debugger."""
    with contextlib.suppress(OSError), open(f"/proc/{process}/stat", "rb") as file:
        return file.read().rpartition(b")")[2].split()[0] in (b"T", b"t")
    return False


if __name__ == "__main__":
    main(int(sys.argv[1]), *map(float, sys.argv[2:]))
