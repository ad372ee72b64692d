"""Transforms that change each number on its own."""

from collections.abc import Callable

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from canter._keys import as_key, as_path, leaves
from canter.data import Bounded, Unbounded
from canter.data.specs import TensorSpec
from canter.data.specs.numeric import FAR, rounded_inward
from canter.envs._frame import Arrays, Rows, widen
from canter.envs.transforms._rewrite import Rewrite, mapped_spec
from canter.envs.transforms.base import Keys, paired


class _OnRewards(Rewrite):
    """Without `in_keys`, it applies to every reward of the env."""

    def __init__(self, in_keys: Keys, out_keys: Keys, *inverse: Keys) -> None:
        self._every_reward = in_keys is None and out_keys is None and not any(inverse)
        default = [] if any(inverse) else ["reward"]
        super().__init__(default if in_keys is None else in_keys, out_keys, *inverse)

    def _attach(self) -> None:
        if self._every_reward:
            self.in_keys, self.out_keys = paired(self.parent.reward_keys, None)
        super()._attach()


class RewardScaling(_OnRewards):
    """`reward * scale + loc`, or `(reward - loc) / scale` with `standard_normal`.

    >>> import torch
    >>> from tensordict import TensorDict
    >>> from canter.envs import RewardScaling
    >>> RewardScaling(1, 10)(TensorDict(reward=torch.ones(1)))["reward"]
    tensor([11.])
    """

    loc: Tensor
    scale: Tensor

    def __init__(
        self,
        loc: float | Tensor,
        scale: float | Tensor,
        in_keys: Keys = None,
        out_keys: Keys = None,
        standard_normal: bool = False,
    ) -> None:
        super().__init__(in_keys, out_keys)
        self.standard_normal = standard_normal
        self.register_buffer("loc", as_float(loc))
        self.register_buffer("scale", as_float(scale))
        if standard_normal and (self.scale == 0).any():
            raise ValueError("RewardScaling cannot divide by a scale of 0")

    def _apply_transform(self, obs: Tensor) -> Tensor:
        return affine(obs, self.loc, self.scale, divide=self.standard_normal)


def as_float(value: object) -> Tensor:
    """Floats of the default dtype, unless `value` has its own, or is too large for that one."""
    tensor = torch.as_tensor(value).clone()
    if tensor.is_floating_point() and hasattr(value, "dtype"):
        return tensor
    tensor = tensor.to(torch.get_default_dtype())
    return torch.as_tensor(value, dtype=torch.float64) if (tensor.abs() > FAR).any() else tensor


def affine(value: Tensor, loc: Tensor, scale: Tensor, *, divide: bool) -> Tensor:
    dtype = value.dtype if value.is_floating_point() else torch.get_default_dtype()
    if not value.is_floating_point():
        value = value.to(loc.dtype)
    return ((value - loc) / scale if divide else value * scale + loc).to(dtype)


class ClipTransform(_OnRewards):
    """Clamps entries to `[low, high]`. With `in_keys_inv` it clamps actions on their way in.

    >>> import torch
    >>> from tensordict import TensorDict
    >>> from canter.envs import ClipTransform
    >>> ClipTransform(["x"], high=1)(TensorDict(x=torch.tensor([-5.0, 5.0])))["x"]
    tensor([-5.,  1.])
    """

    def __init__(
        self,
        in_keys: Keys = None,
        out_keys: Keys = None,
        in_keys_inv: Keys = None,
        out_keys_inv: Keys = None,
        *,
        low: float | Tensor | None = None,
        high: float | Tensor | None = None,
    ) -> None:
        super().__init__(in_keys, out_keys, in_keys_inv, out_keys_inv)
        if low is None and high is None:
            raise ValueError(f"{type(self).__name__} needs a lower bound, an upper one, or both")
        self.low: Tensor | None
        self.high: Tensor | None
        self.register_buffer("low", None if low is None else torch.as_tensor(low))
        self.register_buffer("high", None if high is None else torch.as_tensor(high))
        if self.low is not None and self.high is not None and not (self.low <= self.high).all():
            raise ValueError(f"the lower bound {low} is above the upper bound {high}")
        self._given = {"low": low, "high": high}

    def _attach(self) -> None:
        layout = self.parent._step_layout
        specs = layout.observations | layout.rewards | layout.actions
        own = [specs.get(as_path(key)) for key in (*self.in_keys, *self.in_keys_inv)]
        if any(spec is not None and spec.dtype == torch.float64 for spec in own):
            for name, bound in self._given.items():  # as float32, 0.1 is above 0.1
                if bound is not None:
                    setattr(self, name, torch.as_tensor(bound, dtype=torch.float64))
        super()._attach()

    def _apply_transform(self, obs: Tensor) -> Tensor:
        if obs.is_floating_point():
            return obs.clamp(self.low, self.high).to(obs.dtype)
        # In the entry's own dtype a bound could wrap around, and in a float the entry would round.
        low = None if self.low is None else _whole(self.low.ceil())
        high = None if self.high is None else _whole(self.high.floor())
        return obs.long().clamp(low, high).to(obs.dtype)

    _inv_apply_transform = _apply_transform  # type: ignore[assignment]

    def _outer_spec_of(self, spec: TensorSpec) -> TensorSpec:
        return self._spec_of(spec)


def _whole(bound: Tensor) -> Tensor:
    return (bound.clamp(-(2**62), 2**62) if bound.is_floating_point() else bound).long()


class RewardClipping(ClipTransform):
    """Clamps rewards to `[clamp_min, clamp_max]`.

    >>> import torch
    >>> from tensordict import TensorDict
    >>> from canter.envs import RewardClipping
    >>> RewardClipping(-1, 1)(TensorDict(reward=torch.tensor([7.0])))["reward"]
    tensor([1.])
    """

    def __init__(
        self,
        clamp_min: float | None = None,
        clamp_max: float | None = None,
        in_keys: Keys = None,
        out_keys: Keys = None,
    ) -> None:
        super().__init__(in_keys, out_keys, low=clamp_min, high=clamp_max)


class SignTransform(_OnRewards):
    """Keeps only the sign of the rewards, or of other entries.

    >>> import torch
    >>> from tensordict import TensorDict
    >>> from canter.envs import SignTransform
    >>> SignTransform()(TensorDict(reward=torch.tensor([-7.0])))["reward"]
    tensor([-1.])
    """

    def __init__(
        self,
        in_keys: Keys = None,
        out_keys: Keys = None,
        in_keys_inv: Keys = None,
        out_keys_inv: Keys = None,
    ) -> None:
        super().__init__(in_keys, out_keys, in_keys_inv, out_keys_inv)

    def _apply_transform(self, obs: Tensor) -> Tensor:
        return obs.sign().where(obs == obs, obs)  # `sign` alone would turn NaN into 0

    _inv_apply_transform = _apply_transform  # type: ignore[assignment]


class DTypeCastTransform(Rewrite):
    """Casts `dtype_in` entries to `dtype_out`, and inputs back. Without keys, it finds them all.

    >>> import torch
    >>> from tensordict import TensorDict
    >>> from canter.envs import DTypeCastTransform
    >>> cast = DTypeCastTransform(torch.uint8, torch.float32)
    >>> cast(TensorDict(x=torch.ones(1, dtype=torch.uint8)))["x"]
    tensor([1.])
    """

    def __init__(
        self,
        dtype_in: torch.dtype,
        dtype_out: torch.dtype,
        in_keys: Keys = None,
        out_keys: Keys = None,
        in_keys_inv: Keys = None,
        out_keys_inv: Keys = None,
    ) -> None:
        super().__init__(in_keys, out_keys, in_keys_inv, out_keys_inv)
        self.dtype_in, self.dtype_out = dtype_in, dtype_out
        self._automatic = in_keys is None and in_keys_inv is None

    def _attach(self) -> None:
        if self._automatic:
            layout = self.parent._step_layout
            outputs, inputs = (
                [as_key(path) for path, spec in specs.items() if spec.dtype == self.dtype_in]
                for specs in (layout.observations | layout.rewards, layout.actions | layout.states)
            )
            self.in_keys, self.out_keys = paired(outputs, None)
            self.in_keys_inv, self.out_keys_inv = paired(inputs, None)
        super()._attach()

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if not self._automatic:
            return super().forward(tensordict)
        found = leaves(tensordict).items()
        cast = {
            p: x.to(self.dtype_out) for p, x in found if getattr(x, "dtype", 0) == self.dtype_in
        }
        return self._rewritten(tensordict, cast)

    def _apply_transform(self, obs: Tensor) -> Tensor:
        return obs.to(self.dtype_out)

    def _inv_apply_transform(self, state: Tensor) -> Tensor:
        return state.to(self.dtype_in)

    def _spec_of(self, spec: TensorSpec) -> TensorSpec:
        if isinstance(spec, Unbounded):
            return spec.to(self.dtype_out)
        return mapped_spec(spec, self._apply_transform)

    def _outer_spec_of(self, spec: TensorSpec) -> TensorSpec:
        return self._spec_of(spec) if isinstance(spec, Bounded) else spec.to(self.dtype_out)


class DoubleToFloat(DTypeCastTransform):
    """Casts float64 entries to float32, and inputs back. Without keys, it finds them all.

    >>> import torch
    >>> from tensordict import TensorDict
    >>> from canter.envs import DoubleToFloat
    >>> DoubleToFloat()(TensorDict(x=torch.ones(1, dtype=torch.float64)))["x"].dtype
    torch.float32
    """

    def __init__(
        self,
        in_keys: Keys = None,
        out_keys: Keys = None,
        in_keys_inv: Keys = None,
        out_keys_inv: Keys = None,
    ) -> None:
        super().__init__(torch.float64, torch.float32, in_keys, out_keys, in_keys_inv, out_keys_inv)

    def _outer_spec_of(self, spec: TensorSpec) -> TensorSpec:
        if not isinstance(spec, Bounded):
            return mapped_spec(spec, Tensor.float)
        low, high = rounded_inward(spec.low, spec.high, torch.float32)
        return mapped_spec(Bounded(low, high, device=spec.device, dtype=low.dtype), Tensor.float)

    def _array_outputs(self, source: Arrays, target: Arrays, reset: bool) -> Callable[[Rows], None]:
        pairs = [(source[a], target[b]) for a, b in self._pairs if a in source]

        def write(rows: Rows) -> None:
            for double, single in pairs:
                if rows is None:
                    single[...] = double
                else:
                    np.copyto(single, double, where=widen(rows, single))

        return write
