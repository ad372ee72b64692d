"""A critic's values of a batch's observations, and of those that follow them."""

from functools import partial
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor

from canter._capture import Capture
from canter._keys import Key, Leaves, Path, align, as_path, build, groups


class Values:
    """A step's next value is the following step's own, except at the end of an episode or batch.

    Eagerly, the critic sees only the next observations of those ends. Their number varies, so a
    graph takes all of them, which pays for small networks.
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
            arguments = [ends, *(entries[path].contiguous() for path in paths)]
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
        self, like: TensorDictBase, paths: list[Path], ends: Tensor, *tensors: Tensor
    ) -> dict[str, Tensor]:
        batch = build(dict(zip(paths, tensors, strict=True)), like.shape, groups(like))
        value, after = (self.critic(x).get(self.key) for x in (batch, batch["next"]))
        return {"now": value, "next": after.where(align(ends, after), value.roll(-1, 1))}
