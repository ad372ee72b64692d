"""What a trace holds: operations on strided views of numbered buffers."""

import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch._ops import OpOverload

from canter._trees import Options

_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class View:
    """Where a tensor's elements lie. Tensors that share memory are views of one buffer."""

    buffer: int
    offset: int  # in elements, as the strides are
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def dense(cls, buffer: int, shape: Sequence[int], dtype: torch.dtype) -> "View":
        strides = tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))
        return cls(buffer, 0, tuple(shape), strides, dtype)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    def span(self) -> tuple[int, int]:
        """Its first byte in the buffer, and the one after its last."""
        reach = [(n - 1) * step for n, step in zip(self.shape, self.strides, strict=True)]
        low, high = sum(x for x in reach if x < 0), sum(x for x in reach if x > 0)
        size = self.dtype.itemsize
        return (self.offset + low) * size, (self.offset + high + 1) * size

    def strided(self, shape: Sequence[int], strides: Sequence[int], skip: int = 0) -> "View":
        return View(self.buffer, self.offset + skip, tuple(shape), tuple(strides), self.dtype)

    def expand(self, shape: Sequence[int]) -> "View":
        own = (step if n > 1 else 0 for n, step in zip(self.shape, self.strides, strict=True))
        return self.strided(shape, (0,) * (len(shape) - len(self.shape)) + tuple(own))

    def permute(self, dims: Sequence[int]) -> "View":
        return self.strided([self.shape[d] for d in dims], [self.strides[d] for d in dims])

    def unsqueeze(self, dim: int) -> "View":
        dim %= len(self.shape) + 1
        shape, strides = self.shape, self.strides
        return self.strided((*shape[:dim], 1, *shape[dim:]), (*strides[:dim], 0, *strides[dim:]))

    def narrow(self, dim: int, start: int, length: int, step: int = 1) -> "View":
        shape, strides = list(self.shape), list(self.strides)
        shape[dim], strides[dim] = length, strides[dim] * step
        return self.strided(shape, strides, start * self.strides[dim])


class Op(NamedTuple):
    """One call of an ATen operation, with views in the place of tensors."""

    func: OpOverload
    args: tuple[Any, ...]
    kwargs: Options
    out: Any
    writes: tuple[View, ...] = ()  # the arguments that it changes in place


class Fill(NamedTuple):
    """Writes a draw into a tensor: by a method of that tensor, or by a function that makes one."""

    func: Callable[..., Tensor]
    in_place: bool
    args: tuple[Any, ...]
    kwargs: Options

    def into(self, blank: Tensor) -> Callable[[], Tensor]:
        if self.in_place:
            return functools.partial(self.func, blank, *self.args, **self.kwargs)
        return lambda: blank.copy_(self.func(*self.args, **self.kwargs))


class Draw(NamedTuple):
    """Noise that depends on no value, and so is drawn before the graph runs."""

    view: View
    device: torch.device
    fill: Fill

    def blank(self) -> Tensor:
        view = self.view
        return torch.empty_strided(view.shape, view.strides, dtype=view.dtype, device=self.device)

    def __call__(self) -> Tensor:
        func, in_place, args, kwargs = self.fill
        return func(self.blank(), *args, **kwargs) if in_place else self.fill.into(self.blank())()


@dataclass
class Trace:
    """A step's operations in order, and the buffers through which it meets the outside."""

    ops: list[Op] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)  # of each buffer, in bytes
    arguments: list[View] = field(default_factory=list)
    captured: list[tuple[View, Tensor]] = field(default_factory=list)  # such as weights; live
    constants: list[tuple[View, Tensor]] = field(default_factory=list)  # made by `torch.tensor`
    draws: list[Draw] = field(default_factory=list)  # in the order of eager code
    outputs: dict[Hashable, View] = field(default_factory=dict)
    written: set[int] = field(default_factory=set)  # buffers that are changed in place
    errors: dict[str, Exception] = field(default_factory=dict)  # of its assertions, by message
    generators: list[torch.Generator] = field(default_factory=list)  # those that draws name
    devices: set[torch.device] = field(default_factory=set)
    unhoisted: bool = False  # whether it draws random numbers that depend on values

    @functools.cached_property
    def fresh_bytes(self) -> int:
        """Of the noise and the outputs of one call."""
        return sum(x.nbytes for x in (*self.outputs.values(), *(draw.view for draw in self.draws)))

    def same_as(self, other: "Trace") -> bool:
        """Whether both compute the same from the same memory."""
        return (
            len(self.ops) == len(other.ops)
            # NaN equals nothing, but its text does.
            and all(
                a == b or _text(a) == _text(b) for a, b in zip(self.ops, other.ops, strict=True)
            )
            and self._sources() == other._sources()
        )

    def form(self) -> Hashable:
        """Equal for traces that do the same to their buffers, whatever memory those are."""
        errors = tuple((text, repr(error)) for text, error in self.errors.items())
        return tuple(map(_text, self.ops)), tuple(self.sizes), errors

    def _sources(self) -> tuple[object, ...]:
        return (
            self.outputs,
            {view.buffer: x.untyped_storage().data_ptr() for view, x in self.captured},
            [bytes_of(x) for _, x in self.constants],
            [(draw.view, draw.fill.func, draw.fill.args) for draw in self.draws],
            [generator._cdata for generator in self.generators],  # type: ignore[attr-defined]
        )


def _text(op: Op) -> str:
    return repr(mapped(op, torch.Generator, lambda generator: None))


def bytes_of(tensor: Tensor) -> bytes:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()


def mapped(tree: object, kind: type[_T], function: Callable[[_T], object]) -> Any:
    """An operation's arguments or results, with `function` applied to each of one kind."""
    if isinstance(tree, kind):
        return function(tree)
    if isinstance(tree, list | tuple):
        return tuple([mapped(x, kind, function) for x in tree])
    if isinstance(tree, dict):
        return {name: mapped(x, kind, function) for name, x in tree.items()}
    return tree


def found_in(tree: object, kind: type[_T]) -> Iterator[_T]:
    if isinstance(tree, kind):
        yield tree
    elif isinstance(tree, list | tuple | dict):
        for x in tree.values() if isinstance(tree, dict) else tree:
            yield from found_in(x, kind)
