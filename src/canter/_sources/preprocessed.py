"""An env under a config's transforms, and the statistics that those learn."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from canter._errors import UsageError
from canter._keys import align, as_path
from canter._sources.views import View, is_own
from canter._storage.generators import forked
from canter._trees import State
from canter.envs import (
    ActionMask,
    CatFrames,
    Compose,
    EnvBase,
    NoopResetEnv,
    ObservationNorm,
    SerialEnv,
    Transform,
)
from canter.envs._in_place import Bridge
from canter.envs.libs.registry import _Lone
from canter.envs.transforms import TransformedEnv

PREFIX = "transforms."  # of the statistics' names, which lie beside a policy's weights
_CALIBRATION_FRAMES = 1000


class Preprocessed(TransformedEnv):
    def __init__(self, env: EnvBase, chain: Sequence[Transform]) -> None:
        super().__init__(env, Compose(*chain))
        self.chain = list(chain)

    def statistics(self) -> dict[str, Tensor]:
        """What the transforms know beyond the present episode."""
        return {
            f"{PREFIX}{index}.{name}": value
            for index, transform in enumerate(self.chain)
            if not isinstance(transform, CatFrames | NoopResetEnv)
            for name, value in transform.state_dict().items()
        }

    def load_statistics(self, statistics: Mapping[str, Tensor]) -> None:
        """One of another shape is a user's record of each env in a batch, and is passed over."""
        own = self.statistics()
        if odd := own.keys() ^ {name for name in statistics if name.startswith(PREFIX)}:
            raise UsageError(f'the saved statistics do not fit the transforms, at "{min(odd)}"')
        for index, transform in enumerate(self.chain):
            prefix = f"{PREFIX}{index}."
            fitting = {
                name.removeprefix(prefix): value
                for name, value in statistics.items()
                if name.startswith(prefix) and (is_own(transform) or own[name].shape == value.shape)
            }
            try:
                transform.load_state_dict(fitting, strict=False)
            except RuntimeError as error:
                detail = str(error).splitlines()[-1].strip()
                raise UsageError(f"the saved statistics do not fit this env: {detail}") from None

    def calibrate(self) -> None:
        """Give each `ObservationNorm` that lacks them a loc and scale, from random actions."""
        for norm in self.chain:
            if isinstance(norm, ObservationNorm) and not norm.initialized:
                observed = [
                    as_path(key) in norm.parent._step_layout.observations for key in norm.in_keys
                ]
                if observed != [True]:
                    raise UsageError("without loc and scale, ObservationNorm takes one observation")
                with forked(0):
                    self.eval().set_seed(0)
                    norm.init_stats(_CALIBRATION_FRAMES, range(len(self.batch_size) + 1))

    def state_dict(self) -> State:  # type: ignore[override]
        return super().state_dict() | {"statistics": self.statistics()}


def beneath(env: EnvBase) -> EnvBase:
    """`env` without the config's transforms."""
    return env.base_env if isinstance(env, Preprocessed) else env


def statistics_in(state: object) -> dict[str, Tensor]:
    """The statistics in a collector's state, pooled over its envs and workers."""
    return pooled(list(_each(state)))


def pooled(found: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Running moments become those of all the data. Anything else is the first of its name."""
    out = {name: value.cpu() for own in reversed(found) for name, value in own.items()}
    for name in [name for name in out if ".moments." in name and name.endswith(".count")]:
        names = [name.removesuffix("count") + part for part in ("count", "mean", "var")]
        owners = [own for own in found if name in own]
        count, mean, var = (torch.stack([own[n].cpu() for own in owners]) for n in names)
        if len(owners) > 1 and count.any():
            share = align(count / count.sum(), mean)
            middle = (share * mean).sum(0)
            spread = (share * (var + (mean - middle).square())).sum(0)
            out.update(zip(names, (count.sum(), middle, spread), strict=True))
    return out


def _each(state: object) -> Iterator[Mapping[str, Tensor]]:
    if isinstance(state, Mapping) and {"normalized", "statistics"} <= state.keys():
        yield state["statistics"]
    elif isinstance(state, Mapping) and {"base_env", "statistics"} <= state.keys():
        yield state["statistics"]
        yield from _each(state["base_env"])
    elif isinstance(state, Mapping | list):
        for part in state.values() if isinstance(state, Mapping) else state:
            yield from _each(part)


def innermost(env: EnvBase, *, past_transforms: bool = True) -> EnvBase:
    """The first env of a batch, without what a run has put around it."""
    while True:
        if isinstance(env, SerialEnv):
            env = env._envs[0]
        elif isinstance(env, Bridge):
            env = env.env
        elif isinstance(env, _Lone):
            env = env.batch
        elif isinstance(env, TransformedEnv) and (
            past_transforms
            or isinstance(env, Preprocessed | View)
            or isinstance(env.transform, ActionMask)
        ):
            env = env.base_env
        else:
            return env
