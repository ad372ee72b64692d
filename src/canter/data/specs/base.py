"""What all specs share."""

import copy
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeAlias

import torch
from tensordict import NonTensorData
from torch import Tensor

Shape: TypeAlias = int | Sequence[int]
Device: TypeAlias = torch.device | str | int | None
MAX_VALUES = 1_000_000


def as_size(shape: Shape | None) -> torch.Size:
    if shape is None:
        return torch.Size()
    size = torch.Size([shape] if isinstance(shape, int) else [int(n) for n in shape])
    if any(n < 0 for n in size):
        raise ValueError(f"a shape cannot have a negative size, got {list(size)}")
    return size


def combinations(counts: Sequence[int]) -> Tensor:
    """Every way to pick one option of each choice, [ways, choices], the last fastest."""
    if (ways := math.prod(counts)) > MAX_VALUES:
        raise ValueError(f"the spec has too many values to list; the limit is {MAX_VALUES:,}")
    if not counts:
        return torch.empty(1, 0, dtype=torch.int64)
    return torch.stack(torch.unravel_index(torch.arange(ways), counts), -1)


def as_device(device: Device) -> torch.device | None:
    return None if device is None else torch.device(device)


class TensorSpec:
    """The shape, dtype and range of one entry. `shape` includes the env's batch dimensions."""

    _event_dims = 0  # trailing dimensions that belong to one value and cannot be indexed
    _per_element: tuple[str, ...] = ()  # tensor attributes that have the spec's shape in front
    _fields: tuple[str, ...] = ()  # what else tells two specs of a class apart

    def __init__(self, shape: Shape | None, device: Device, dtype: Any) -> None:
        self.shape = as_size(shape)
        self.device = as_device(device)
        self.dtype = dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def rand(self, shape: Shape = ()) -> Any:
        """A random value from torch's global generator, with `shape` in front."""
        raise NotImplementedError

    def sample(self, shape: Shape = ()) -> Any:
        return self.rand(shape)

    def zero(self, shape: Shape = ()) -> Any:
        """Zeros of the right shape and dtype, with `shape` in front."""
        return torch.zeros(as_size(shape) + self.shape, dtype=self.dtype, device=self.device)

    def zeros(self, shape: Shape = ()) -> Any:
        return self.zero(shape)

    def enumerate(self, use_mask: bool = False) -> Any:
        """Every value of a discrete spec, along a new first dimension.

        With `use_mask`, only the legal ones. Beyond a million values it is refused.
        """
        raise TypeError(f"{self} has no finite list of values")

    def is_in(self, val: object) -> bool:
        """Whether `val` has this dtype, ends in this shape and lies in this range."""
        return self._problem(val) is None

    def __contains__(self, val: object) -> bool:
        return self.is_in(val)

    def assert_is_in(self, value: object) -> None:
        if (problem := self._problem(value)) is not None:
            raise AssertionError(f"the value {problem}; its spec is {self}")

    def project(self, val: Any) -> Any:
        """The nearest value that is in the spec."""
        return val

    def encode(self, val: Any) -> Any:
        """Turn a simulator's value into a tensor of this spec."""
        out = torch.as_tensor(val).to(self.device, self.dtype, copy=True)
        return out.reshape(self.shape) if out.numel() == self.shape.numel() else out

    def clone(self) -> Self:
        return copy.deepcopy(self)

    def to(self, dest: Device | torch.dtype) -> Self:
        """A copy on another device, or with another dtype."""
        out = self.clone()
        if isinstance(dest, torch.dtype):
            out.dtype = dest
        elif dest is not None:
            out.device = torch.device(dest)
            for name, value in vars(out).items():
                if isinstance(value, Tensor):
                    setattr(out, name, value.to(out.device))
        return out

    def expand(self, *shape: Shape) -> Self:
        """A copy of the given full shape, which must end in this spec's."""
        size = torch.Size([n for part in shape for n in as_size(part)])
        tail = size[len(size) - self.ndim :]
        if len(size) < self.ndim or any(
            a not in (1, b) for a, b in zip(self.shape, tail, strict=True)
        ):
            raise ValueError(f"cannot expand a spec of shape {list(self.shape)} to {list(size)}")
        return self._map(lambda x: x.expand(size + x.shape[self.ndim :]))

    def unsqueeze(self, dim: int) -> Self:
        dim = dim if dim >= 0 else dim + self.ndim + 1
        return self._map(lambda x: x.unsqueeze(dim))

    def squeeze(self, dim: int | None = None) -> Self:
        """Without dimension `dim` if its size is 1, or without all such."""
        dims = range(self.ndim - self._event_dims) if dim is None else [self._dim(dim)]
        return self._map(lambda x: x.squeeze(tuple(dims)))

    def reshape(self, *shape: Shape) -> Self:
        wanted = [n for part in shape for n in ([part] if isinstance(part, int) else part)]
        size = torch.empty(()).expand(self.shape).reshape(wanted).shape
        return self._map(lambda x: x.reshape(size + x.shape[self.ndim :]))

    def view(self, *shape: Shape) -> Self:
        return self.reshape(*shape)

    def flatten(self, start_dim: int, end_dim: int) -> Self:
        return self._map(lambda x: x.flatten(self._dim(start_dim), self._dim(end_dim)))

    def unbind(self, dim: int = 0) -> tuple[Self, ...]:
        dim = self._dim(dim)
        if dim >= self.ndim - self._event_dims:
            raise ValueError(f"the last dimension of {self} is part of its values")
        picks = (functools.partial(torch.select, dim=dim, index=i) for i in range(self.shape[dim]))
        return tuple(map(self._map, picks))

    def _dim(self, dim: int) -> int:
        if not -self.ndim <= dim < self.ndim:
            raise IndexError(f"a spec of shape {list(self.shape)} has no dimension {dim}")
        return dim % self.ndim

    def __getitem__(self, index: Any) -> Any:
        return self._map(lambda x: x[index])

    def _map(self, reshape: Callable[[Tensor], Tensor]) -> Self:
        """A copy whose leading dimensions are rearranged as `reshape` does a tensor's."""
        out = copy.copy(self)
        out.shape = reshape(torch.empty(()).expand(self.shape)).shape
        if self._event_dims and out.shape[-self._event_dims :] != self.shape[-self._event_dims :]:
            raise ValueError(f"the last dimension of {self} is part of its values")
        for name in self._per_element:
            if (value := getattr(self, name)) is not None:
                setattr(out, name, reshape(value).clone())
        return out

    def _problem(self, val: object) -> str | None:
        """Why `val` is not in the spec, as the end of a sentence."""
        if not isinstance(val, Tensor):
            return f"is a {type(val).__name__}, not a tensor"
        if val.ndim < self.ndim or val.shape[val.ndim - self.ndim :] != self.shape:
            return f"has shape {list(val.shape)}, not {list(self.shape)}"
        if val.dtype != self.dtype:
            return f"has dtype {val.dtype}, not {self.dtype}"
        return None if bool(self._holds(val).all()) else "is out of range"

    def _holds(self, val: Tensor) -> Tensor:
        return ~val.isnan()

    def __eq__(self, other: object) -> bool:
        names = ("shape", "dtype", "device", *self._fields)
        return type(other) is type(self) and all(
            _same(getattr(self, name), getattr(other, name)) for name in names
        )

    def __repr__(self) -> str:
        fields = "".join(f"{name}={_brief(getattr(self, name))}, " for name in self._fields)
        device = "" if self.device is None else f", device={self.device}"
        return (
            f"{type(self).__name__}({fields}shape={list(self.shape)}, dtype={self.dtype}{device})"
        )


def _same(a: object, b: Any) -> bool:
    return torch.equal(a, b) if isinstance(a, Tensor) else bool(a == b)


def _brief(value: object) -> str:
    if not isinstance(value, Tensor):
        return str(value)
    distinct = value.unique().tolist() or [0]
    return f"{distinct[0]:g}" + (f"..{distinct[-1]:g}" if len(distinct) > 1 else "")


class NonTensor(TensorSpec):
    """Any Python object, such as a string: one for each env.

    >>> from canter.data import NonTensor
    >>> NonTensor(shape=(), example_data="go left").rand().data
    'go left'
    """

    def __init__(
        self,
        shape: Shape = (1,),
        device: Device = None,
        dtype: None = None,
        example_data: object = None,
    ) -> None:
        super().__init__(shape, device, dtype)
        self.example_data = example_data

    def zero(self, shape: Shape = ()) -> Any:
        return NonTensorData(self.example_data, batch_size=as_size(shape) + self.shape)

    rand = zero

    def encode(self, val: object) -> Any:
        return val

    def _problem(self, val: object) -> str | None:
        return "is a tensor" if isinstance(val, Tensor) else None
