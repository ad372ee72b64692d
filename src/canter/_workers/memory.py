"""Shared memory that has no name, so that it goes away with the last process that holds it."""

import mmap
import os
import weakref
from typing import Any, Protocol

from canter._storage.memory import nameless_file, reserve


class Memory(Protocol):
    def view(self, size: int) -> Any:
        """A writable buffer of at least `size` bytes."""


class Shared:
    """Bytes that grow on demand. A worker inherits the descriptor, and maps the same ones."""

    def __init__(self, descriptor: int | None = None) -> None:
        self.descriptor = nameless_file() if descriptor is None else descriptor
        self._map: mmap.mmap | None = None
        self.close = weakref.finalize(self, os.close, self.descriptor)

    def view(self, size: int) -> mmap.mmap:
        """A mapping of at least `size` bytes. Earlier mappings stay valid."""
        if self._map is None or len(self._map) < size:
            size = max(size, 1)
            if os.fstat(self.descriptor).st_size < size:
                reserve(self.descriptor, size)
            self._map = mmap.mmap(self.descriptor, size)
        return self._map

    def text(self) -> str:
        """The contents, when they are used as a log."""
        size = os.fstat(self.descriptor).st_size
        return os.pread(self.descriptor, size, 0).decode(errors="replace")

    def release(self) -> None:
        self._map = None
        self.close()
