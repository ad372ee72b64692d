"""Which slots `buffer[index]` means."""

import numpy as np
import torch

from canter._storage.raw import to_numpy
from canter.data.replay_buffers._ring import Ring


def integers(index: object) -> np.ndarray:
    array = _array(index)
    if array.dtype.kind not in "iu" and array.size:
        raise TypeError(f"an index must be made of integers, not {array.dtype}")
    return array.astype(np.int64, copy=False)


def _array(index: object) -> np.ndarray:
    return to_numpy(index) if isinstance(index, torch.Tensor) else np.asarray(index)


def select(ring: Ring, ndim: int, index: object) -> np.ndarray:
    """Index the slots in use as if they were an array [rows], or [envs, time]."""
    parts = index if isinstance(index, tuple) else (index,)
    if len(parts) > ndim:
        raise IndexError(f"{len(parts)} indices for a storage with ndim={ndim}")
    parts = (*(slice(None) if part is ... else part for part in parts), slice(None))[:ndim]
    times = _along(parts[-1], ring.used // ring.num_envs)
    if isinstance(parts[-1], slice) and len(ring) < ring.used:
        times = times[ring.holds(times * ring.num_envs)]
    if ndim == 1:
        slots = times
    else:
        envs = _along(parts[0], ring.num_envs)
        if any(isinstance(part, slice) for part in parts):
            envs = envs.reshape(envs.shape + (1,) * times.ndim)
        slots = np.asarray(times * ring.num_envs + envs)
    ring.check_held(slots)
    return slots


def _along(index: object, size: int) -> np.ndarray:
    if isinstance(index, slice):
        return np.arange(*index.indices(size))
    array = _array(index)
    if array.dtype == np.bool_:
        if array.shape != (size,):
            raise IndexError(f"a mask of shape {list(array.shape)} cannot index {size} rows")
        return np.flatnonzero(array)
    array = integers(array)
    if len(outside := array[(array < -size) | (array >= size)]):
        raise IndexError(f"index {outside[0]} is out of range for {size} rows")
    return np.where(array < 0, array + size, array)
