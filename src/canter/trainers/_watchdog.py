"""Ending a run that hangs in its own process, as the pool does with a worker.

A thread looks at the stack now and then, so steps pay nothing. The run is stuck while one call of
code from outside, such as an env's `step` or a hook, stays on it. A slow batch is not stuck.
"""

import contextlib
import faulthandler
import inspect
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator
from types import CodeType, FrameType
from typing import NamedTuple

from canter._workers.supervision import BasePool
from canter.trainers._subclasses import is_users

PATIENCE = 8.0  # seconds that one call may go on after SIGTERM
GRACE = 3.0  # seconds for an interrupted call to give way, before the process is killed
_LOOK_EVERY = 0.5
# A call into these may span a whole batch.
_LIBRARIES = {"torch", "tensordict", "numpy", "numba", "llvmlite", "safetensors", "ray"}
_LIBRARIES |= {"transformers", "peft", *sys.stdlib_module_names}
_STEPPING = ("canter.envs", "canter.collectors", "canter._llm.env")


class _Hung(BaseException):
    """No `except Exception` in an env swallows it."""


class HangError(TimeoutError):
    """A call did not return."""


class _Call(NamedTuple):
    frame: FrameType  # held, so that a later call cannot be taken for it
    progress: object
    is_step: bool  # whether the timeout ends it. A hook may take long, and workers have their own


@contextlib.contextmanager
def watching(kinds: Iterable[type], timeout: float, *, sigterm: bool = False) -> Iterator[None]:
    """Raise `HangError` in a block that hangs. If it cannot be interrupted, kill the process.

    The methods of the user's `kinds` may take long. With `sigterm`, that signal has a
    handler which lets the block go on, and cuts the wait short.
    """
    if os.name != "posix" or threading.current_thread() is not threading.main_thread():
        yield
        return
    from canter.trainers import _watchdog_process as program

    root, done, places = sys._getframe(1), threading.Event(), []
    while _package(root) == "contextlib" and root.f_back is not None:
        root = root.f_back
    methods = {code for kind in kinds for code in _methods_of(kind)}

    def interrupt(number: int, frame: FrameType | None) -> None:
        if not done.is_set():
            places.append(_report(frame, "a call does not return, so the run ends"))
            raise _Hung

    def look(tell: Callable[[bytes], None]) -> None:
        before, looks, pause = None, 0, min(_LOOK_EVERY, timeout / 4)
        while not done.wait(pause):
            call = _call_in(frame := _main_frame(), root, methods)
            looks, before = looks + 1 if call is not None and call == before else 0, call
            if call is None or not looks:
                tell(program.MOVING)
            elif not call.is_step:
                tell(program.EXCUSED)
                if looks == round(timeout / pause) and call.progress is None:
                    _report(frame, f"a call has not returned for {timeout:g} s")

    with contextlib.ExitStack() as stack:
        usual = signal.signal(program.INTERRUPT, interrupt)
        stack.callback(signal.signal, program.INTERRUPT, usual or signal.SIG_DFL)
        faulthandler.register(program.SHOW_STACK, file=2, all_threads=False)
        stack.callback(faulthandler.unregister, program.SHOW_STACK)
        pipe = stack.enter_context(_started(program.__file__, timeout))
        # Python writes a signal's number there at once, also while its handler cannot run.
        if sigterm:
            if (taken := signal.set_wakeup_fd(pipe, warn_on_full_buffer=False)) != -1:
                signal.set_wakeup_fd(taken)  # an event loop needs it
            else:
                stack.callback(signal.set_wakeup_fd, -1)
        thread = threading.Thread(target=look, args=[lambda news: _write(pipe, news)], daemon=True)
        thread.start()
        stack.callback(thread.join)
        stack.callback(done.set)
        try:
            yield
        except _Hung:
            raise HangError(
                f"{places[0]} did not return; if it is only slow, raise timeout={timeout:g}"
            ) from None


def exit_despite_threads(status: int) -> None:
    """Python's exit waits for other threads, and the call that hung may be waiting on one."""

    def watch() -> None:
        while True:
            frame = _main_frame()
            while frame is not None and frame.f_back is not None:
                frame = frame.f_back
            time.sleep(2 * _LOOK_EVERY)
            if frame is not None and _module(frame) == "threading":  # the program has ended
                os._exit(status)

    if any(not x.daemon and x is not threading.main_thread() for x in threading.enumerate()):
        threading.Thread(target=watch, daemon=True).start()


def _main_frame() -> FrameType | None:
    return sys._current_frames().get(threading.main_thread().ident or 0)


@contextlib.contextmanager
def _started(file: str, timeout: float) -> Iterator[int]:
    """Yields the descriptor of the process's input."""
    command = [sys.executable, "-I", "-S", file, *map(str, (os.getpid(), timeout, PATIENCE, GRACE))]
    # It inherits the mask, and so outlasts the signals that are sent to the whole group.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
    try:
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    with process:
        try:
            assert process.stdin is not None
            os.set_blocking(pipe := process.stdin.fileno(), False)
            yield pipe
        finally:
            process.kill()


def _call_in(
    innermost: FrameType | None, root: FrameType, methods: Collection[CodeType]
) -> _Call | None:
    """The outermost call below `root` that could hang. None while only canter's own code runs."""
    frames = []
    while innermost is not None and innermost is not root:
        frames.append(innermost)
        innermost = innermost.f_back
    is_debugged = any(_package(frame) in ("bdb", "pydevd", "_pydevd_bundle") for frame in frames)
    last, is_step = None, False
    for frame in reversed(frames):
        if (package := _package(frame)) in _LIBRARIES:
            continue
        if frame.f_code is BasePool.wait.__code__:
            beats = [getattr(x, "_since", None) for x in frame.f_locals["self"].workers]
            return None if None in beats else _Call(frame, beats, False)  # Ray shows no beats
        if package != "canter" and frame.f_code not in methods:
            return _Call(frame, None, is_step and not is_debugged)
        last, is_step = frame, is_step or _module(frame).startswith(_STEPPING)
    if last is not None and last.f_code in methods:
        return _Call(last, None, False)
    if last is not None and _module(last).startswith("canter.envs"):  # a step written in C
        return _Call(last, last.f_lasti, not is_debugged)
    return None


def _methods_of(kind: type) -> set[CodeType]:
    """Those of a user's subclass, which may wrap a whole update or evaluation."""
    found = (x for own in kind.__mro__ if is_users(own) for x in vars(own).values())
    return {x.__code__ for x in map(inspect.unwrap, found) if inspect.isfunction(x)}


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _package(frame: FrameType) -> str:
    return _module(frame).partition(".")[0]


def _report(frame: FrameType | None, what: str) -> str:
    """Show the stack, and return its innermost place."""
    stack = traceback.extract_stack(frame)
    _write(2, f"\n{what}. It is here:\n{''.join(stack.format())}".encode(errors="replace"))
    return f"{stack[-1].name} in {stack[-1].filename}, line {stack[-1].lineno},"


def _write(descriptor: int, data: bytes) -> None:
    with contextlib.suppress(OSError):
        os.write(descriptor, data)
