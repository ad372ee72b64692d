"""Slices that are laid around a drawn row, for training recurrent networks.

A `SliceSampler` fits whole slices into an episode, so it draws the last step of a long one, with
its final reward, `slice_len` times less often than a middle step. Here a slice may hang over the
end, and is padded: no step comes less than half as often as a middle one.
"""

import numpy as np

from canter.data.replay_buffers.samplers._base import Draw, Noise
from canter.data.replay_buffers.samplers._prioritized import PrioritizedSampler
from canter.data.replay_buffers.samplers._slices import _Slicer


class SlicesAround(_Slicer):
    """Batches [slices, time], around rows that are drawn uniformly."""

    def __init__(self, slice_len: int) -> None:
        super().__init__(None, slice_len, None, None, None, "is_init", False, True, "batch_time")

    def _around(self, rows: np.ndarray, length: int, noise: Noise) -> tuple[Draw, np.ndarray]:
        ring = self._ring
        age = self._runs.age.array[rows % ring.capacity]
        stored = np.minimum(age, (rows - ring.oldest) // ring.num_envs)  # steps before each row
        back = np.minimum((noise(len(rows)) * length).astype(np.int64), stored)
        return self._cut(rows - back * ring.num_envs, length)

    def _draw(self, batch_size: int, noise: Noise) -> Draw:
        (count, length), ring = self._shape(batch_size), self._ring
        rows = ring.oldest + (noise(count) * (ring.written - ring.oldest)).astype(np.int64)
        return self._around(rows, length, noise)[0]


class PrioritizedSlicesAround(SlicesAround, PrioritizedSampler):
    """The same, around rows that are drawn by priority. A slice has the weight of its row."""

    def __init__(
        self, capacity: int, alpha: float, beta: float, eps: float, slice_len: int
    ) -> None:
        super().__init__(slice_len)
        PrioritizedSampler.__init__(self, capacity, alpha, beta, eps)

    def _draw(self, batch_size: int, noise: Noise) -> Draw:
        count, length = self._shape(batch_size)
        slots, weights = self._draw_leaves(count, noise)
        draw, owners = self._around(self._ring.rows(slots), length, noise)
        return self._weigh(draw, weights[owners])
