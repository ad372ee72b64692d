"""The class that every transform derives from, and chains of transforms."""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, TypeAlias

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from canter._errors import UsageError
from canter._keys import Key, Path, as_key, as_keys, leaves, show
from canter.data import Composite
from canter.envs._frame import Arrays, Stepper
from canter.envs._masks import Mask
from canter.envs.base import EnvBase

Keys: TypeAlias = Key | Sequence[Key] | None


class Transform(nn.Module):
    """Changes what an env returns, and what it is given.

    A subclass defines one of these:

    - `_apply_transform(value)`, which maps each of `in_keys` to the matching `out_keys`;
    - `_call(next_tensordict)`, which changes the result of a step or a reset. At a reset it sees
      rewards of 0, and what it makes of them and of the done flags is dropped;
    - `_step(tensordict, next_tensordict)` and `_reset(tensordict, tensordict_reset)`, which also
      see the input. On a batched env they must keep their own state still in the rows that the
      input's `"_step"` or `"_reset"` entry leaves out. A `_step` that rewrites an observation
      needs a `_reset`.

    `_inv_apply_transform(value)` maps `out_keys_inv`, as the policy writes them, to `in_keys_inv`,
    as the env reads them. `transform_observation_spec` and its siblings say how the specs change.

    >>> from canter.envs import GymEnv, Transform
    >>> class Double(Transform):
    ...     def _apply_transform(self, value):
    ...         return 2 * value
    >>> env = GymEnv("CartPole-v1").append_transform(Double(in_keys=["reward"]))
    >>> env.rollout(1)["next", "reward"]
    tensor([[2.]])
    """

    def __init__(
        self,
        in_keys: Keys = None,
        out_keys: Keys = None,
        in_keys_inv: Keys = None,
        out_keys_inv: Keys = None,
    ) -> None:
        super().__init__()
        self.in_keys, self.out_keys = paired(in_keys, out_keys)
        self.in_keys_inv, self.out_keys_inv = paired(in_keys_inv, out_keys_inv)
        self._parent: list[EnvBase] = []  # in a list, so that it is no submodule
        self._attached_as = 0  # its id when it was put in an env; a copy has another

    @property
    def parent(self) -> Any:
        """The env with the transforms before this one, or None outside an env."""
        return self._parent[0] if self._parent else None

    @property
    def _in_use(self) -> bool:
        return bool(self._parent) and self._attached_as == id(self)

    def clone(self) -> Self:
        """A copy, with the same state, that belongs to no env."""
        outside: dict[int, Any] = {}
        for part in self.modules():
            outside[id(getattr(part, "_parent", outside))] = []
            if (callback := getattr(part, "_on_change", None)) is not None:
                outside[id(callback)] = None
        return copy.deepcopy(self, outside)

    def _apply_transform(self, obs: Tensor) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} has in_keys, but no _apply_transform")

    def _inv_apply_transform(self, state: Tensor) -> Tensor:
        raise NotImplementedError(
            f"{type(self).__name__} has in_keys_inv, but no _inv_apply_transform"
        )

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        return _mapped(next_tensordict, self.in_keys, self.out_keys, self._apply_transform)

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        return _mapped(tensordict, self.out_keys_inv, self.in_keys_inv, self._inv_apply_transform)

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        return self._call(next_tensordict)

    def _reset(
        self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase
    ) -> TensorDictBase:
        if type(self)._call is Transform._call:
            return self._call(tensordict_reset) if self._by_value else tensordict_reset
        if self.parent is None:
            return self._call(tensordict_reset)
        layout, out = self.parent._step_layout, tensordict_reset
        flags = {path: x.clone() for path, x in leaves(out).items() if path in layout.flags}
        for path, spec in layout.rewards.items():
            shape = out.batch_size + spec.shape[len(layout.batch_size) :]
            out.set(path, torch.zeros(shape, dtype=spec.dtype, device=spec.device))
        made = self.transform_reward_spec(self.parent.full_reward_spec.clone()).leaves()
        out = self._call(out).exclude(*layout.rewards, *made)
        for path, value in flags.items():
            out.set(path, value)
        return out

    def _set_seed(self, seed: int) -> None:
        """Called by the env's `set_seed`."""

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Apply the transform to stored data, as a replay buffer or `postproc` does."""
        return self._call(tensordict)

    def inv(self, tensordict: TensorDictBase) -> TensorDictBase:
        return self._inv_call(tensordict.copy())

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        return self._with_new_keys(observation_spec)

    def transform_reward_spec(self, reward_spec: Composite) -> Composite:
        return self._with_new_keys(reward_spec)

    def transform_done_spec(self, done_spec: Composite) -> Composite:
        return done_spec

    def transform_action_spec(self, action_spec: Composite) -> Composite:
        for inner, outer in zip(self.in_keys_inv, self.out_keys_inv, strict=True):
            if inner != outer and inner in action_spec:
                action_spec[outer] = action_spec.pop(inner)
        return action_spec

    def transform_state_spec(self, state_spec: Composite) -> Composite:
        return state_spec

    def transform_output_spec(self, output_spec: Composite) -> Composite:
        return self._each_role(output_spec, "observation", "reward", "done")

    def transform_input_spec(self, input_spec: Composite) -> Composite:
        return self._each_role(input_spec, "action", "state")

    def _each_role(self, bundle: Composite, *roles: str) -> Composite:
        for role in roles:
            name = f"full_{role}_spec"
            bundle[name] = getattr(self, f"transform_{role}_spec")(bundle[name])
        return bundle

    def _with_new_keys(self, spec: Composite) -> Composite:
        for source, target in zip(self.in_keys, self.out_keys, strict=False):
            if source in spec and target not in spec:
                spec[target] = spec[source].clone()
        return spec

    # What follows is for canter's own transforms.

    _steps_in_place = False  # whether `_bind` is defined
    _traceable = True  # whether a step and a masked reset never branch on data
    _primed: frozenset[Path] = frozenset()  # see `EnvCore`

    @property
    def _has_inverse(self) -> bool:
        """Whether a buffer calls `inv` on what is written. An env's inverse is for that env."""
        is_own = type(self)._inv_call.__module__.startswith("canter.")
        return not self._attached_as and bool(self.in_keys_inv or not is_own)

    def _attach(self) -> None:
        """Called once `parent` is known, before the specs are asked for."""

    def _masks(self, masks: dict[Path, Mask]) -> dict[Path, Mask]:
        return masks

    def _around_step(self, tensordict: TensorDictBase) -> TensorDictBase:
        inner = self._inv_call(tensordict.copy())
        out, kind = self.parent._next_of(inner), type(self)
        has_reset = kind._reset is not Transform._reset or kind._call is not Transform._call
        if has_reset or kind._step is Transform._step:
            return self._step(tensordict, out)
        paths = [
            p for p in self.parent._step_layout.observations if as_key(p) not in self._by_value
        ]
        before = {p: (x, x._version) for p in paths if isinstance(x := out.get(p), Tensor)}
        after = leaves(out := self._step(tensordict, out))
        for path, (value, version) in before.items():
            if after.get(path, value) is not value or value._version != version:
                raise UsageError(
                    f"{kind.__name__}._step rewrites {show(path)}, which a reset would leave as it "
                    "is: define its _reset too, or _call in place of both"
                )
        return out

    @property
    def _by_value(self) -> list[Key]:
        """The entries that `_apply_transform` writes."""
        is_defined = type(self)._apply_transform is not Transform._apply_transform
        return self.out_keys if is_defined else []

    def _around_reset(self, tensordict: TensorDictBase | None, **kwargs: object) -> TensorDictBase:
        inner = None if tensordict is None else tensordict.copy()
        # A reset has no action to invert, but it may have a state.
        if inner is not None and any(inner.get(k, None) is not None for k in self.out_keys_inv):
            inner = self._inv_call(inner)
        out = self.parent._first_of(inner, **kwargs)
        return self._reset(out.empty() if tensordict is None else tensordict, out)

    def _bind(self, now: Arrays, next: Arrays) -> Stepper:
        raise NotImplementedError

    def extra_repr(self) -> str:
        return f"in_keys={self.in_keys}, out_keys={self.out_keys}" if self.in_keys else ""


def paired(in_keys: Keys, out_keys: Keys) -> tuple[list[Key], list[Key]]:
    return as_keys(in_keys), as_keys(in_keys if out_keys is None else out_keys)


def _apply_to_composite(method: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Turns a `transform_*_spec` that maps one entry's spec into one that maps all `in_keys`."""

    @functools.wraps(method)
    def mapped(self: Transform, spec: Any) -> Any:
        if not isinstance(spec, Composite):
            return method(self, spec)
        for source, target in zip(self.in_keys, self.out_keys, strict=True):
            if source in spec:
                spec[target] = method(self, spec[source].clone())
        return spec

    return mapped


def _mapped(
    td: TensorDictBase, sources: list[Key], targets: list[Key], function: Callable[[Tensor], Tensor]
) -> TensorDictBase:
    for source, target in zip(sources, targets, strict=True):
        if (value := td.get(source, None)) is not None:
            td.set(target, function(value))
    return td


class _Function(Transform):
    """A plain function of a TensorDict, applied to the results of steps and resets."""

    def __init__(self, function: Callable[[TensorDictBase], TensorDictBase]) -> None:
        super().__init__()
        self.function = function

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        return self.function(next_tensordict)

    def _reset(
        self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase
    ) -> TensorDictBase:
        return self._call(tensordict_reset)


def as_transform(transform: "Transform | Callable[[TensorDictBase], TensorDictBase]") -> Transform:
    if isinstance(transform, Transform):
        return transform
    if isinstance(transform, type) or not callable(transform):
        raise TypeError(f"expected a Transform or a function of a TensorDict, got {transform!r}")
    return _Function(transform)


class Compose(Transform):
    """Transforms applied in order, and inverted in the opposite order.

    >>> from canter.envs import Compose, RewardSum, StepCounter
    >>> len(Compose(StepCounter(), RewardSum()))
    2
    """

    def __init__(self, *transforms: Any) -> None:
        super().__init__()
        if len(transforms) == 1 and isinstance(transforms[0], list | tuple):
            transforms = tuple(transforms[0])
        self.transforms: Any = nn.ModuleList(map(as_transform, transforms))
        self._on_change: Callable[[], None] | None = None  # set by the env that holds it

    def append(
        self, transform: "Transform | Callable[[TensorDictBase], TensorDictBase]"
    ) -> "Compose":
        return self.insert(len(self), transform)

    def insert(
        self, index: int, transform: "Transform | Callable[[TensorDictBase], TensorDictBase]"
    ) -> "Compose":
        if not -len(self) <= index <= len(self):
            raise IndexError(f"cannot insert at {index} among {len(self)} transforms")
        index += len(self) if index < 0 else 0
        self.transforms.insert(index, as_transform(transform))
        if self._on_change is not None:
            try:
                self._on_change()
            except Exception:
                del self.transforms[index]
                self._on_change()
                raise
        return self

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        for transform in self:
            tensordict = transform(tensordict)
        return tensordict

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        for transform in reversed(self.transforms):
            tensordict = transform._inv_call(tensordict)
        return tensordict

    @property
    def _has_inverse(self) -> bool:
        return any(transform._has_inverse for transform in self)

    def __getitem__(self, index: int | slice) -> Any:
        found = self.transforms[index]
        return Compose(*found) if isinstance(index, slice) else found

    def __iter__(self) -> Iterator[Transform]:
        return iter(self.transforms)

    def __len__(self) -> int:
        return len(self.transforms)
