"""Transforms that bring entries to a common scale."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from canter._errors import UsageError
from canter._keys import Key, Leaves, as_path, leaves
from canter._trees import Saved
from canter.data import Unbounded
from canter.data._moments import RunningMoments
from canter.data.specs import TensorSpec
from canter.envs.transforms._rewrite import Rewrite, mapped_spec
from canter.envs.transforms.base import Keys
from canter.envs.transforms.values import affine, as_float


def _floats(spec: TensorSpec) -> TensorSpec:
    return Unbounded(spec.shape, spec.device, spec.dtype if spec.dtype.is_floating_point else None)


class ObservationNorm(Rewrite):
    """`value * scale + loc`, or `(value - loc) / scale` with `standard_normal`.

    Without `loc` and `scale`, call `init_stats` or load a state dict before stepping.

    >>> from canter.envs import GymEnv, ObservationNorm, TransformedEnv
    >>> env = TransformedEnv(GymEnv("Pendulum-v1"), ObservationNorm(in_keys=["observation"]))
    >>> env.transform.init_stats(1000)
    >>> env.transform.scale.shape
    torch.Size([3])
    """

    loc: Tensor
    scale: Tensor

    def __init__(
        self,
        loc: float | Tensor | None = None,
        scale: float | Tensor | None = None,
        in_keys: Keys = None,
        out_keys: Keys = None,
        in_keys_inv: Keys = None,
        out_keys_inv: Keys = None,
        standard_normal: bool = False,
        eps: float = 1e-6,
    ) -> None:
        if in_keys is None and in_keys_inv is None:
            in_keys = ["observation"]
        super().__init__(in_keys, out_keys, in_keys_inv, out_keys_inv)
        if (loc is None) != (scale is None):
            raise ValueError("ObservationNorm takes both loc and scale, or neither")
        self.standard_normal, self.eps = standard_normal, eps
        self.register_buffer("loc", torch.empty(0) if loc is None else as_float(loc))
        self.register_buffer("scale", torch.empty(0) if scale is None else as_float(scale))
        self.scale.masked_fill_(self.scale.abs() < eps, eps)

    @property
    def initialized(self) -> bool:
        return self.loc.numel() > 0

    @torch.no_grad()
    def init_stats(
        self,
        num_iter: int,
        reduce_dim: int | Sequence[int] = 0,
        cat_dim: int | None = None,
        key: Key | None = None,
        keep_dims: Sequence[int] | None = None,
    ) -> None:
        """Set `loc` and `scale` from about `num_iter` frames of random actions.

        The statistics are over the dimensions `reduce_dim` of a rollout, which must include time.
        Those in `keep_dims` stay, with size 1. `cat_dim` has no effect.
        """
        if self.parent is None:
            raise UsageError("init_stats needs the transform to be in a TransformedEnv")
        if self.initialized:
            raise UsageError("this ObservationNorm already has its loc and scale")
        if key is None and len(self.in_keys) != 1:
            raise UsageError(f"say with key= which of {self.in_keys} to take the statistics of")
        time = len(self.parent.batch_size)
        steps = max(2, -(-num_iter // self.parent.batch_size.numel()))
        data = self.parent.rollout(steps, break_when_any_done=False)
        data = data.get(self.in_keys[0] if key is None else key)
        dims = {
            d % data.ndim for d in ([reduce_dim] if isinstance(reduce_dim, int) else reduce_dim)
        }
        if time not in dims:
            raise UsageError(f"reduce_dim must include time, which is dimension {time} here")
        dropped = tuple(dims - {d % data.ndim for d in keep_dims or ()})
        std, mean = (
            x.squeeze(dropped) for x in torch.std_mean(as_float(data), tuple(dims), keepdim=True)
        )
        std = std.clamp(min=self.eps)
        self.loc, self.scale = (mean, std) if self.standard_normal else (-mean / std, 1 / std)

    def _apply_transform(self, obs: Tensor) -> Tensor:
        return self._affine(obs, self.standard_normal)

    def _inv_apply_transform(self, state: Tensor) -> Tensor:
        return self._affine(state, not self.standard_normal)

    def _affine(self, value: Tensor, divide: bool) -> Tensor:
        if not self.initialized:
            raise UsageError("ObservationNorm has no loc and scale yet: call its init_stats first")
        return affine(value, self.loc, self.scale, divide=divide)

    def _spec_of(self, spec: TensorSpec) -> TensorSpec:
        return _floats(spec)  # without bounds, which loading other statistics would falsify

    def _outer_spec_of(self, spec: TensorSpec) -> TensorSpec:
        return mapped_spec(spec, self._apply_transform) if self.initialized else _floats(spec)

    def _load_from_state_dict(self, state: Saved, prefix: str, *args: object) -> None:
        for name in ("loc", "scale"):
            if not getattr(self, name).numel() and prefix + name in state:
                setattr(self, name, state[prefix + name].to(self.loc.device, copy=True))
        super()._load_from_state_dict(state, prefix, *args)


class VecNorm(Rewrite):
    """Normalises entries by running statistics, which all the envs of a batch share.

    It takes `"observation"` and `"reward"` by default. Each step multiplies the weight of older
    data by `decay`, and `eps` is the least variance. `env.eval()` or `freeze()` stops the updates.

    >>> from canter.envs import GymEnv, TransformedEnv, VecNorm
    >>> env = TransformedEnv(GymEnv("Pendulum-v1"), VecNorm(["observation"]))
    >>> _ = env.rollout(10)
    >>> env.transform.loc["observation"].shape
    torch.Size([3])
    """

    def __init__(
        self,
        in_keys: Keys = None,
        out_keys: Keys = None,
        *,
        decay: float = 0.9999,
        eps: float = 1e-4,
    ) -> None:
        super().__init__(["observation", "reward"] if in_keys is None else in_keys, out_keys)
        if not 0 < decay <= 1 or eps <= 0:
            raise ValueError(f"decay must lie in (0, 1] and eps above 0, got {decay} and {eps}")
        self.decay, self.eps, self.frozen = decay, eps, False
        self.moments: Any = nn.ModuleList()

    @property
    def loc(self) -> dict[Key, Tensor]:
        """The mean of each of `in_keys`."""
        return {key: m.mean for key, m in zip(self.in_keys, self.moments, strict=True)}

    @property
    def scale(self) -> dict[Key, Tensor]:
        """The standard deviation of each of `in_keys`."""
        return {key: m.std(self.eps) for key, m in zip(self.in_keys, self.moments, strict=True)}

    def freeze(self) -> Self:
        self.frozen = True
        return self

    def unfreeze(self) -> Self:
        self.frozen = False
        return self

    def _attach(self) -> None:
        super()._attach()
        layout = self.parent._step_layout
        specs = layout.observations | layout.rewards
        if not self.moments:
            self._allocate(
                [specs[as_path(k)].shape[len(layout.batch_size) :] for k in self.in_keys]
            )

    def _allocate(self, shapes: Sequence[torch.Size]) -> None:
        self.moments.extend(RunningMoments(shape, self.decay) for shape in shapes)

    def _outputs(self, entries: Leaves, rows: Tensor | None, reset: bool) -> Leaves:
        if self.training and not self.frozen:
            for (source, _), moments in zip(self._pairs, self.moments, strict=True):
                if source in entries:
                    moments.update(entries[source], rows)
        return self._normalized(entries)

    def _normalized(self, entries: Leaves) -> Leaves:
        return {
            target: moments.normalize(entries[source], self.eps)
            for (source, target), moments in zip(self._pairs, self.moments, strict=True)
            if source in entries
        }

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Normalise stored data. The statistics do not move."""
        if not self.moments:
            raise UsageError("VecNorm has no statistics: put it in an env, or load a state dict")
        self._require(self.in_keys, leaves(tensordict), "an entry")
        return self._rewritten(tensordict, self._normalized(leaves(tensordict)))

    def _spec_of(self, spec: TensorSpec) -> TensorSpec:
        return _floats(spec)

    def _load_from_state_dict(self, state: Saved, prefix: str, *args: object) -> None:
        names = [f"{prefix}moments.{i}.mean" for i in range(len(self.in_keys))]
        if not self.moments and all(name in state for name in names):
            self._allocate([state[name].shape for name in names])
        super()._load_from_state_dict(state, prefix, *args)
