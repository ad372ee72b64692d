"""Arrays in RAM or on disk that other processes can open, and a lock for those processes.

Nothing here has a name in a file system. Another process reaches a file through the owner's
`/proc/PID/fd`, so the kernel frees it when its last user ends, however that happens.
Every worker imports this module as it starts, so it must not import torch.
"""

import ctypes
import errno
import math
import mmap
import os
import shutil
import sys
import tempfile
import threading
import time
import weakref
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from canter._errors import UsageError
from canter._limits import gigabytes

LOCK_TIMEOUT = 600.0  # seconds; long enough for another process to save a large buffer
_MFD_CLOEXEC = 1


def check_disk(folder: Path, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        message = f"No space left on device: {gigabytes(needed)} needed, {gigabytes(free)} free"
        raise OSError(errno.ENOSPC, message, str(folder))


def check_sharing() -> None:
    if not (sys.platform == "linux" and os.path.isdir("/proc/self/fd")):
        raise UsageError("sharing memory between processes needs Linux, with /proc mounted")


def nameless_file(folder: Path | None = None) -> int:
    """The descriptor of a new, empty file: under `folder`, or else in RAM if the system can."""
    if folder is None and sys.platform == "linux":
        # Not `os.memfd_create`: a Python built for old systems lacks it, as conda's does.
        descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"canter", _MFD_CLOEXEC)
        if descriptor < 0:
            raise OSError(code := ctypes.get_errno(), os.strerror(code))
        return descriptor
    with tempfile.TemporaryFile(dir=folder) as file:
        return os.dup(file.fileno())


def reserve(descriptor: int, size: int) -> None:
    """Grow a file and claim its space now: running out at a later write would be a bus error."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(descriptor, 0, size)
    else:
        os.ftruncate(descriptor, size)


class _Nameless:
    """An open file without a name. Unpickling opens the same file again."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)

    def __reduce__(self) -> tuple[object, ...]:
        status = os.fstat(self.descriptor)
        return _reopen, (os.getpid(), self.descriptor, (status.st_dev, status.st_ino))


def _reopen(pid: int, descriptor: int, identity: tuple[int, int]) -> _Nameless:
    path = f"/proc/{pid}/fd/{descriptor}"
    try:
        status = os.stat(path)  # the numbers may since have been given to another file
        if (status.st_dev, status.st_ino) != identity:
            raise FileNotFoundError(path)
        return _Nameless(os.open(path, os.O_RDWR))
    except OSError as error:
        raise RuntimeError(
            f"cannot open the memory that process {pid} shared: that process must still be "
            "running on this machine, as the same user, and still hold what it shared"
        ) from error


class Block:
    """An array of zeros: in RAM, or in a file under `folder`.

    Pickling copies it until `share` is called. From then on every copy is the same memory.
    """

    def __init__(
        self, shape: tuple[int, ...], dtype: DTypeLike, folder: Path | None = None
    ) -> None:
        self._folder = folder
        self._file: _Nameless | None = None
        self._shared = False
        if folder is None:
            self.array = np.zeros(shape, dtype)
        else:
            file = _Nameless(nameless_file(folder))
            reserve(file.descriptor, max(1, math.prod(shape) * np.dtype(dtype).itemsize))
            self._map(file, shape, dtype)

    def _map(self, file: _Nameless, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self.array = np.ndarray(shape, dtype, mmap.mmap(file.descriptor, 0))
        self._file = file

    def share(self, used: int | None = None) -> None:
        """Move to shared memory. Only the first `used` rows are kept, so the rest cost no RAM."""
        if self._file is None:
            old = self.array
            file = _Nameless(nameless_file())
            os.ftruncate(file.descriptor, max(1, old.nbytes))
            self._map(file, old.shape, old.dtype)
            self.array[:used] = old[:used]
        self._shared = True

    def __getstate__(self) -> tuple[object, ...]:
        content = self._file if self._shared else self.array
        return content, self.array.shape, self.array.dtype, self._folder

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        content, shape, dtype, folder = state
        if isinstance(content, _Nameless):
            self._folder, self._shared = folder, True
            self._map(content, shape, dtype)
        else:
            Block.__init__(self, shape, dtype, folder)
            self.array[...] = content


class ProcessLock:
    """A re-entrant lock between threads and processes, released if its holder dies."""

    def __init__(self, threads: Any = None, file: _Nameless | None = None) -> None:
        self._threads = threads or threading.RLock()
        self._file = file or _Nameless(nameless_file())
        self._pid = os.getpid()
        self._depth = 0

    def __reduce__(self) -> tuple[object, ...]:
        return ProcessLock, (None, self._file)

    def __enter__(self) -> None:
        self._threads.acquire()
        try:
            self._depth += 1
            if self._depth == 1:
                self._lock_file()
        except BaseException:
            self.__exit__()
            raise

    def _lock_file(self) -> None:
        import fcntl

        if self._pid != os.getpid():  # a forked child would count as holding its parent's lock
            self._file = _Nameless(os.open(f"/proc/self/fd/{self._file.descriptor}", os.O_RDWR))
            self._pid = os.getpid()
        deadline = time.monotonic() + LOCK_TIMEOUT
        pause = 1e-5
        while True:  # a blocking flock has no time limit
            try:
                return fcntl.flock(self._file.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise TimeoutError(
                        f"another process has held the shared memory's lock for {LOCK_TIMEOUT:g} "
                        "s; it may be suspended or stuck"
                    ) from None
                time.sleep(pause)
                pause = min(2 * pause, 5e-4)

    def __exit__(self, *exception: object) -> None:
        import fcntl

        try:
            self._depth -= 1
            if self._depth == 0:
                fcntl.flock(self._file.descriptor, fcntl.LOCK_UN)
        finally:
            self._threads.release()
