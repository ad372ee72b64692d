"""A critic's values of a batch's observations, and of those that follow them."""

from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from canter._capture import Capture
from canter._keys import Key, Leaves, Path, as_path, build, groups

_ROWS_FOR_AN_END = 8


class Values:
    """A step's next value is the following step's own, except at the end of an episode or batch.

    The critic sees only the next observations of those ends. Their number varies, so a graph has
    room for a fixed share of the rows, and a second graph takes all of them if that is too few.
    """

    def __init__(self, critic: Any, key: Key, compile: bool) -> None:
        self.critic, self.key = critic, key
        self.paths: list[Path] = [as_path(own) for own in critic.in_keys]
        self.capture = Capture("the critic", critic) if compile else None

    def __call__(
        self, batch: TensorDictBase, entries: Leaves, ended: Tensor
    ) -> tuple[Tensor, Tensor]:
        ends = ended.clone()
        ends[:, -1] = True
        if self.capture is not None:
            paths = [*self.paths, *(("next", *path) for path in self.paths)]
            found = np.flatnonzero(ends.numpy(force=True))
            room = max(2 * len(ends), ends.numel() // _ROWS_FOR_AN_END)
            rows = np.resize(found, room if len(found) <= room else ends.numel())  # with repeats
            arguments = [torch.from_numpy(rows).to(ends.device), *(entries[p] for p in paths)]
            traced = partial(self._traced, batch, paths)
            if program := self.capture.program(traced, arguments, None):
                out = program(arguments)
                return out["now"], out["next"]
        now, after = (x.select(*self.paths, strict=False) for x in (batch, batch["next"]))
        value = self.critic(now).get(self.key)
        next_value = value.roll(-1, 1)
        next_value[ends] = self.critic(after[ends]).get(self.key)
        return value, next_value

    def _traced(
        self, like: TensorDictBase, paths: list[Path], rows: Tensor, *tensors: Tensor
    ) -> dict[str, Tensor]:
        entries, dims = dict(zip(paths, tensors, strict=True)), groups(like)
        now = {path: entries[path] for path in self.paths}
        after = {path: entries["next", *path].flatten(0, 1)[rows] for path in self.paths}
        value = self.critic(build(now, like.shape, dims)).get(self.key)
        next_value = value.roll(-1, 1).contiguous()
        next_value.flatten(0, 1)[rows] = self.critic(build(after, rows.shape, dims)).get(self.key)
        return {"now": value, "next": next_value}
