"""Transforms that reshape and join entries."""

from collections.abc import Sequence
from typing import Literal

import torch
from tensordict import TensorDictBase
from torch import Tensor

from canter._errors import UsageError
from canter._keys import Key, Leaves, align, as_keys, as_path, leaves, show
from canter._trees import Saved
from canter.data import Bounded, Composite, Unbounded
from canter.data.specs import TensorSpec
from canter.envs._layout import LOST
from canter.envs._masks import mask_paths
from canter.envs.transforms._frames import stack_stored
from canter.envs.transforms._rewrite import Rewrite, bounds, mapped_spec
from canter.envs.transforms.base import Keys


def _from_the_end(who: str, *dims: int) -> None:
    if any(dim >= 0 for dim in dims):
        raise ValueError(f"{who} counts dimensions from the end, so that any batch shape works")


class FlattenObservation(Rewrite):
    """Merges the dimensions from `first_dim` to `last_dim`, of `"pixels"` by default.

    >>> import torch
    >>> from tensordict import TensorDict
    >>> from canter.envs import FlattenObservation
    >>> FlattenObservation(-3, -1)(TensorDict(pixels=torch.zeros(3, 4, 4)))["pixels"].shape
    torch.Size([48])
    """

    def __init__(
        self, first_dim: int, last_dim: int, in_keys: Keys = None, out_keys: Keys = None
    ) -> None:
        super().__init__(["pixels"] if in_keys is None else in_keys, out_keys)
        _from_the_end("FlattenObservation", first_dim, last_dim)
        self.first_dim, self.last_dim = first_dim, last_dim

    def _apply_transform(self, obs: Tensor) -> Tensor:
        return obs.flatten(self.first_dim, self.last_dim)


class UnsqueezeTransform(Rewrite):
    """Inserts a dimension of 1, and takes it out of `in_keys_inv` on their way in.

    >>> import torch
    >>> from tensordict import TensorDict
    >>> from canter.envs import UnsqueezeTransform
    >>> UnsqueezeTransform(-2, in_keys=["x"])(TensorDict(x=torch.zeros(3)))["x"].shape
    torch.Size([1, 3])
    """

    def __init__(
        self,
        dim: int,
        *,
        in_keys: Keys = None,
        out_keys: Keys = None,
        in_keys_inv: Keys = None,
        out_keys_inv: Keys = None,
    ) -> None:
        if in_keys is None and in_keys_inv is None:
            raise ValueError(f"{type(self).__name__} needs in_keys or in_keys_inv")
        super().__init__(in_keys, out_keys, in_keys_inv, out_keys_inv)
        _from_the_end(type(self).__name__, dim)
        self.dim = dim

    def _apply_transform(self, obs: Tensor) -> Tensor:
        return obs.unsqueeze(self.dim)

    def _inv_apply_transform(self, state: Tensor) -> Tensor:
        return state.squeeze(self.dim)

    def _spec_of(self, spec: TensorSpec) -> TensorSpec:
        return spec.unsqueeze(self.dim) if -self.dim > spec._event_dims else super()._spec_of(spec)

    _outer_spec_of = _spec_of


class SqueezeTransform(UnsqueezeTransform):
    """Takes out a dimension of 1, and inserts it in `in_keys_inv` on their way in.

    >>> import torch
    >>> from tensordict import TensorDict
    >>> from canter.envs import SqueezeTransform
    >>> SqueezeTransform(-2, in_keys=["x"])(TensorDict(x=torch.zeros(1, 3)))["x"].shape
    torch.Size([3])
    """

    def _apply_transform(self, obs: Tensor) -> Tensor:
        if obs.shape[self.dim] != 1:
            raise UsageError(f"cannot squeeze dimension {self.dim} of the shape {list(obs.shape)}")
        return obs.squeeze(self.dim)

    def _inv_apply_transform(self, state: Tensor) -> Tensor:
        return state.unsqueeze(self.dim)

    def _spec_of(self, spec: TensorSpec) -> TensorSpec:
        self._apply_transform(spec.zero())
        return (
            spec.squeeze(self.dim) if -self.dim > spec._event_dims else Rewrite._spec_of(self, spec)
        )

    _outer_spec_of = _spec_of


class PermuteTransform(Rewrite):
    """Reorders the last `len(dims)` dimensions, and restores those of `in_keys_inv`.

    >>> import torch
    >>> from tensordict import TensorDict
    >>> from canter.envs import PermuteTransform
    >>> PermuteTransform((-1, -3, -2), ["x"])(TensorDict(x=torch.zeros(8, 6, 3)))["x"].shape
    torch.Size([3, 8, 6])
    """

    def __init__(
        self,
        dims: Sequence[int],
        in_keys: Keys = None,
        out_keys: Keys = None,
        in_keys_inv: Keys = None,
        out_keys_inv: Keys = None,
    ) -> None:
        if in_keys is None and in_keys_inv is None:
            raise ValueError("PermuteTransform needs in_keys or in_keys_inv")
        super().__init__(in_keys, out_keys, in_keys_inv, out_keys_inv)
        _from_the_end("PermuteTransform", *dims)
        self.dims, self._places = tuple(dims), tuple(range(-len(dims), 0))
        if tuple(sorted(dims)) != self._places:
            raise ValueError(f"dims must list each of {self._places} once, got {self.dims}")

    def _apply_transform(self, obs: Tensor) -> Tensor:
        return obs.movedim(self.dims, self._places)

    def _inv_apply_transform(self, state: Tensor) -> Tensor:
        return state.movedim(self._places, self.dims)

    def _outer_spec_of(self, spec: TensorSpec) -> TensorSpec:
        return self._spec_of(spec)


class CatTensors(Rewrite):
    """Joins entries into one, in the order of their names unless `sort` is False.

    Without `in_keys` it takes every observation that is not a mask or read back by the env.
    `unsqueeze_if_oor` gives entries that lack dimension `dim` one of size 1.

    >>> import torch
    >>> from tensordict import TensorDict
    >>> from canter.envs import CatTensors
    >>> CatTensors(["b", "a"], "x")(TensorDict(a=torch.zeros(1), b=torch.ones(2))).to_dict()
    {'x': tensor([0., 1., 1.])}
    """

    def __init__(
        self,
        in_keys: Keys = None,
        out_key: Key = "observation_vector",
        dim: int = -1,
        *,
        del_keys: bool = True,
        unsqueeze_if_oor: bool = False,
        sort: bool = True,
    ) -> None:
        super().__init__()
        _from_the_end("CatTensors", dim)
        self.dim, self.del_keys, self.sort = dim, del_keys, sort
        self.unsqueeze_if_oor = unsqueeze_if_oor
        self.out_keys, self._automatic = as_keys(out_key), in_keys is None
        self._choose(as_keys(in_keys))

    def _choose(self, keys: list[Key]) -> None:
        self.in_keys = sorted(keys, key=as_path) if self.sort else keys
        self._sources = [as_path(key) for key in self.in_keys]
        self._removed = self._sources if self.del_keys else []

    def _pair_keys(self) -> None:
        self._pairs, self._pairs_inv = [], []

    def _attach(self) -> None:
        layout = self.parent._step_layout
        if self._automatic:
            kept = {LOST, *layout.states, *mask_paths(self.parent._action_masks)}
            self._choose(as_keys([path for path in layout.observations if path not in kept]))
        self._require(self.in_keys, layout.observations, "an observation")
        super()._attach()

    def _joined(self, parts: list[Tensor], batch_dims: int) -> Tensor:
        if self.unsqueeze_if_oor:
            parts = [x.unsqueeze(self.dim) if x.ndim - batch_dims < -self.dim else x for x in parts]
        if any(x.ndim - batch_dims < -self.dim for x in parts):
            raise UsageError(
                f"one of {self.in_keys} has no dimension {self.dim} of its own: "
                "give CatTensors unsqueeze_if_oor=True"
            )
        return torch.cat(parts, self.dim)

    def _outputs(self, entries: Leaves, rows: Tensor | None, reset: bool) -> Leaves:
        parts = [entries[path] for path in self._sources]
        layout = self.parent._step_layout
        own_dims = layout.observations[self._sources[0]].ndim - len(layout.batch_size)
        return {as_path(self.out_keys[0]): self._joined(parts, parts[0].ndim - own_dims)}

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if not self.in_keys:
            raise UsageError("outside an env, CatTensors needs in_keys")
        joined = self._joined([tensordict[key] for key in self.in_keys], tensordict.ndim)
        return self._rewritten(tensordict, {as_path(self.out_keys[0]): joined})

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        specs, ndim = [observation_spec[path] for path in self._sources], observation_spec.ndim
        like = self._joined([spec.zero() for spec in specs], ndim)
        limits = [limit for spec in specs if (limit := bounds(spec)) is not None]
        out: TensorSpec = Unbounded(like.shape, observation_spec.device, like.dtype)
        if len(limits) == len(specs):
            low, high = (self._joined(list(side), ndim) for side in zip(*limits, strict=True))
            out = Bounded(low, high, like.shape, observation_spec.device, like.dtype)
        return super().transform_observation_spec(observation_spec).set(self.out_keys[0], out)


class CatFrames(Rewrite):
    """Joins the last `N` values of `"pixels"`, or of `in_keys`, along `dim`, oldest first.

    An episode starts with copies of its first value, or with `padding_value` if `padding` is
    "constant".

    In a buffer it stacks the frames of sampled sequences; list the keys under `"next"` too. A step
    whose older frames lie before its sequence is padded, and `("collector", "mask")` leaves it out
    of losses. A `"step_count"` in the data shows which sequences start with their episodes.

    >>> from canter.envs import CatFrames, GymEnv
    >>> env = GymEnv("CartPole-v1").append_transform(CatFrames(3, -1, in_keys=["observation"]))
    >>> env.reset()["observation"].shape
    torch.Size([12])
    """

    def __init__(
        self,
        N: int,
        dim: int,
        in_keys: Keys = None,
        out_keys: Keys = None,
        padding: Literal["same", "constant"] = "same",
        padding_value: float = 0,
    ) -> None:
        super().__init__(["pixels"] if in_keys is None else in_keys, out_keys)
        _from_the_end("CatFrames", dim)
        if N < 1 or padding not in ("same", "constant"):
            raise ValueError('CatFrames needs N of at least 1, and padding "same" or "constant"')
        self.N, self.dim, self.padding, self.padding_value = N, dim, padding, padding_value

    def _attach(self) -> None:
        layout = self.parent._step_layout
        self._require(self.in_keys, layout.observations, "an observation")
        super()._attach()
        for index, (source, _) in enumerate(self._pairs):
            spec = layout.observations[source]
            if spec.ndim - len(layout.batch_size) < -self.dim:
                raise UsageError(f"{show(source)} has no dimension {self.dim} to join frames along")
            stack, name = self._repeated(spec.zero()), f"stack_{index}"
            if name not in self._buffers or getattr(self, name).shape != stack.shape:
                self.register_buffer(name, stack)

    def _repeated(self, frame: Tensor) -> Tensor:
        return torch.cat([frame] * self.N, self.dim)

    def _outputs(self, entries: Leaves, rows: Tensor | None, reset: bool) -> Leaves:
        out: Leaves = {}
        for index, (source, target) in enumerate(self._pairs):
            frame, stack = entries[source], getattr(self, f"stack_{index}")
            size = frame.shape[self.dim]
            # A stateless env may be given a batch.
            if reset and stack.shape[: self.dim] != frame.shape[: self.dim]:
                setattr(self, f"stack_{index}", stack := self._repeated(frame.detach()))
            if reset:
                pad = (
                    frame if self.padding == "same" else torch.full_like(frame, self.padding_value)
                )
                older = [pad] * (self.N - 1)
            else:
                older = [stack.narrow(self.dim, size, size * (self.N - 1))]
            new = torch.cat([*older, frame], self.dim)
            out[target] = new if rows is None else torch.where(align(rows, new), new, stack)
            stack.copy_(out[target].detach())
        return out

    def _spec_of(self, spec: TensorSpec) -> TensorSpec:
        out = mapped_spec(spec, self._repeated)
        if isinstance(out, Bounded) and self.padding == "constant":
            pad = torch.full_like(out.low, self.padding_value)
            out.low, out.high = out.low.minimum(pad), out.high.maximum(pad)
        return out

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        self._require(self.in_keys, leaves(tensordict), "an entry")
        padding = None if self.padding == "same" else self.padding_value
        return stack_stored(tensordict, self._pairs, self.N, self.dim, padding)

    def _load_from_state_dict(self, state: Saved, prefix: str, *args: object) -> None:
        """An env of another batch size, as for evaluation, keeps its own frames."""
        own = {prefix + name: stack for name, stack in self.named_buffers()}
        unfit = {
            k: stack for k, stack in own.items() if k in state and state[k].shape != stack.shape
        }
        super()._load_from_state_dict({**state, **unfit}, prefix, *args)
