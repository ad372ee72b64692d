"""Prioritized experience replay (Schaul et al. 2016)."""

import math
from typing import Any

import numpy as np
import torch

from canter._errors import UsageError
from canter._storage.memory import Block
from canter._storage.raw import to_numpy
from canter._trees import Options, State
from canter.data.replay_buffers._columns import Commit, array_loader
from canter.data.replay_buffers._ring import Ring, extremes
from canter.data.replay_buffers._runs import Runs, kernels
from canter.data.replay_buffers.samplers._base import Draw, Noise, Sampler
from canter.data.replay_buffers.storages import positive

_REDUCTIONS: dict[str, Any] = {
    "max": np.nanmax,
    "min": np.nanmin,
    "mean": np.nanmean,
    "median": np.nanmedian,
}
_LARGEST_MASS = 1e280  # so that the sum over any buffer is finite


class SumTree:
    """float64 sums and minima over `size` leaves."""

    def __init__(self, size: int) -> None:
        fan_out, starts = kernels().FAN_OUT, [0]
        while size > 1 or len(starts) == 1:
            size = -(-size // fan_out)
            starts.append(starts[-1] + size * fan_out)
        self._levels = np.array(starts)
        self.sums = Block((starts[-1] + 1,), np.float64)  # the leaves first, the root last
        self.least = Block((starts[-1] + 1 - starts[1],), np.float64)

    @property
    def total(self) -> float:
        return self.sums.array.item(-1)

    def set(self, slots: np.ndarray, values: np.ndarray) -> None:
        kernels().set_leaves(self.sums.array, self.least.array, self._levels, slots, values)

    def draw(self, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Leaves, and the least positive value over the value of each."""
        leaves = kernels().draw_leaves(self.sums.array, self._levels, noise)
        return leaves, self.least.array.item(-1) / self.sums.array.take(leaves)


def _not_negative(name: str, value: float) -> float:
    if not 0 <= value < math.inf:
        raise UsageError(f"{name} must be finite and not negative, not {value}")
    return float(value)


class PrioritizedSampler(Sampler):
    """Draws a row in proportion to its mass, `(priority + eps) ** alpha`.

    A new row gets the largest priority so far, at first 1. A row's `priority_weight` is
    `(least mass / its mass) ** beta`, in `dtype`. Assign to `beta` at any time, or give
    `anneal_samples` to move it linearly to `final_beta` over that many samples. `reduction`
    makes one priority from several TD errors of a row.

    >>> import torch
    >>> from canter.data import LazyTensorStorage, PrioritizedSampler, ReplayBuffer
    >>> sampler = PrioritizedSampler(10, alpha=1.0, beta=1.0, eps=0.0)
    >>> buffer = ReplayBuffer(storage=LazyTensorStorage(10), sampler=sampler)
    >>> buffer.update_priority(buffer.extend(torch.arange(3)), torch.tensor([0.0, 5.0, 0.0]))
    >>> buffer.sample(4)
    tensor([1, 1, 1, 1])
    """

    _bytes_per_row = 11

    def __init__(
        self,
        max_capacity: int,
        alpha: float,
        beta: float,
        eps: float = 1e-8,
        dtype: torch.dtype = torch.float32,
        reduction: str = "max",
        *,
        final_beta: float = 1.0,
        anneal_samples: int | None = None,
    ) -> None:
        if reduction not in _REDUCTIONS:
            raise UsageError(f"reduction is one of {', '.join(_REDUCTIONS)}, not {reduction!r}")
        if not dtype.is_floating_point:
            raise UsageError(f"dtype is that of the weights, so it cannot be {dtype}")
        self.max_capacity = positive("max_capacity", max_capacity)
        self._alpha = _not_negative("alpha", alpha)
        self._eps = _not_negative("eps", eps)
        self.beta = beta
        self.dtype = dtype
        self.reduction = reduction
        self._final_beta = _not_negative("final_beta", final_beta)
        if anneal_samples is not None:
            self._anneal_samples = positive("anneal_samples", anneal_samples)
        self._priority_limit = _LARGEST_MASS ** (1 / max(1.0, self._alpha)) - self._eps
        self._largest = Block((1,), np.float64)
        self._reset()

    @property
    def alpha(self) -> float:
        return self._alpha

    @property
    def beta(self) -> float:
        """The exponent for the next sample. Assigning to it ends any annealing."""
        if not self._anneal_samples:
            return self._beta
        progress = min(1.0, self._samples / self._anneal_samples)
        return self._beta + progress * (self._final_beta - self._beta)

    @beta.setter
    def beta(self, value: float) -> None:
        self._beta = _not_negative("beta", value)
        self._samples = self._anneal_samples = 0

    @property
    def default_priority(self) -> float:
        return self._largest.array.item()

    def _check_capacity(self, max_size: int) -> None:
        if self.max_capacity < max_size:
            raise UsageError(
                f"the sampler's max_capacity={self.max_capacity} is below the storage's "
                f"max_size={max_size}; make them equal"
            )

    def _lay_out(self, ring: Ring, runs: Runs | None, advice: str) -> None:
        super()._lay_out(ring, runs, advice)
        self._tree = SumTree(ring.capacity)
        self._masses = self._tree.sums

    def _blocks(self) -> list[Block]:
        return [self._tree.sums, self._tree.least, self._largest]

    def _reset(self) -> None:
        self._largest.array[0] = 1.0

    def _reduce(self, values: Any, shape: tuple[int, int], real: Any = None) -> np.ndarray:
        """Check priorities, as `shape` [rows, k]. Gives one per row, or NaN if none is `real`."""
        if isinstance(values, torch.Tensor) and values.dtype is not torch.float32:
            values = values.cpu().double()
        values = to_numpy(values).astype(np.float64).reshape(shape)
        counted = values if real is None else values[real]
        low, high = extremes(counted) if counted.size else (0, 0)
        if not 0 <= low <= high <= self._priority_limit:
            bad = counted[~((counted >= 0) & (counted <= self._priority_limit))][0]
            raise UsageError(
                f"a priority must be finite, not negative and at most {self._priority_limit:.0e}, "
                f"but one is {bad}; none was changed"
            )
        if real is not None:
            values[~real] = np.nan
        if values.shape[1] == 1:
            return values[:, 0]
        some = slice(None) if real is None else real.any(1)
        out = np.full(len(values), np.nan)
        out[some] = _REDUCTIONS[self.reduction](values[some], 1)
        return out

    def _set(self, slots: np.ndarray, priorities: np.ndarray, stop: int) -> None:
        """`stop` is one past the newest row."""
        if (largest := priorities.item(priorities.argmax())) > self.default_priority:
            self._largest.array[0] = largest
        self._set_masses(slots, (priorities + self._eps) ** self._alpha, stop)

    def _set_masses(self, slots: np.ndarray, masses: np.ndarray, stop: int) -> None:
        self._tree.set(slots, masses)

    def _wrote(self, first: int, stop: int, priorities: np.ndarray | None) -> None:
        slots = self._ring.span(first, stop)
        if priorities is None:
            mass = (self.default_priority + self._eps) ** self._alpha
            self._set_masses(slots, np.array([mass]).repeat(len(slots)), stop)
        else:
            self._set(slots, np.nan_to_num(priorities, nan=self.default_priority), stop)

    def _reindex(self) -> None:
        ring, chunk = self._ring, 1 << 16
        for start in range(0, ring.capacity, chunk):
            slots = np.arange(start, min(start + chunk, ring.capacity))
            self._set_masses(slots, self._masses.array[slots] * ring.holds(slots), ring.written)

    def _draw_leaves(self, count: int, noise: Noise) -> tuple[np.ndarray, np.ndarray]:
        if self._tree.total == 0:
            raise RuntimeError("every priority is 0, so nothing can be drawn; use a positive eps")
        slots, ratios = self._tree.draw(noise(count))
        weights = ratios**self.beta
        self._samples += 1
        return slots, weights

    def _weigh(self, draw: Draw, weights: np.ndarray) -> Draw:
        if self.dtype is torch.float32:  # numpy converts in a fraction of torch's time
            draw.weights = torch.from_numpy(weights.astype(np.float32))
        else:
            draw.weights = torch.from_numpy(weights).to(self.dtype)
        draw.stamps = self._ring.stamps(draw.slots)
        return draw

    def _draw(self, batch_size: int, noise: Noise) -> Draw:
        slots, weights = self._draw_leaves(batch_size, noise)
        return self._weigh(Draw(slots), weights)

    def _settings(self) -> Options:
        return {**super()._settings(), "alpha": self._alpha, "eps": self._eps}

    def _state(self) -> State:
        return {
            "masses": torch.from_numpy(self._masses.array[: self._ring.used]),
            "largest": self.default_priority,
            "beta": [self._beta, self._final_beta],
            "samples": [self._samples, self._anneal_samples],
        }

    def _loaders(self, saved: State, ring: Ring) -> list[Commit]:
        load_masses = array_loader(self._masses.array[: ring.used], saved["masses"])
        if not ((saved["masses"] >= 0) & (saved["masses"] < math.inf)).all():
            raise ValueError("a saved priority is negative or not finite")
        largest = _not_negative("the largest priority", saved["largest"])
        beta, final_beta = (_not_negative("beta", value) for value in saved["beta"])
        samples, anneal_samples = map(int, saved["samples"])

        def commit() -> None:
            self._largest.array[0] = largest
            self._beta, self._final_beta = beta, final_beta
            self._samples, self._anneal_samples = samples, anneal_samples

        return [load_masses, commit]
