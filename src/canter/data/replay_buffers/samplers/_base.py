"""What a buffer asks of a sampler. Every call is made under the buffer's lock."""

import abc
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from canter._keys import Leaves, Path
from canter._storage.memory import Block
from canter._trees import Options, State
from canter.data.replay_buffers._columns import Commit
from canter.data.replay_buffers._ring import Ring
from canter.data.replay_buffers._runs import Runs

Noise = Callable[[int], np.ndarray]  # a new array of that many uniform float64 numbers in [0, 1)


@dataclass(slots=True)
class Draw:
    """The rows of one sample. Each array has the sample's batch shape."""

    slots: np.ndarray
    weights: torch.Tensor | None = None
    stamps: np.ndarray | None = None
    steps: np.ndarray | None = None  # each row's place in its slice
    lengths: np.ndarray | None = None  # the real rows in each row's slice
    ends_epoch: bool = False


class Sampler(abc.ABC):
    _bytes_per_row = 0
    _episode_keys: tuple[Path | None, Path | None] | None = None  # set if it needs episodes
    _marks: tuple[Path, ...] = ()  # the keys that `_mark` may add
    _in_use = False
    _ring: Ring

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def _check_capacity(self, max_size: int) -> None:  # noqa: B027
        """Refuse a storage that this sampler cannot serve."""

    def _lay_out(self, ring: Ring, runs: Runs | None, advice: str) -> None:
        """Allocate. `advice` is what to tell a user whose episodes seem too short."""
        self._ring = ring

    def _blocks(self) -> list[Block]:
        """The arrays that writers change, and so must be shared with them."""
        return []

    def _wrote(self, first: int, stop: int, priorities: np.ndarray | None) -> None:  # noqa: B027
        """Index the rows from `first` to `stop`, just before the ring counts them."""

    def _reindex(self) -> None:  # noqa: B027
        """Make the indexes agree with the ring, after a load or a write that was cut short."""

    def _reset(self) -> None:  # noqa: B027
        """Forget what was learnt from rows that are now gone."""

    @abc.abstractmethod
    def _draw(self, batch_size: int, noise: Noise) -> Draw: ...

    def _mark(self, draw: Draw, entries: Leaves, device: torch.device) -> Leaves:
        """Entries to set in the sample."""
        return {}

    def _settings(self) -> Options:
        """What must be equal for a save to load."""
        return {"sampler": type(self).__name__}

    def _state(self) -> State:
        return {}

    def _loaders(self, saved: State, ring: Ring) -> list[Commit]:
        """`ring` has the saved counters."""
        return []
