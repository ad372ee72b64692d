"""When an index was given out, so that a late priority does not land on the row that replaced it.

An index is only slots. The tensor itself is tagged, which its views show too. A copy is known by
its values: it equals a recent sample's or the last write's, or is part of the last sample's.
"""

import os
from collections import deque

import numpy as np
from torch import Tensor

from canter.data.replay_buffers._ring import Ring

_REMEMBERED = 64  # samples
_TAG = "_canter_issued"


class Issued:
    """Each index goes with `newest`: a slot that has a later stamp has been overwritten since."""

    def __init__(self) -> None:
        # The stamps of another buffer, or from before a load, mean nothing here.
        self._token = os.urandom(8).hex()
        self._samples: deque[tuple[Tensor, Tensor]] = deque(maxlen=_REMEMBERED)  # slots, stamps
        self._write: tuple[Tensor | int, int] | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Issued, ()

    def sampled(self, index: Tensor, stamps: Tensor) -> None:
        setattr(index, _TAG, (self._token, stamps))
        self._samples.append((index, stamps))

    def read(self, index: Tensor, newest: int) -> None:
        setattr(index, _TAG, (self._token, newest))

    def wrote(self, index: Tensor | int, newest: int) -> None:
        self._write = index, newest
        if not isinstance(index, int):
            self.read(index, newest)

    def newest(self, index: object, slots: np.ndarray, ring: Ring) -> int | None:
        """For `index`, whose values are `slots`. None if it means whatever is there now."""
        for tensor in (index, getattr(index, "_base", None)):
            token, stamps = getattr(tensor, _TAG, (None, None))
            if token == self._token:
                return int(stamps.max()) if isinstance(stamps, Tensor) else stamps
        if self._write is not None and np.array_equal(slots, _flat(self._write[0])):
            return self._write[1]
        for drawn, stamps in reversed(self._samples):
            if drawn.numel() == len(slots) and np.array_equal(slots, _flat(drawn)):
                return int(stamps.max())
        is_every_row = len(slots) == len(ring) and np.array_equal(slots, np.arange(len(ring)))
        if self._samples and not is_every_row:
            drawn, stamps = self._samples[-1]
            if np.isin(slots, _flat(drawn)).all():
                return int(stamps.max())
        return None


def _flat(index: Tensor | int) -> np.ndarray:
    return np.ravel(index if isinstance(index, int) else index.numpy(force=True))
