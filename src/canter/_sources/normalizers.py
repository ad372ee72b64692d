"""Normalisers of observations inside the user's env: `NormalizeObservation` and `VecNorm`.

Each training env keeps its own statistics, as it was written to. Those are pooled for evaluations
and saved policies, in which they are frozen.
"""

import contextlib
import copy
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from canter._errors import UsageError
from canter._keys import as_path
from canter._sources.preprocessed import Preprocessed, pooled
from canter._sources.views import View, chain_of
from canter._trees import Saved, State
from canter.data._moments import RunningMoments
from canter.envs import EnvBase, GymWrapper, TransformedEnv, VecNorm
from canter.envs._in_place import Bridge
from canter.envs.batched import BatchedEnv
from canter.envs.libs._gym_layers import OBSERVATION_NORMALIZERS, layers_of, members_of

NORMALIZERS = "normalizers."  # the start of the statistics' names, beside a policy's weights
_PARTS = ("count", "mean", "var")

Statistics = dict[str, Tensor]


@dataclasses.dataclass
class Normalizer:
    """The statistics of one observation."""

    number: int  # from the inside out; its twins in the other envs of a batch have the same
    owner: Any  # the wrapper or the transform
    moments: RunningMoments | None = None  # a `VecNorm`'s

    def name(self, part: str) -> str:
        return f"{NORMALIZERS}{self.number}.moments.{part}"

    @property
    def holder(self) -> Any:
        return self.owner.obs_rms if self.moments is None else self.moments

    def set(self, values: list[Any]) -> None:
        for part, value in zip(_PARTS, values, strict=True):
            if self.moments is None:
                setattr(self.holder, part, value)
            else:
                getattr(self.moments, part).copy_(value)

    def get(self) -> Statistics:
        holder = self.holder
        values = (torch.as_tensor(getattr(holder, part), dtype=torch.float64) for part in _PARTS)
        return {self.name(p): x.to("cpu", copy=True) for p, x in zip(_PARTS, values, strict=True)}

    def load(self, statistics: Mapping[str, Tensor]) -> None:
        own = self.get()
        if any(name not in statistics or statistics[name].shape != own[name].shape for name in own):
            raise UsageError(
                f"the saved statistics do not fit the env's {type(self.owner).__name__}"
            )
        values = [statistics[self.name(part)].cpu().clone() for part in _PARTS]
        self.set([x.numpy()[()] for x in values] if self.moments is None else values)

    @property
    def moving(self) -> bool:
        return self.owner.update_running_mean if self.moments is None else not self.owner.frozen

    @moving.setter
    def moving(self, moving: bool) -> None:
        if self.moments is None:
            self.owner.update_running_mean = moving
        else:
            self.owner.frozen = not moving


def normalizers_in(env: EnvBase) -> list[Normalizer]:
    """Those outside any `SerialEnv` or `ParallelEnv`, and beneath the config's transforms."""
    if isinstance(env, Bridge):
        return normalizers_in(env.env)
    if isinstance(env, GymWrapper):
        found: list[Normalizer] = []
        for group in (members_of(env._env), [env._env]):
            first = _following(found)
            for stack in group:
                own = [x for x in layers_of(stack) if isinstance(x, OBSERVATION_NORMALIZERS)]
                found += [Normalizer(number, x) for number, x in enumerate(own[::-1], first)]
        return found
    if not isinstance(env, TransformedEnv):
        return []
    found = normalizers_in(env.base_env)
    for transform in [] if isinstance(env, Preprocessed) else chain_of(env):
        if isinstance(transform, VecNorm):
            observed = transform.parent._step_layout.observations
            for key, moments in zip(transform.in_keys, transform.moments, strict=True):
                if as_path(key) in observed:
                    number = _following(found) if found else _count_in_batch(env)
                    found.append(Normalizer(number, transform, moments))
    return found


def _following(found: list[Normalizer]) -> int:
    return max((own.number for own in found), default=-1) + 1


def _batch_in(env: EnvBase) -> BatchedEnv | None:
    while isinstance(env, TransformedEnv | Bridge):
        env = env.env if isinstance(env, Bridge) else env.base_env
    return env if isinstance(env, BatchedEnv) else None


def _count_in_batch(env: EnvBase) -> int:
    batch = _batch_in(env)
    return 0 if batch is None else len(batch._each(statistics_of)[0]) // len(_PARTS)


def statistics_of(env: EnvBase) -> Statistics:
    """Those of all the normalisers in `env`, pooled over its batch."""
    found = [own.get() for own in normalizers_in(env)]
    if (batch := _batch_in(env)) is not None:
        found += batch._each(statistics_of)
    return pooled(found)


def are_moving(env: EnvBase) -> bool:
    """Whether any normaliser in `env` is not frozen."""
    batch = _batch_in(env)
    return any(own.moving for own in normalizers_in(env)) or (
        batch is not None and any(batch._each(are_moving))
    )


def start_at(env: EnvBase, statistics: Mapping[str, Tensor]) -> None:
    for normalizer in normalizers_in(env):
        normalizer.load(statistics)
    if (batch := _batch_in(env)) is not None:
        batch._each(start_at, [statistics] * len(batch))


def freeze(env: EnvBase, statistics: Mapping[str, Tensor]) -> None:
    for normalizer in normalizers_in(env):
        normalizer.load(statistics)
        normalizer.moving = False
    if (batch := _batch_in(env)) is not None:
        batch._each(freeze, [statistics] * len(batch))


@contextlib.contextmanager
def frozen(env: EnvBase, statistics: Mapping[str, Tensor] | None) -> Iterator[None]:
    """`freeze` for a block, by default at each normaliser's own statistics, if it has any."""
    before = _state(env)
    try:
        if statistics is None:
            _freeze_trained(env)
        else:
            freeze(env, statistics)
        yield
    finally:
        _set_state(env, before)


def _freeze_trained(env: EnvBase) -> None:
    for normalizer in normalizers_in(env):
        normalizer.moving &= bool(normalizer.get()[normalizer.name("count")] < 2)
    if (batch := _batch_in(env)) is not None:
        batch._each(_freeze_trained)


def _state(env: EnvBase) -> object:
    batch = _batch_in(env)
    own = [
        ([copy.deepcopy(getattr(normalizer.holder, part)) for part in _PARTS], normalizer.moving)
        for normalizer in normalizers_in(env)
    ]
    return own, None if batch is None else batch._each(_state)


def _set_state(env: EnvBase, state: Any) -> None:
    for normalizer, (values, moving) in zip(normalizers_in(env), state[0], strict=True):
        normalizer.set(values)
        normalizer.moving = moving
    if (batch := _batch_in(env)) is not None:
        batch._each(_set_state, state[1])


class Normalizing(View):
    """An env whose state shows its statistics, so that they also come from other processes."""

    def state_dict(self) -> State:  # type: ignore[override]
        return {"normalized": super().state_dict(), "statistics": statistics_of(self)}

    def load_state_dict(self, state: Saved) -> None:  # type: ignore[override]
        super().load_state_dict(state.get("normalized", state))


def own_part(statistics: Mapping[str, Tensor]) -> Statistics:
    return {name: value for name, value in statistics.items() if name.startswith(NORMALIZERS)}
