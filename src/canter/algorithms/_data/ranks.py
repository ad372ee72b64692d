"""A run under torchrun. Its config describes the whole run, and each rank does a share."""

from collections.abc import Iterator

import torch
from tensordict import TensorDictBase

from canter import _ranks
from canter._sources.episodes import EpisodeLog
from canter.collectors.base import BaseCollector
from canter.envs._core import derive_seed


def share(size: int) -> int:
    """This rank's part of a size that all divide among them."""
    return size // _ranks.count()


def own_seed(seed: int) -> int:
    return derive_seed(seed, 2**33 + rank) if (rank := _ranks.rank()) else seed


class SharedCollector(BaseCollector):
    """One rank's collector, which counts the frames of them all."""

    def __init__(self, own: BaseCollector) -> None:
        self.own, self.frames_per_batch = own, own.frames_per_batch * _ranks.count()

    @property
    def frames(self) -> int:  # type: ignore[override]
        return self.own.frames * _ranks.count()

    def __getattribute__(self, name: str) -> object:
        is_own = name in ("own", "frames", "frames_per_batch") or name.startswith("__")
        return super().__getattribute__(name) if is_own else getattr(self.own, name)

    def __iter__(self) -> Iterator[TensorDictBase]:
        return iter(self.own)

    def __len__(self) -> int:
        return len(self.own)


class SharedEpisodeLog(EpisodeLog):
    def metrics(self) -> dict[str, float]:
        """Those of every rank's recent episodes."""
        sums = [sum(episode[column] for episode in self.recent) for column in range(2)]
        own = torch.tensor([self.count, len(self.recent), *sums], dtype=torch.float64)
        count, recent, total, length = _ranks.total(own).tolist()
        means = {"return": total / recent, "length": length / recent} if recent else {}
        return {"episodes": int(count), **means}
