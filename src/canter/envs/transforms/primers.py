"""Transforms that add entries of their own to each step."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from canter._errors import UsageError
from canter._keys import Key, Path, as_key, as_path
from canter.data import Categorical, Composite, Unbounded
from canter.data.specs import TensorSpec
from canter.envs.transforms.episodes import _Tracker

First = float | Callable[[], Tensor]


class TensorDictPrimer(_Tracker):
    """Adds entries that each episode starts with, and that a policy may replace under `"next"`.

    Give their specs as `primers` or as keywords. They start at `default_value`: a number, a
    function that makes the tensor, or a mapping of those by key. With `random` they are drawn from
    their specs. Specs that lack the env's batch dimensions get them, unless `expand_specs=False`.

    >>> from canter.data import Unbounded
    >>> from canter.envs import GymEnv, TensorDictPrimer
    >>> primer = TensorDictPrimer(memory=Unbounded((2,)), default_value=1.0)
    >>> GymEnv("CartPole-v1").append_transform(primer).reset()["memory"]
    tensor([1., 1.])
    """

    _steps_in_place = False

    def __init__(
        self,
        primers: Mapping[Key, TensorSpec] | Composite | None = None,
        random: bool | None = None,
        default_value: First | Mapping[Key, First] | None = None,
        *,
        expand_specs: bool | None = None,
        **specs: TensorSpec,
    ) -> None:
        super().__init__()
        if random and default_value is not None:
            raise TypeError("give either random=True or a default_value")
        self.primers = Composite(primers, shape=getattr(primers, "shape", None)).update(specs)
        self.random, self.expand_specs, self._traceable = bool(random), expand_specs, not random
        self._defaults: dict[Path, Any] = dict.fromkeys(self.primers.leaves(), default_value or 0)
        if isinstance(default_value, Mapping):
            self._defaults = {as_path(key): value for key, value in default_value.items()}
            if self._defaults.keys() != self.primers.leaves().keys():
                raise UsageError(
                    f"default_value must have the keys {self.primers.keys(True, True)}"
                )

    def _attach(self) -> None:
        size, specs = self.parent.batch_size, self.primers.leaves()
        lacks = any(spec.shape[: len(size)] != size for spec in specs.values())
        if lacks if self.expand_specs is None else self.expand_specs:
            specs = {path: spec.expand(*size, *spec.shape) for path, spec in specs.items()}
        self._added = {path: spec.to(self.parent.device) for path, spec in specs.items()}
        self._primed = frozenset(self._added)

    def _reset(
        self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase
    ) -> TensorDictBase:
        extra = tensordict_reset.shape[: tensordict_reset.ndim - len(self.parent.batch_size)]
        for path, spec in self._added.items():
            first = spec.rand(extra) if self.random else self._defaults[path]
            value = torch.as_tensor(first() if callable(first) else first)
            tensordict_reset.set(path, spec.zero(extra).copy_(value))
        return tensordict_reset

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        for path in self._added:
            next_tensordict.set(path, self._previous(tensordict, path))
        return next_tensordict


class EndOfLifeTransform(_Tracker):
    """Adds an Atari game's `"lives"`, and `"end-of-life"`: a life was lost, or the episode is done.

    The game goes on. To learn as if it had ended, call a loss's
    `set_keys(done="end-of-life", terminated="end-of-life")`.

    >>> from canter.envs import EndOfLifeTransform, GymEnv
    >>> GymEnv("ALE/Breakout-v5").append_transform(EndOfLifeTransform()).reset()["lives"]
    tensor(5)
    """

    _steps_in_place = _traceable = False

    def __init__(
        self,
        eol_key: Key = "end-of-life",
        lives_key: Key = "lives",
        done_key: Key = "done",
        eol_attribute: str = "unwrapped.ale.lives",
    ) -> None:
        super().__init__()
        self.eol_key, self.lives_key, self.done_key = map(as_key, (eol_key, lives_key, done_key))
        self.eol_attribute = eol_attribute

    def _attach(self) -> None:
        if self.parent.batch_size:
            raise UsageError("EndOfLifeTransform reads one game: put it inside each env of a batch")
        try:
            self._lives()
        except AttributeError:
            raise UsageError(
                f"the env has no {self.eol_attribute}: give an eol_attribute"
            ) from None
        self._added = {
            as_path(self.eol_key): Categorical(2, (1,), self.parent.device, torch.bool),
            as_path(self.lives_key): Unbounded((), self.parent.device, torch.int64),
        }

    def _lives(self) -> Tensor:
        lives = operator.attrgetter(self.eol_attribute)(self.parent)
        return torch.tensor(int(lives() if callable(lives) else lives), device=self.parent.device)

    def _reset(
        self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase
    ) -> TensorDictBase:
        return super()._reset(tensordict, tensordict_reset).set(self.lives_key, self._lives())

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        lives = self._lives()
        lost = lives < self._previous(tensordict, as_path(self.lives_key))
        next_tensordict.set(self.eol_key, next_tensordict.get(self.done_key) | lost)
        return next_tensordict.set(self.lives_key, lives)
