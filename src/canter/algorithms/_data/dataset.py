"""Learning from a dataset: the off-policy loop on a buffer that is full from the start."""

import warnings
import zlib
from typing import SupportsFloat

import torch
from gymnasium import spaces
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from canter._errors import UsageError
from canter._keys import Leaves, Path, build, leaves, show
from canter._sources.normalizers import are_moving
from canter._storage.raw import to_numpy
from canter._trees import Options, Saved, State
from canter.algorithms._configs import OfflineConfig
from canter.algorithms._data.adapter import ACTION, SpaceAdapter
from canter.algorithms._data.replay import FLAGS, AdaptedData
from canter.collectors.base import BaseCollector
from canter.data import (
    Categorical,
    LazyTensorStorage,
    MinariExperienceReplay,
    MultiCategorical,
    OneHot,
    TensorDictReplayBuffer,
)
from canter.data.specs import TensorSpec
from canter.envs import EnvBase


class Dataset(AdaptedData):
    """`update` gets minibatches like those of `Replay`, from the Minari dataset that is named.

    Its config is an `OfflineConfig`. The env gives the specs, and is stepped only to evaluate.

    >>> from canter.algorithms import IQL, Dataset
    >>> IQL.data is Dataset
    True
    """

    config_type = OfflineConfig
    config: OfflineConfig

    def _fit_config(self, env: EnvBase, defaults: Options) -> None:
        for key, plain in (("num_envs", 1), ("num_workers", 0), ("transforms", ())):
            if getattr(self.config, key) != plain:
                raise UsageError(f"{self.name} learns from a dataset, so it takes no {key}")
        if are_moving(env):
            raise UsageError(
                f"{self.name} learns from a dataset, so the env's normaliser would never see its "
                "observations: take it out, and leave normalize_observations=true"
            )
        self._fit_sizes(env, defaults, ranks=1)
        self.config = self.config._with_defaults({"eval_every": -(-self.config.total_frames // 10)})
        self._decide_compile()

    def _open(self) -> None:
        config = self.config
        if config.dataset is None:
            raise UsageError(f"{self.name} learns from a Minari dataset: give dataset=ID")
        rows = _rows(MinariExperienceReplay(config.dataset), self.adapter)
        rows["next", "reward"] = rows["next", "reward"].float() * config.reward_scale
        size = len(rows[ACTION])
        for first in range(0, size, 2**16):
            part = {path: x[first : first + 2**16].to(config.device) for path, x in rows.items()}
            self.adapter.observe(part)
        # Torch's own generator is saved with the run, so this buffer need not be.
        storage, generator = LazyTensorStorage(size), torch.default_generator
        self.replay = TensorDictReplayBuffer(storage=storage, generator=generator)
        self.replay.extend(self.algorithms[0].prepare(build(rows, (size,))))
        self.collector = self._own_collector = _Clock(config, _checksum(rows))

    def record(self, batch: TensorDictBase, frames: int) -> None:
        """There are no episodes to count."""

    def learn(self, batch: TensorDictBase, frames: int) -> dict[str, SupportsFloat]:
        return self._learn_due(frames) | self._end_batch(frames)


class _Clock(BaseCollector):
    """Stands in for a collector: it counts frames, and gives empty batches."""

    def __init__(self, config: OfflineConfig, checksum: int) -> None:
        super().__init__(config.total_frames, None, None, None, None, None)
        self.frames_per_batch, self._checksum = config.frames_per_batch, checksum

    def _batch(self) -> TensorDictBase:
        return TensorDict(batch_size=[0])

    def state_dict(self) -> State:
        return {"frames": self.frames, "dataset": self._checksum}

    def load_state_dict(self, state: Saved) -> None:
        if state["dataset"] != self._checksum:
            raise UsageError("the dataset is not the one that this run has learned from so far")
        self.frames = state["frames"]


def _checksum(rows: Leaves) -> int:
    total = 0
    for path in sorted(rows):
        total = zlib.crc32(to_numpy(rows[path].contiguous()).data, total)
    return total


def _rows(dataset: MinariExperienceReplay, adapter: SpaceAdapter) -> Leaves:
    """The dataset under the env's keys and in its encodings, with the networks' action."""
    entries, specs, size = leaves(dataset[:]), adapter.specs, len(dataset)

    def column(name: str, path: Path, spec: TensorSpec, *prefix: str) -> Tensor:
        own = specs.observations if name == "observation" else specs.actions
        places = [(name, *path), path, *([(name,)] if len(own) == 1 else [])]
        place = next((p for p in places if p in entries and p[0] == name), None)
        if place is None:
            raise UsageError(f"the dataset {dataset.dataset_id} has no {name} {show(path)}")
        space = getattr(dataset, f"{name}_space")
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
        for path, spec in specs.observations.items():
            rows[prefix + path] = column("observation", path, spec, *prefix)
        for path in adapter.mask_paths:  # one that came in `info` was not recorded
            mask = entries.get((*prefix, "observation", *path), torch.ones(size, adapter.size))
            rows[prefix + path] = mask.bool().reshape(size, adapter.size)
    actions = {path: column("action", path, spec) for path, spec in specs.actions.items()}
    device = next(adapter.buffers(), torch.empty(0)).device
    action = adapter.from_env({p: x.to(device) for p, x in actions.items()}, torch.Size([size]))
    if not adapter.discrete and (outside := int((action.abs() > 1.001).any(-1).sum())):
        warnings.warn(
            f"{outside:,} actions in the dataset are clipped to the env's bounds", stacklevel=2
        )
    return rows | {ACTION: action.cpu() if adapter.discrete else action.cpu().clamp(-1, 1)}


def _fitted(value: object, spec: TensorSpec, name: str) -> Tensor:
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
