"""Samplers that give every row the same chance."""

import numpy as np
import torch

from canter._storage.raw import to_numpy
from canter._trees import Options, State
from canter.data.replay_buffers._columns import Commit, check_saved
from canter.data.replay_buffers._ring import Ring
from canter.data.replay_buffers._runs import kernels
from canter.data.replay_buffers.samplers._base import Draw, Noise, Sampler


class RandomSampler(Sampler):
    """Uniform, with replacement. The default.

    >>> import torch
    >>> from canter.data import LazyTensorStorage, RandomSampler, ReplayBuffer
    >>> buffer = ReplayBuffer(storage=LazyTensorStorage(10), sampler=RandomSampler())
    >>> _ = buffer.add(torch.tensor(7))
    >>> buffer.sample(3)
    tensor([7, 7, 7])
    """

    def _draw(self, batch_size: int, noise: Noise) -> Draw:
        positions = noise(batch_size)
        positions *= float(len(self._ring))
        return Draw(self._ring.slots(positions.astype(np.int64)))


class SamplerWithoutReplacement(Sampler):
    """Each row once per epoch. Iteration over the buffer stops at the epoch's end.

    The last batch is short, or left out with `drop_last`. A change in the buffer's length starts
    a new epoch.

    >>> import torch
    >>> from canter.data import LazyTensorStorage, ReplayBuffer, SamplerWithoutReplacement
    >>> sampler = SamplerWithoutReplacement(shuffle=False)
    >>> buffer = ReplayBuffer(storage=LazyTensorStorage(10), sampler=sampler, batch_size=2)
    >>> _ = buffer.extend(torch.arange(3))
    >>> list(buffer)
    [tensor([0, 1]), tensor([2])]
    """

    def __init__(self, drop_last: bool = False, shuffle: bool = True) -> None:
        self.drop_last = drop_last
        self.shuffle = shuffle
        self.ran_out = False  # whether the latest draw ended its epoch
        self._reset()

    def _reset(self) -> None:
        # `_order[:_size]` is a permutation, shuffled a batch at a time, so no draw takes long.
        self._order = np.empty(0, np.int64)
        self._size = self._position = 0

    def _resize(self, size: int) -> None:
        kept = self._size if size > self._size else 0
        if size > len(self._order):
            self._order = np.resize(self._order, min(2 * size, self._ring.capacity))
        self._order[kept:size] = np.arange(kept, size)
        self._size, self._position = size, 0

    def _draw(self, batch_size: int, noise: Noise) -> Draw:
        size = len(self._ring)
        if self.drop_last and batch_size > size:
            raise RuntimeError(
                f"drop_last=True leaves no batch of {batch_size} in a buffer of {size} rows"
            )
        if size != self._size:
            self._resize(size)
        fewest = batch_size if self.drop_last else 1
        start = self._position if size - self._position >= fewest else 0
        stop = min(start + batch_size, size)
        if self.shuffle:
            kernels().shuffle(self._order, start, size, noise(stop - start))
        self.ran_out = size - stop < fewest
        self._position = 0 if self.ran_out else stop
        return Draw(self._ring.slots(self._order[start:stop].copy()), ends_epoch=self.ran_out)

    def _settings(self) -> Options:
        return {**super()._settings(), "shuffle": self.shuffle}

    def _state(self) -> State:
        return {"order": torch.from_numpy(self._order[: self._size]), "position": self._position}

    def _loaders(self, saved: State, ring: Ring) -> list[Commit]:
        size, position = len(saved["order"]), int(saved["position"])
        order = to_numpy(check_saved(saved["order"], (size,), torch.int64)).copy()
        if not (0 <= position <= size and np.array_equal(np.sort(order), np.arange(size))):
            raise ValueError("the saved epoch is impossible")

        def commit() -> None:
            self._order, self._size, self._position = order, size, position

        return [commit]
