"""A compiled step, and the tensors that it holds."""

import functools
from collections.abc import Hashable, Sequence
from operator import attrgetter
from typing import Any, Protocol

import torch
from torch import Tensor

from canter._capture.cpu.executable import Executable
from canter._capture.graph import Trace
from canter._capture.guards import Guards
from canter._capture.tracing import CannotCapture

_MARKS = (Tensor.data_ptr, Tensor.size, Tensor.stride, attrgetter("requires_grad"))
_HOOKS = attrgetter("_backward_hooks")


class Backend(Protocol):
    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """From the arguments and the noise to the outputs."""

    def follow(self) -> None:
        """The captured tensors have other memory, in the same layout."""


def compile_trace(trace: Trace, arguments: Sequence[Tensor]) -> Backend:
    if all(device.type == "cpu" for device in trace.devices):
        return Executable(trace)
    from canter._capture.inductor import Compiled

    noise = [draw.blank().zero_() for draw in trace.draws]
    return Compiled(trace, [*(x.contiguous() for x in arguments), *noise])


class Program:
    """A compiled step. Call it with arguments shaped like those that it was asked for."""

    def __init__(self, trace: Trace, backend: Backend, guards: Guards) -> None:
        self.trace, self.backend = trace, backend
        self.keys: list[Any] = list(trace.outputs)
        self.calls = 0
        self.checked_at = -1  # the count of calls when it was last held to the eager step
        self._captured = [x for _, x in trace.captured]
        self._written = [x for view, x in trace.captured if view.buffer in trace.written]
        self._written = [x for x in self._written if not x.is_inference()]
        self._changes = [i for i, x in enumerate(trace.arguments) if x.buffer in trace.written]
        self._marks, self._layouts = self._mark(), self._layout()
        self._spans = written_spans(trace)
        self._first_guards = guards  # keeps alive the objects whose ids are in this program's key
        self.guards = guards  # of the Python state when it was last asked for

    @functools.cached_property
    def executable(self) -> Executable | None:
        """The machine code, if that is all of the step. Many calls of it can then be one."""
        backend = self.backend
        is_whole = isinstance(backend, Executable) and not backend.in_torch and not self._changes
        return backend if is_whole else None  # type: ignore[return-value]

    def __call__(self, arguments: Sequence[Tensor]) -> dict[Any, Tensor]:
        self.calls += 1
        inputs = [x.contiguous() for x in arguments]
        outputs = self.backend([*inputs, *(draw() for draw in self.trace.draws)])
        for i in self._changes:
            arguments[i].copy_(inputs[i])
        return dict(zip(self.keys, outputs, strict=True))

    def takes(self, arguments: Sequence[Tensor]) -> bool:
        """Whether it may be called with these. Compiled code does not check."""
        return all(
            x.shape == view.shape and x.dtype is view.dtype
            for x, view in zip(arguments, self.trace.arguments, strict=True)
        )

    def check_aliases(self, arguments: Sequence[Tensor]) -> None:
        """It was traced on copies of its arguments, which shared memory with nothing."""
        spans = [_span(x) for x in arguments]
        for i in self._changes:
            _refuse_overlap([spans[i]], [*spans[:i], *spans[i + 1 :], *map(_span, self._captured)])
        _refuse_overlap(self._spans, spans)

    def still_fits(self) -> bool:
        """Whether the tensors it holds are laid out as they were: `module.to` changes that."""
        if (marks := self._mark()) != self._marks:
            if self._layout() != self._layouts:
                return False
            self._marks, self._spans = marks, written_spans(self.trace)
            self.backend.follow()
        torch.autograd.graph.increment_version(self._written)  # as an eager write would
        return True

    def writes(self, tensor: Tensor) -> bool:
        return any(
            x.untyped_storage()._cdata == tensor.untyped_storage()._cdata for x in self._written
        )

    def _mark(self) -> list[list[object]]:
        marks = [list(map(read, self._captured)) for read in _MARKS]
        return [
            *marks,
            list(map(_hooks, self._captured)) if any(map(_HOOKS, self._captured)) else [],
        ]

    def _layout(self) -> list[Hashable]:
        first: dict[int, int] = {}  # by storage, the first tensor that lies in it
        return [
            (
                (x.shape, x.stride(), x.storage_offset(), x.dtype, x.device),
                (x.requires_grad, _hooks(x), first.setdefault(x.untyped_storage()._cdata, i)),
                x.is_cuda and x.data_ptr(),  # a CUDA graph holds addresses
            )
            for i, x in enumerate(self._captured)
        ]


def _hooks(tensor: Tensor) -> Hashable:
    return tuple(tensor._backward_hooks or ())


Span = tuple[int, int]


def _span(x: Tensor) -> Span:
    if x.is_contiguous():
        return (start := x.data_ptr()), start + x.nbytes
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + (last + 1) * x.element_size()


def written_spans(trace: Trace) -> list[Span]:
    """The memory that the step writes. No other of its buffers may lie there too."""
    spans: dict[int, list[Span]] = {}
    for view, tensor in (*trace.captured, *trace.constants):
        spans.setdefault(view.buffer, []).append(_span(tensor))
    written = {buffer: own for buffer, own in spans.items() if buffer in trace.written}
    for buffer, own in written.items():
        _refuse_overlap(own, [x for other in spans.keys() - {buffer} for x in spans[other]])
    return [span for own in written.values() for span in own]


def _refuse_overlap(written: Sequence[Span], others: Sequence[Span]) -> None:
    for start, stop in others:
        for low, high in written:
            if low < stop and start < high:
                raise CannotCapture("it writes a tensor that shares its memory with another one")
