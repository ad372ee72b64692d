"""The base of canter's own transforms: written once on flat entries, they serve both paths."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from canter._errors import UsageError, nearest
from canter._keys import Key, Leaves, Path, as_path, leaves, show
from canter.data import Bounded, Composite, NonTensor, Unbounded
from canter.data.specs import Categorical, MultiCategorical, TensorSpec
from canter.envs._frame import Arrays, Rows, Stepper, scratch, widen
from canter.envs._layout import LOST, chosen
from canter.envs._masks import Mask, mask_paths
from canter.envs.transforms.base import Keys, Transform


class Rewrite(Transform):
    """Writes `out_keys` from `in_keys`, and takes away `_removed`.

    By default it maps each value through `_apply_transform`, which must not decrease, so that
    bounds map to bounds.
    """

    _steps_in_place = True

    def __init__(
        self,
        in_keys: Keys = None,
        out_keys: Keys = None,
        in_keys_inv: Keys = None,
        out_keys_inv: Keys = None,
    ) -> None:
        super().__init__(in_keys, out_keys, in_keys_inv, out_keys_inv)
        self._removed: list[Path] = []
        self._pair_keys()

    def _pair_keys(self) -> None:
        self._pairs = self._zipped(self.in_keys, self.out_keys)
        self._pairs_inv = self._zipped(self.in_keys_inv, self.out_keys_inv)

    def _zipped(self, sources: list[Key], targets: list[Key]) -> list[tuple[Path, Path]]:
        if len(sources) != len(targets):
            raise ValueError(f"{type(self).__name__} cannot pair the keys {sources} and {targets}")
        return [(as_path(a), as_path(b)) for a, b in zip(sources, targets, strict=True)]

    def _outputs(self, entries: Leaves, rows: Tensor | None, reset: bool) -> Leaves:
        """The entries to write. Only the state of `rows` may move. A reset has no reward."""
        return {b: self._apply_transform(entries[a]) for a, b in self._pairs if a in entries}

    def _inputs(self, entries: Leaves) -> Leaves:
        """The entries that the env inside reads, from those that were given."""
        return {
            a: self._inv_apply_transform(entries[b]) for a, b in self._pairs_inv if b in entries
        }

    def _spec_of(self, spec: TensorSpec) -> TensorSpec:
        return mapped_spec(spec, self._apply_transform)

    def _outer_spec_of(self, spec: TensorSpec) -> TensorSpec:
        """What the policy may write, for an env that reads `spec`."""
        return spec

    # Specs

    def _attach(self) -> None:
        self._pair_keys()
        layout = self.parent._step_layout
        self._require(
            self.in_keys, layout.observations | layout.rewards, "an observation or reward"
        )
        self._require(
            self.in_keys_inv, layout.actions | layout.states | layout.observations, "an input"
        )
        inverted = {inner for inner, _ in self._pairs_inv}
        for path in (*map(as_path, self.out_keys), *self._removed):
            if path in layout.flags or path == LOST:
                raise UsageError(f"{type(self).__name__} cannot change the flag {show(path)}")
            if path in layout.states and path not in inverted:
                raise UsageError(
                    f"{type(self).__name__} would change or remove {show(path)}, which the env or "
                    "an earlier transform reads back; leave it in place, and write a new key"
                )

    def _require(self, keys: list[Key], known: Leaves, what: str) -> None:
        for path in map(as_path, keys):
            if path not in known:
                raise UsageError(
                    f"{type(self).__name__} needs {show(path)}, which is not {what} of the env"
                    + nearest("/".join(path), ["/".join(p) for p in known])
                )

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        found = observation_spec.leaves()
        for path in self._removed:
            if path in found:
                del observation_spec[path]
        for source, target in self._pairs:
            if source in found:
                observation_spec[target] = self._spec_of(found[source])
        return observation_spec

    def transform_reward_spec(self, reward_spec: Composite) -> Composite:
        return Rewrite.transform_observation_spec(self, reward_spec)

    def transform_action_spec(self, action_spec: Composite) -> Composite:
        for inner, outer in self._pairs_inv:
            if inner in action_spec:
                spec = self._outer_spec_of(action_spec[inner])
                if inner != outer:
                    del action_spec[inner]
                action_spec[outer] = spec
        return action_spec

    def transform_state_spec(self, state_spec: Composite) -> Composite:
        return Rewrite.transform_action_spec(self, state_spec)

    def _masks(self, masks: dict[Path, Mask]) -> dict[Path, Mask]:
        if lost := [path for path in mask_paths(masks) if path in self._removed]:
            raise UsageError(f"{type(self).__name__} would remove the action mask {show(lost[0])}")
        return masks

    # Through TensorDicts

    def _rewritten(self, td: TensorDictBase, outputs: Leaves) -> TensorDictBase:
        if self._removed:
            td = td.exclude(*self._removed, inplace=True)
            td.filter_empty_()
        for path, value in outputs.items():
            td.set(path, value)
        return td

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        return self._rewritten(next_tensordict, self._outputs(leaves(next_tensordict), None, False))

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        self._require(self.in_keys, leaves(tensordict), "an entry")
        return self._call(tensordict)

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        outputs = self._outputs(leaves(next_tensordict), chosen(tensordict, "_step"), False)
        return self._rewritten(next_tensordict, outputs)

    def _reset(
        self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase
    ) -> TensorDictBase:
        outputs = self._outputs(leaves(tensordict_reset), chosen(tensordict, "_reset"), True)
        return self._rewritten(tensordict_reset, outputs)

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        if self._pairs_inv:
            for path, value in self._inputs(leaves(tensordict)).items():
                tensordict.set(path, value)
        return tensordict

    # In place

    def _bind(self, now: Arrays, next: Arrays) -> Stepper:
        layout = self.parent._step_layout
        own = {*map(as_path, self.out_keys), *(inner for inner, _ in self._pairs_inv)}
        # The env inside writes straight into the caller's arrays, except for what we change.
        inner_now, inner_next = (
            {p: outer[p] if p in outer and p not in own else scratch(s) for p, s in specs.items()}
            for outer, specs in (
                (now, layout.carried | layout.actions),
                (next, layout.carried | layout.rewards),
            )
        )
        inner_step, inner_reset = self.parent._bind(inner_now, inner_next)
        only_inverted = own - set(map(as_path, self.out_keys))
        before_step = self._array_inputs(now, inner_now) if self._pairs_inv else None
        after_step = self._array_outputs(inner_next, next, reset=False)
        after_reset = self._array_outputs(inner_now, now, reset=True)
        # Observations that are inverted on the way in still have to come out.
        passed = [p for p in only_inverted if p in layout.carried and p in now]

        def step(rows: Rows) -> None:
            if before_step is not None:
                before_step()
            inner_step(rows)
            after_step(rows)
            for path in passed:
                next[path][...] = inner_next[path]

        def reset(rows: Rows) -> None:
            inner_reset(rows)
            after_reset(rows)
            for path in passed:
                np.copyto(now[path], inner_now[path], where=widen(rows, now[path]))

        return Stepper(step, reset)

    def _array_outputs(self, source: Arrays, target: Arrays, reset: bool) -> Callable[[Rows], None]:
        entries = _views(source)

        def write(rows: Rows) -> None:
            mask = None if rows is None else torch.from_numpy(rows)
            for path, value in self._outputs(entries, mask, reset).items():
                array = target[path]
                np.copyto(array, _array(value), where=widen(rows, array))

        return write

    def _array_inputs(self, source: Arrays, target: Arrays) -> Callable[[], None]:
        entries = _views(source)

        def write() -> None:
            for path, value in self._inputs(entries).items():
                target[path][...] = _array(value)

        return write


def _views(arrays: Arrays) -> Leaves:
    return {p: a if a.dtype == object else torch.from_numpy(a) for p, a in arrays.items()}


def _array(value: Any) -> np.ndarray:
    return value.numpy(force=True) if isinstance(value, Tensor) else value


def bounds(spec: TensorSpec) -> tuple[Tensor, Tensor] | None:
    """The lowest and highest values of a spec, or None if it has no limits."""
    if isinstance(spec, Bounded):
        return spec.low, spec.high
    if isinstance(spec, NonTensor):
        raise UsageError("this transform needs a tensor, but was given a NonTensor entry")
    if isinstance(spec, Unbounded):
        return None
    top = spec.n - 1 if isinstance(spec, Categorical) else 1
    high = spec.nvec - 1 if isinstance(spec, MultiCategorical) else spec.zero().long() + top
    return spec.zero(), high.to(spec.dtype)


def mapped_spec(spec: TensorSpec, function: Callable[[Tensor], Tensor]) -> TensorSpec:
    """The spec of `function`'s results, for a function that is monotonic in each element."""
    limits = bounds(spec)
    if limits is None and spec.dtype.is_floating_point:
        limits = (spec.zero() - torch.inf, spec.zero() + torch.inf)
    a, b = map(function, limits or (spec.zero(), spec.zero()))
    if limits is None or (a.isinf() | a.isnan()).all() & (b.isinf() | b.isnan()).all():
        return Unbounded(a.shape, spec.device, a.dtype)
    if a.is_floating_point() and (a.isnan() | b.isnan()).any():
        return Unbounded(a.shape, spec.device, a.dtype)
    return Bounded(a.minimum(b), a.maximum(b), a.shape, spec.device, a.dtype)
