"""The processes that torchrun starts, and how they agree. With one process, all this does nothing.

Every rank must make the same calls in the same order.
"""

import atexit
import contextlib
import functools
import os
import socket
import zlib
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from canter._errors import UsageError

_JOINED = "CANTER_RANK_PID"  # a rank's own subprocesses inherit torchrun's variables too


def join() -> int:
    """Under torchrun, make the default process group if there is none. Returns the ranks."""
    if (
        count() == 1
        and int(os.environ.get("WORLD_SIZE", 1)) > 1
        and dist.is_torchelastic_launched()
    ):
        if os.environ.setdefault(_JOINED, str(os.getpid())) != str(os.getpid()):
            return 1
        gpus = torch.cuda.device_count() if dist.is_nccl_available() else 0
        if gpus:
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
        dist.init_process_group("cpu:gloo,cuda:nccl" if gpus else "gloo")
        atexit.register(_leave)
    return count()


@functools.cache
def refuse_shared_gpu(device: torch.device | str) -> None:
    """NCCL takes one rank for each GPU, and says so only deep inside the first exchange."""
    device = torch.device(device)
    if device.type != "cuda" or count() == 1:
        return
    backends = dist.get_backend_config()
    if "cuda:nccl" not in backends or "cpu" not in backends:  # the ranks compare on the CPU
        return
    index = torch.cuda.current_device() if device.index is None else device.index
    # A launcher may show each rank only its own GPU, which they then all call 0.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    name = visible.split(",")[index : index + 1] if visible else [str(index)]
    place = repr((socket.gethostname(), os.environ.get("GROUP_RANK"), name))
    used = len(of_each(torch.tensor(zlib.crc32(place.encode()))).unique())
    if used < count():
        raise UsageError(
            f"{count()} ranks would share {used} GPU{'s' * (used > 1)}, and NCCL needs one for "
            f"each: use device=cuda with --nproc-per-node {torch.cuda.device_count()} or fewer, "
            "or device=cpu"
        )


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if count() > 1 else 0


def total(own: Tensor) -> Tensor:
    """The sum over the ranks, the same on each to the last bit. `own` may be written over."""
    if count() == 1:
        return own
    sent = _sendable(own)
    dist.all_reduce(sent)
    return sent.to(own.device)


def of_each(own: Tensor) -> Tensor:
    """[ranks, *own.shape]"""
    table = own.new_zeros(count(), *own.shape)
    table[rank()] = own
    return total(table)


def any_of(own: bool) -> bool:
    return own if count() == 1 else bool(total(torch.tensor(int(own))))


def same(number: int) -> bool:
    return count() == 1 or bool((of_each(torch.tensor(number)) == number).all())


@torch.no_grad()
def take_the_first(tensors: Sequence[Tensor]) -> None:
    """Give them the values that they have on rank 0."""
    for tensor in tensors if count() > 1 else ():
        sent = _sendable(tensor.detach())
        dist.broadcast(sent, 0)
        tensor.copy_(sent)


def first_text(own: str) -> str:
    """What rank 0 gave. It travels as bytes, where torch's own way would pickle it."""
    if count() == 1:
        return own
    data = torch.tensor(list(os.fsencode(own)), dtype=torch.uint8)
    take_the_first([size := torch.tensor(len(data))])
    take_the_first([data := data.new_zeros(int(size)) if rank() else data])
    return os.fsdecode(bytes(data.tolist()))


@contextlib.contextmanager
def together() -> Iterator[None]:
    """No rank leaves the block before all have, and if one raises, all do."""
    try:
        yield
    except Exception:
        any_of(True)
        raise
    if any_of(False):
        raise UsageError("another rank has failed, and says why")


def _sendable(tensor: Tensor) -> Tensor:
    """A group that the user made may have only NCCL."""
    if tensor.is_cuda:
        refuse_shared_gpu(tensor.device)
    is_off = tensor.is_cpu and "cpu" not in dist.get_backend_config()
    return (tensor.cuda() if is_off else tensor).contiguous()
