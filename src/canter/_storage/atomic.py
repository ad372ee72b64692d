"""Publishing a file with one rename, so that a kill leaves the old copy or the new one."""

import errno
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

# What file systems answer that cannot sync, as some FUSE, SMB and virtual machines' mounts.
_CANNOT_SYNC = {errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS}


@contextmanager
def atomic_write(target: Path) -> Iterator[BinaryIO]:
    """Yield a file beside `target`, which replaces it only if the block ends without error."""
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            sync(file.fileno())
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)
    sync_folder(target.parent)


def sync(descriptor: int) -> None:
    """`os.fsync`, where the file system has it. A failed write, as to a full disk, still raises."""
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise


def sync_folder(folder: Path) -> None:
    """Make the renames in `folder` survive a power cut, where the file system can."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except PermissionError:  # on Windows, and for a folder that may be written but not listed
        return
    try:
        sync(descriptor)
    except OSError as error:
        if error.errno != errno.EBADF:  # some systems sync only what is open for writing
            raise
    finally:
        os.close(descriptor)
