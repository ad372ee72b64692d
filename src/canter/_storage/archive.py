"""One file for a nested dict of tensors and JSON values, which may be larger than RAM.

    MAGIC | each tensor's bytes, padded to 64 | index (JSON) | index size and CRC-32 | MAGIC

The index comes last so that tensors can be written as they are produced.
"""

import json
import mmap
import struct
import warnings
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from canter._errors import UsageError
from canter._storage.atomic import atomic_write
from canter._storage.raw import dtype_name, named_dtype, numpy_dtype, to_bytes, to_tensor

VERSION = 1
CHUNK = 1 << 22  # bytes handled at a time
_MAGIC = b"canter archive\r\n"
_ALIGNMENT = 64
_TRAILER = struct.Struct(f"<QI{len(_MAGIC)}s")


class DamagedArchiveError(UsageError):
    """An archive is truncated or altered, or is no archive."""


@dataclass
class Stream:
    """A tensor [rows, *row_shape] that is given in pieces, so that it is never whole in RAM."""

    dtype: torch.dtype
    row_shape: tuple[int, ...]
    pieces: Iterable[torch.Tensor]


def materialize(tree: object) -> Any:
    """A copy of `tree` that has tensors in place of streams."""
    if isinstance(tree, dict):
        return {name: materialize(value) for name, value in tree.items()}
    if isinstance(tree, Stream):
        empty = torch.empty((0, *tree.row_shape), dtype=tree.dtype, device="cpu")
        return torch.cat([empty, *(piece.cpu() for piece in tree.pieces)])
    return tree.clone() if isinstance(tree, torch.Tensor) else tree


def write_archive(path: Path, tree: dict[str, object]) -> None:
    for draft in path.parent.glob(f".{path.name}.*.tmp"):  # left by a writer that was killed
        draft.unlink(missing_ok=True)
    try:
        with atomic_write(path) as file:
            file.write(_MAGIC)
            index = json.dumps({"version": VERSION, "tree": _write(file, tree)}).encode()
            file.write(index + _TRAILER.pack(len(index), zlib.crc32(index), _MAGIC))
    except OSError as error:
        raise OSError(error.errno, f"could not save: {error.strerror}", str(path)) from error


def _write(file: BinaryIO, node: object) -> dict[str, object]:
    if isinstance(node, dict):
        return {"dict": {name: _write(file, value) for name, value in node.items()}}
    if not isinstance(node, torch.Tensor | Stream):
        return {"value": node}
    offset, rows = file.tell(), 0
    padding = bytes(-offset % _ALIGNMENT)
    file.write(padding)
    checksum = zlib.crc32(padding)
    for piece in node.pieces if isinstance(node, Stream) else [node[None]]:
        data = to_bytes(piece).data
        file.write(data)
        checksum = zlib.crc32(data, checksum)
        rows += len(piece)
    shape = [rows, *node.row_shape] if isinstance(node, Stream) else list(node.shape)
    return {
        "dtype": dtype_name(node.dtype),
        "shape": shape,
        "offset": offset,
        "size": file.tell() - offset,
        "crc32": checksum,
    }


def read_archive(path: Path) -> dict[str, Any]:
    """Check every byte, then return the tree. Its tensors are read-only views of the file."""
    with path.open("rb") as file:
        try:
            index = _read_index(file)
            if index["version"] != VERSION:
                raise UsageError(
                    f"{path} has format version {index['version']} and this canter reads "
                    f"version {VERSION}; upgrade canter"
                )
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The given NumPy array is not writable")
                return _read(file, mapped, index["tree"], "")
        except UsageError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise DamagedArchiveError(f"{path} is damaged: {error}") from error


def _read_index(file: BinaryIO) -> dict[str, Any]:
    end = file.seek(0, 2) - _TRAILER.size
    file.seek(0)
    if end < len(_MAGIC):
        raise ValueError("it is truncated")
    if file.read(len(_MAGIC)) != _MAGIC:
        raise ValueError("it does not begin as canter's archives do")
    file.seek(end)
    size, checksum, magic = _TRAILER.unpack(file.read())
    if magic != _MAGIC or size > end:
        raise ValueError("it is truncated, or its end was altered")
    _verify(file, end - size, size, checksum, "its index")
    file.seek(end - size)
    return json.loads(file.read(size))


def _read(file: BinaryIO, mapped: mmap.mmap, node: dict[str, Any], name: str) -> Any:
    if "dict" in node:
        return {k: _read(file, mapped, v, f"{name}/{k}") for k, v in node["dict"].items()}
    if "value" in node:
        return node["value"]
    offset, size = node["offset"], node["size"]
    _verify(file, offset, size, node["crc32"], name[1:])
    dtype = named_dtype(node["dtype"])
    data = np.frombuffer(mapped, np.uint8, size, offset)[-offset % _ALIGNMENT :]
    return to_tensor(data.view(numpy_dtype(dtype)).reshape(node["shape"]), dtype)


def _verify(file: BinaryIO, offset: int, size: int, expected: int, name: str) -> None:
    checksum = 0
    for chunk in _chunks(file, offset, size):
        checksum = zlib.crc32(chunk, checksum)
    if checksum != expected:
        raise ValueError(f"the checksum of {name} is wrong")


def _chunks(file: BinaryIO, offset: int, size: int) -> Iterator[bytes]:
    file.seek(offset)
    while size > 0 and (chunk := file.read(min(size, CHUNK))):
        size -= len(chunk)
        yield chunk
