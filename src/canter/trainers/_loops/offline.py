"""Learning from a dataset: the off-policy loop on a buffer that is full from the start."""

import warnings
import zlib
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from gymnasium import spaces
from pydantic import Field
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from canter._errors import UsageError
from canter._keys import Leaves, Path, build, leaves, show
from canter._storage.raw import to_numpy
from canter.collectors.base import BaseCollector
from canter.data import (
    Categorical,
    LazyTensorStorage,
    MinariExperienceReplay,
    MultiCategorical,
    OneHot,
    TensorDictReplayBuffer,
)
from canter.envs import EnvBase
from canter.trainers._loops.agent import defaults
from canter.trainers._loops.off_policy import FLAGS, OffPolicy, SampledConfig
from canter.trainers._networks.border import ACTION, Border, Policy


@defaults(frames_per_batch=100, normalize_observations=True, lr=3e-4)
class OfflineConfig(SampledConfig):
    dataset: str | None = Field(None, max_length=1000)
    """The id of a local Minari dataset. With no env to step, a frame stands for one update."""


class Offline(OffPolicy):
    """The env gives the spaces, and is stepped only to evaluate."""

    _defaults: ClassVar[Any] = {"small": {"total_frames": 30_000, "hidden": (64, 64), "lr": 1e-3}}

    @classmethod
    def _settle(cls, config: Any, env: EnvBase) -> Any:
        for key, plain in (("num_envs", 1), ("num_workers", 0), ("transforms", ())):
            if (getattr(config, key, plain) or plain) != plain:
                raise UsageError(f"{cls._algorithm} learns from a dataset, so it takes no {key}")
        config = super()._settle(config, env)
        return config._with_defaults({"eval_every": -(-config.total_frames // 10)})

    def _experience(self, env: EnvBase, policy: Policy) -> tuple[Any, dict[str, Any]]:
        config = self.config
        if config.dataset is None:
            raise UsageError(f"{self._algorithm} learns from a Minari dataset: give dataset=ID")
        rows = _rows(MinariExperienceReplay(config.dataset), self._border)
        rows["next", "reward"] = rows["next", "reward"].float() * config.reward_scale
        size = len(rows[ACTION])
        for first in range(0, size, 2**16):
            part = {path: x[first : first + 2**16].to(config.device) for path, x in rows.items()}
            self._border.observe(part)
        # Torch's own generator is saved with the run, so this buffer need not be.
        storage, generator = LazyTensorStorage(size), torch.default_generator
        self.replay = TensorDictReplayBuffer(storage=storage, generator=generator)
        self.replay.extend(build(rows, (size,)))
        return _Clock(config, _checksum(rows)), {}

    def _on_batch(self) -> None:
        """There are no episodes to count."""

    def _store(self, batch: TensorDictBase) -> dict[str, float]:
        return {}


class _Clock(BaseCollector):
    """Stands in for a collector: it counts frames, and gives empty batches."""

    def __init__(self, config: Any, checksum: int) -> None:
        super().__init__(config.total_frames, None, None, None, None, None)
        self.frames_per_batch, self._checksum = config.frames_per_batch, checksum

    def _batch(self) -> TensorDictBase:
        return TensorDict(batch_size=[0])

    def update_policy_weights_(self) -> None:
        self.policy_version += 1

    def state_dict(self) -> dict[str, Any]:
        return {"frames": self.frames, "dataset": self._checksum}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["dataset"] != self._checksum:
            raise UsageError("the dataset is not the one that this run has learned from so far")
        self.frames = state["frames"]


def _checksum(rows: Leaves) -> int:
    total = 0
    for path in sorted(rows):
        total = zlib.crc32(to_numpy(rows[path].contiguous()).data, total)
    return total


def _rows(dataset: MinariExperienceReplay, border: Border) -> Leaves:
    """The dataset under the env's keys and in its encodings, with the networks' action."""
    entries, team, size = leaves(dataset[:]), border.team, len(dataset)

    def column(name: str, path: Path, spec: Any, *prefix: str) -> Tensor:
        own = team.observations if name == "observation" else team.actions
        places = [(name, *path), path, *([(name,)] if len(own) == 1 else [])]
        place = next((p for p in places if p in entries and p[0] == name), None)
        if place is None:
            raise UsageError(f"the dataset {dataset.dataset_id} has no {name} {show(path)}")
        space: Any = getattr(dataset, f"{name}_space")
        for part in place[1:]:
            space = space[int(part) if isinstance(space, spaces.Tuple) else part]
        value = entries[prefix + place]
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            value = value - torch.as_tensor(space.start)
        return _fitted(value, spec, f"{show(path)} in the dataset {dataset.dataset_id}")

    rows: Leaves = {("next", name): entries["next", name] for name in ("reward", *FLAGS)}
    if not rows["next", "reward"].isfinite().all():
        raise UsageError(f"a reward in the dataset {dataset.dataset_id} is not finite")
    for prefix in ((), ("next",)):
        for path, spec in team.observations.items():
            rows[prefix + path] = column("observation", path, spec, *prefix)
        for path in team.masks.values():  # one that came in `info` was not recorded
            mask = entries.get((*prefix, "observation", *path), torch.ones(size, border.size))
            rows[prefix + path] = mask.bool().reshape(size, border.size)
    actions = {path: column("action", path, spec) for path, spec in team.actions.items()}
    device = next(border.buffers(), torch.empty(0)).device
    action = border.from_env({p: x.to(device) for p, x in actions.items()}, torch.Size([size]))
    if not border.discrete and (outside := int((action.abs() > 1.001).any(-1).sum())):
        warnings.warn(
            f"{outside:,} actions in the dataset are clipped to the env's bounds", stacklevel=2
        )
    return rows | {ACTION: action.cpu() if border.discrete else action.cpu().clamp(-1, 1)}


def _fitted(value: Any, spec: Any, name: str) -> Tensor:
    """A column as `spec` holds it. A choice may be an index or one-hot on either side."""
    if not isinstance(value, Tensor) or not value.isfinite().all():
        raise UsageError(f"{name} is not made of finite numbers")
    width, wanted = value[0].numel(), spec.shape.numel()
    if isinstance(spec, Categorical) and wanted == 1 and width == spec.n > 1:
        value, width = value.reshape(len(value), -1).long().argmax(-1), 1
    if isinstance(spec, Categorical | MultiCategorical) or (
        isinstance(spec, OneHot) and width == 1
    ):
        counts = spec.nvec.flatten() if isinstance(spec, MultiCategorical) else spec.n
        flat = value.reshape(len(value), -1)
        if width in (1, wanted) and ((flat < 0) | (flat >= counts) | (flat != flat.long())).any():
            raise UsageError(f"{name} has values that are not among the env's choices")
        if isinstance(spec, OneHot):
            value, width = flat == torch.arange(spec.n), spec.n
    if width != wanted or (
        value.ndim > 2 and len(spec.shape) > 1 and value.shape[1:] != spec.shape
    ):
        raise UsageError(
            f"{name} has shape {list(value.shape[1:])}, but the env's has {list(spec.shape)}"
        )
    return value.reshape(len(value), *spec.shape).to(spec.dtype)
