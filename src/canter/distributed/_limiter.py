"""Holding the rows that are sampled in proportion to those that are inserted."""

import dataclasses
import math


@dataclasses.dataclass
class Limiter:
    """Each insert beyond `min_size` earns `samples_per_insert` samples (Cassirer et al. 2021).

    A call is judged by the counts before it, whatever its size. So in every state one of the two
    sides may go on, and no choice of batch sizes can leave both waiting.
    """

    samples_per_insert: float | None
    tolerance: float
    min_size: int
    inserted: int = 0
    sampled: int = 0

    def __post_init__(self) -> None:
        if self.samples_per_insert is not None and not 0 < self.samples_per_insert < math.inf:
            raise ValueError(f"samples_per_insert must be above 0, got {self.samples_per_insert}")
        if not self.tolerance >= 0 or not self.min_size >= 1:
            raise ValueError("tolerance must be at least 0, and min_size at least 1")

    @property
    def owed(self) -> float:
        """The samples that have been earned and not taken."""
        if self.samples_per_insert is None:
            return 0
        return self.samples_per_insert * (self.inserted - self.min_size) - self.sampled

    def allows(self, side: str) -> bool:
        if self.inserted < self.min_size:
            return side == "insert"
        return self.owed <= self.tolerance if side == "insert" else self.owed >= -self.tolerance
