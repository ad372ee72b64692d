"""An env under a config's transforms, and the statistics that those learn."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from canter._errors import UsageError
from canter._keys import Leaves, align, as_path
from canter._storage.generators import forked
from canter.envs import CatFrames, Compose, EnvBase, NoopResetEnv, ObservationNorm, Transform
from canter.envs._layout import chosen
from canter.envs.transforms import TransformedEnv

PREFIX = "transforms."  # of the statistics' names, which lie beside a policy's weights
_CALIBRATION_FRAMES = 1000


class Preprocessed(TransformedEnv):
    """With `raw_rewards`, as for evaluation, it pays what the env itself does."""

    def __init__(self, env: EnvBase, chain: Sequence[Transform], raw_rewards: bool) -> None:
        super().__init__(env, Compose(*chain))
        self.chain = list(chain)
        rewards = env._step_layout.rewards.keys()
        self.changes_rewards = any(rewards & set(map(as_path, t.out_keys)) for t in chain)
        if raw_rewards and (self.changes_rewards or not all(map(is_own, chain))):
            paid: Leaves = {}
            self.insert_transform(0, _Count(paid)).append_transform(_Pay(paid))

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
        if odd := own.keys() ^ statistics.keys():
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
                seen = [
                    as_path(key) in norm.parent._step_layout.observations for key in norm.in_keys
                ]
                if seen != [True]:
                    raise UsageError("without loc and scale, ObservationNorm takes one observation")
                with forked(0):
                    self.eval().set_seed(0)
                    norm.init_stats(_CALIBRATION_FRAMES, range(len(self.batch_size) + 1))

    def state_dict(self) -> dict[str, Any]:  # type: ignore[override]
        return super().state_dict() | {"statistics": self.statistics()}


def beneath(env: EnvBase) -> EnvBase:
    """`env` without the config's transforms."""
    return env.base_env if isinstance(env, Preprocessed) else env


def is_own(transform: Transform) -> bool:
    return type(transform).__module__.startswith("canter.")


def statistics_in(state: Any) -> dict[str, Tensor]:
    """The statistics in a collector's state. Its workers' running moments are pooled."""
    found = list(_each(state))
    pooled = {name: value.cpu() for name, value in found[0].items()} if found else {}
    for name in pooled if len(found) > 1 else ():
        if ".moments." in name and name.endswith(".count"):
            names = [name.removesuffix("count") + part for part in ("count", "mean", "var")]
            count, mean, var = (torch.stack([own[n].cpu() for own in found]) for n in names)
            if count.any():
                share = align(count / count.sum(), mean)
                middle = (share * mean).sum(0)
                spread = (share * (var + (mean - middle).square())).sum(0)
                pooled.update(zip(names, (count.sum(), middle, spread), strict=True))
    return pooled


def _each(state: Any) -> Iterator[Mapping[str, Tensor]]:
    if isinstance(state, Mapping) and {"base_env", "statistics"} <= state.keys():
        yield state["statistics"]
    elif isinstance(state, Mapping | list):
        for part in state.values() if isinstance(state, Mapping) else state:
            yield from _each(part)


class _Count(Transform):
    """Adds up the rewards beneath all transforms, one of which may take several steps."""

    _traceable = False

    def __init__(self, paid: Leaves) -> None:
        super().__init__()
        self.paid = paid

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        rows = chosen(tensordict, "_step")
        for path in self.parent._step_layout.rewards:
            reward = next_tensordict.get(path)
            reward = reward if rows is None else reward.where(align(rows, reward), 0)
            self.paid[path] = self.paid.get(path, 0) + reward
        return next_tensordict


class _Pay(_Count):
    def _around_step(self, tensordict: TensorDictBase) -> TensorDictBase:
        self.paid.clear()
        return self.parent._next_of(tensordict).update(self.paid)
