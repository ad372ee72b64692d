"""What all collectors share: counting frames, and what is done to a batch once it is collected."""

import functools
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self, TypeAlias

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from canter._clock import counted_as
from canter._errors import UsageError
from canter._keys import MASK, TRAJ_IDS, Path, build, groups, leaves, with_time
from canter._trees import Saved, State
from canter.data.specs.base import Device

VERSION: Path = ("collector", "policy_version")
Weights: TypeAlias = nn.Module | TensorDictBase | Mapping[str, Tensor] | None


class BaseCollector:
    """Iterating gives batches until `total_frames` have been collected, or for ever if it is -1."""

    frames_per_batch: int

    def __init__(
        self,
        total_frames: int,
        init_random_frames: int | None,
        storing_device: Device,
        postproc: Callable[[TensorDictBase], TensorDictBase] | None,
        split_trajs: bool | None,
        replay_buffer: Any,
    ) -> None:
        if total_frames != -1 and not total_frames >= 1:
            raise ValueError(
                f"total_frames must be at least 1, or -1 for no end; got {total_frames}"
            )
        if split_trajs and replay_buffer is not None:
            raise ValueError("split_trajs pads its batches, so it cannot feed a replay_buffer")
        self.total_frames = -1 if total_frames == float("inf") else int(total_frames)
        self.init_random_frames = max(init_random_frames or 0, 0)
        self.storing_device, self.postproc, self.split_trajs = storing_device, postproc, split_trajs
        self.replay_buffer = replay_buffer
        self.frames = 0  # collected so far
        self.policy_version = 0  # calls of `update_policy_weights_` so far
        self.closed = False
        self._lost_episodes = False  # whether the last `load_state_dict` had to drop open ones

    def __iter__(self) -> Iterator[TensorDictBase | None]:
        while self._wants(self.frames):
            yield self.next()

    def __len__(self) -> int:
        if self.total_frames < 0:
            raise TypeError("a collector without total_frames has no length")
        return -(-self.total_frames // self.frames_per_batch)

    def __bool__(self) -> bool:
        return True

    @counted_as("env")
    def next(self) -> Any:
        """The next batch. None after the last one, or if it went into `replay_buffer`."""
        if self.closed:
            raise UsageError("the collector has been shut down")
        if not self._wants(self.frames):
            return None
        batch = self._batch()
        self.frames += self.frames_per_batch
        return None if self.replay_buffer is not None else self._finished(batch)

    def _wants(self, frames: int) -> bool:
        return self.total_frames < 0 or frames < self.total_frames

    def _batch(self) -> TensorDictBase:
        raise NotImplementedError

    def _finished(self, batch: TensorDictBase) -> TensorDictBase:
        if self.storing_device not in (None, batch.device):
            batch = batch.to(self.storing_device)
        if self.split_trajs:
            batch = split_trajectories(batch)
        return batch if self.postproc is None else self.postproc(batch)

    def update_policy_weights_(self, policy_or_weights: Weights = None) -> None:
        self.policy_version += 1

    def state_dict(self) -> State:
        return {"frames": self.frames}

    def load_state_dict(self, state: Saved) -> None:
        self.frames = state["frames"]

    def set_seed(self, seed: int) -> int:
        raise NotImplementedError

    def _timings(self) -> dict[str, float] | None:
        """The seconds that its workers have spent, by activity, if it has any."""
        return None

    def _outlast_sigterm(self) -> None:
        """Keep its workers alive when the whole group of processes gets that signal."""

    def shutdown(self) -> None:
        self.closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()


def steps_for(frames_per_batch: int, envs: int) -> int:
    """The steps that each of `envs` envs takes for one batch."""
    if not frames_per_batch >= 1:
        raise ValueError(f"frames_per_batch must be at least 1, got {frames_per_batch}")
    steps = -(-int(frames_per_batch) // envs)
    if steps * envs != frames_per_batch:
        warnings.warn(
            f"frames_per_batch={frames_per_batch} does not divide among {envs} envs, "
            f"so batches will have {steps * envs} frames",
            stacklevel=3,
        )
    return steps


def split_trajectories(batch: TensorDictBase) -> TensorDictBase:
    """One row for each trajectory, padded with zeros. `("collector", "mask")` marks real steps."""
    flat = batch.reshape(-1)
    ids, order = flat.get(TRAJ_IDS).sort(stable=True)
    lengths = ids.unique_consecutive(return_counts=True)[1]
    time = torch.arange(int(lengths.max()), device=ids.device)
    real = time < lengths[:, None]
    source = order[((lengths.cumsum(0) - lengths)[:, None] + time).where(real, 0)]
    entries = {path: value[source] for path, value in leaves(flat).items()}
    for value in entries.values():
        if isinstance(value, Tensor):
            value[~real] = 0
    entries.setdefault(MASK, real)
    return with_time(build(entries, real.shape, groups(batch), batch.device))


def weights_of(source: object) -> dict[str, Tensor]:
    """Parameters and buffers by name, from a module, a TensorDict, a state dict or a function."""
    if isinstance(source, TensorDictBase):
        return {".".join(path): value for path, value in leaves(source).items()}
    if isinstance(source, nn.Module):
        return dict(source.named_parameters(remove_duplicate=False)) | dict(
            source.named_buffers(remove_duplicate=False)
        )
    if isinstance(source, Mapping):
        return {name: value for name, value in source.items() if isinstance(value, Tensor)}
    return _reached_by(source) if callable(source) else {}


def _reached_by(function: object, depth: int = 4) -> dict[str, Tensor]:
    """The weights of the modules, and the parameters, that a policy which is no module can see."""
    named: dict[str, object]
    if isinstance(function, functools.partial):
        named = {str(i): x for i, x in enumerate([function.func, *function.args])}
        named |= function.keywords
    elif inspect.ismethod(function):
        named = {"self": function.__self__}
    elif inspect.isfunction(function):
        variables = inspect.getclosurevars(function)
        named = {**variables.globals, **variables.nonlocals, **(function.__kwdefaults__ or {})}
        named |= {str(i): x for i, x in enumerate(function.__defaults__ or ())}
    elif isinstance(function, list | tuple | dict):
        items = function.items() if isinstance(function, dict) else enumerate(function)
        named = {str(key): x for key, x in items}
    else:
        is_code = inspect.ismodule(function) or inspect.isclass(function)
        named = {} if is_code else getattr(function, "__dict__", {})
    found: dict[str, Tensor] = {}
    for name, thing in named.items():
        package = str(getattr(thing, "__module__", "")).partition(".")[0]
        if isinstance(thing, nn.Parameter):
            found[name] = thing
        elif isinstance(thing, nn.Module):
            found |= {f"{name}.{key}": x for key, x in weights_of(thing).items()}
        elif depth and (inspect.ismethod(thing) or package not in ("canter", "torch")):
            found |= {f"{name}.{key}": x for key, x in _reached_by(thing, depth - 1).items()}
    return found


@torch.no_grad()
def load_weights(policy: object, weights: Mapping[str, Tensor]) -> None:
    """Copy all of `weights` into `policy`, or none if they do not fit."""
    own = weights_of(policy)
    needed = own.keys() & policy.state_dict().keys() if isinstance(policy, nn.Module) else set()
    if odd := (weights.keys() - own.keys()) | (needed - weights.keys()):
        raise UsageError(f'only one of the policy and the new weights has "{min(odd)}"')
    for name, value in weights.items():
        if value.shape != own[name].shape:
            raise UsageError(
                f'the new "{name}" has shape {list(value.shape)}, not {list(own[name].shape)}'
            )
    for name, value in weights.items():
        if value is not own[name]:
            own[name].copy_(value)
