"""A tree of tensors and plain values in one safetensors file."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import torch
from torch import Tensor

from canter._errors import UsageError
from canter._storage.archive import DamagedArchiveError
from canter._storage.atomic import atomic_write
from canter._storage.raw import from_bytes, to_bytes

VERSION = 1  # a later one must go into its checksum: see `load_tree`
_LIBRARYS_LONGEST_HEADER = 100_000_000  # bytes
_DTYPES = {
    torch.bool: "BOOL",
    torch.bfloat16: "BF16",
    torch.complex64: "C64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    **{getattr(torch, f"float{bits}"): f"F{bits}" for bits in (16, 32, 64)},
    **{getattr(torch, f"int{bits}"): f"I{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): f"U{bits}" for bits in (8, 16, 32, 64)},
}


class UnsavableError(TypeError):
    """Only pickle could save this object."""


def save_tree(tree: object, target: Path, kind: str) -> None:
    """Write dicts, lists and tuples of tensors, arrays and JSON values, marked as a `kind`."""
    tensors: dict[str, Tensor] = {}
    outline = json.dumps(_outline(tree, "", tensors))
    header = {"format": kind, "version": str(VERSION), "tree": outline}
    index: dict[str, object] = {"__metadata__": header | {"sha256": _checksum(outline, tensors)}}
    # The library's writer would copy every tensor twice. Wide types go first, to be aligned.
    ordered, end = sorted(tensors.items(), key=lambda pair: -pair[1].element_size()), 0
    for name, tensor in ordered:
        span = [end, end := end + tensor.nbytes]
        index[name] = {"dtype": _DTYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(index, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with atomic_write(target) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, tensor in ordered:
            file.write(to_bytes(tensor).data)


def load_tree(source: Path, kind: str) -> Any:
    try:
        header, tensors = _read(source)
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise DamagedArchiveError(f"{source} is damaged: {error}") from None
    if header.get("format") != kind:
        raise DamagedArchiveError(f"{source} is not a {kind} file")
    is_whole = header.get("sha256") == _checksum(header.get("tree", ""), tensors)
    if (version := header.get("version")) != str(VERSION):
        if is_whole:  # only a file of this version has that checksum
            raise DamagedArchiveError(f"{source} is damaged: its version was altered")
        raise UsageError(f"{source} has format version {version}: upgrade canter")
    if not is_whole:
        raise DamagedArchiveError(f"{source} is damaged: its checksum does not match")
    return _filled(json.loads(header["tree"]), tensors)


def _read(source: Path) -> tuple[dict[str, str], dict[str, Tensor]]:
    """The metadata and the tensors. Plain values are in the header, which can thus be any size."""
    with open(source, "rb") as stream:
        size, total = int.from_bytes(stream.read(8), "little"), os.path.getsize(source)
        if not _LIBRARYS_LONGEST_HEADER < size <= total - 8:
            with safetensors.safe_open(source, "pt") as file:
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
                return file.metadata() or {}, tensors
        index, tensors = json.loads(stream.read(size)), {}
        header, dtypes = index.pop("__metadata__"), {name: x for x, name in _DTYPES.items()}
        for name, entry in index.items():  # `save_tree` lists them in the order of their bytes
            start, end = entry["data_offsets"]
            if not stream.tell() == 8 + size + start <= 8 + size + end <= total:
                raise ValueError(f"the bytes of {name} are not where its header says")
            tensors[name] = from_bytes(
                [stream.read(end - start)], dtypes[entry["dtype"]], entry["shape"]
            )
        return header, tensors


def _outline(node: object, name: str, tensors: dict[str, Tensor]) -> object:
    """`node` as JSON, with its tensors moved into `tensors` under readable names."""

    def child(key: object, value: object) -> object:
        return _outline(value, f"{name}/{key}" if name else str(key), tensors)

    if isinstance(node, Tensor) and node.dtype in _DTYPES:
        while name in tensors or name == "__metadata__":
            name += "'"
        tensors[name] = node.detach()
        return {"tensor": name}
    if isinstance(node, np.ndarray | np.generic) and node.dtype.kind in "biuf":
        kind = "array" if isinstance(node, np.ndarray) else "scalar"
        return {kind: _outline(torch.from_numpy(np.array(node)), name, tensors)}
    if isinstance(node, Mapping):
        return {"dict": [[child(key, key), child(key, value)] for key, value in node.items()]}
    if isinstance(node, list | tuple):
        items = [child(index, value) for index, value in enumerate(node)]
        return items if isinstance(node, list) else {"tuple": items}
    if node is None or isinstance(node, bool | int | float | str):
        return node
    raise UnsavableError(
        f'cannot save "{name}": a {type(node).__name__} is no tensor or plain value'
    )


def _filled(node: object, tensors: Mapping[str, Tensor]) -> Any:
    if isinstance(node, list):
        return [_filled(item, tensors) for item in node]
    if not isinstance(node, dict):
        return node
    ((kind, content),) = node.items()
    if kind == "tensor":
        return tensors[content]
    if kind in ("array", "scalar"):
        return _filled(content, tensors).numpy()[... if kind == "array" else ()]
    return (dict if kind == "dict" else tuple)(_filled(content, tensors))


def _checksum(outline: str, tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(outline.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(to_bytes(tensor).data)
    return digest.hexdigest()
