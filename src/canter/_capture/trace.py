"""Records the tensor operations of a function, backward passes included, as one graph.

The function runs on its real tensors, in a sandbox, so a trace also gives the eager result. Each
tensor that it touches stays live in the graph: what is later written into it is seen.
"""

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.distributions import Distribution
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from canter._capture import noise
from canter._capture.graph import Op, Trace, View, found_in, mapped
from canter._capture.sandbox import Sandbox
from canter._capture.tracing import ERRORS, TRACING, CannotCapture, require
from canter._trees import Options

aten = torch.ops.aten
Step = Callable[..., Mapping[Any, Tensor]]
Results = dict[Hashable, Tensor]  # a step's outputs by key, and the tensors it wrote by their view
_READS_VALUES = "it reads a tensor's values in Python, as a branch on data does"
_SHAPE_OF_DATA = "the shape of a tensor in it depends on data"
_READERS = {"tolist", "numpy", "__array__", "__dlpack__", "__repr__", "__format__"}


def trace(function: Step, arguments: Sequence[Tensor], jitter: float = 0) -> tuple[Trace, Results]:
    """With `jitter`, each operation's floats are off by about that share, as if rounded badly."""
    examples = copies(arguments)
    with Sandbox() as sandbox:
        recorder = _Recorder(sandbox, examples, jitter)
        with _tracing(recorder.trace), recorder, _Guard(recorder):
            out = function(*examples)
            if recorder.refusal is not None:  # the function caught it, and went another way
                raise recorder.refusal
            if not all(isinstance(value, Tensor) for value in out.values()):
                raise CannotCapture("it writes an entry that is not a tensor")
            outputs = dict(zip(out, copies(list(out.values())), strict=True))
        found = recorder.finish(outputs)
        return found, results_of(found, examples, outputs)


def copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [x.detach().clone(memory_format=torch.contiguous_format) for x in tensors]


def results_of(trace: Trace, arguments: Sequence[Tensor], outputs: Mapping[Any, Tensor]) -> Results:
    given = (*zip(trace.arguments, arguments, strict=True), *trace.captured)
    written = {view: x.detach().clone() for view, x in given if view.buffer in trace.written}
    return {**written, **outputs}


@contextmanager
def _tracing(trace: Trace) -> Iterator[None]:
    tracing, errors, validates = (
        TRACING.set(True),
        ERRORS.set(trace.errors),
        Distribution._validate_args,
    )
    Distribution.set_default_validate_args(False)  # those checks read values
    try:
        yield
    finally:
        TRACING.reset(tracing)
        ERRORS.reset(errors)
        Distribution.set_default_validate_args(validates)


class _Guard(TorchFunctionMode):
    """Sees the calls that reach a tensor without passing through the dispatcher."""

    def __init__(self, recorder: "_Recorder") -> None:
        super().__init__()
        self.refuse = recorder.refuse

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__set__" and func.__self__.__name__ in ("data", "grad"):
            self.refuse(f"it assigns to a tensor's .{func.__self__.__name__}; use copy_ instead")
        elif name == "backward":
            self.refuse("it calls backward itself; use torch.autograd.grad instead")
        elif name in _READERS or (name == "data_ptr" and args[0].is_cpu):
            self.refuse(_READS_VALUES)
        elif name in ("tensor", "as_tensor", "new_tensor"):
            if any(
                True for _ in found_in([x for x in args if isinstance(x, list | tuple)], Tensor)
            ):
                self.refuse(_READS_VALUES)
        elif name == "one_hot":
            return self._one_hot(*args, **kwargs)
        elif name == "lstm":  # oneDNN would take the whole layer as one operation
            before, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, False  # type: ignore[assignment]
            try:
                return func(*args, **kwargs)
            finally:
                torch.backends.mkldnn.enabled = before
        return func(*args, **kwargs)

    def _one_hot(self, input: Tensor, num_classes: int = -1) -> Tensor:
        if num_classes < 0:
            self.refuse(_SHAPE_OF_DATA)
        fits = (input >= 0) & (input < num_classes)
        require(fits, RuntimeError(f"one_hot's classes must be from 0 to {num_classes - 1}"))
        return (input.unsqueeze(-1) == torch.arange(num_classes, device=input.device)).long()


class _Kind(NamedTuple):
    """What the recorder must know of an operation."""

    refusal: str | None
    is_special: bool
    is_random: bool
    is_composite: bool
    writes: tuple[tuple[int, str], ...]  # the places and names of the arguments that it changes


@functools.cache
def _kind_of(func: OpOverload) -> _Kind:
    tags, name, refusal = func.tags, func._opname, None
    if torch.Tag.data_dependent_output in tags:
        refusal = _READS_VALUES
    elif torch.Tag.dynamic_output_shape in tags and name not in ("index", "repeat_interleave"):
        refusal = _SHAPE_OF_DATA
    formals = list(enumerate(func._schema.arguments))
    writes = [(i, x.name) for i, x in formals if x.alias_info and x.alias_info.is_write]
    if name in ("native_batch_norm", "cudnn_batch_norm"):  # their schemas keep quiet about it
        writes = [(i, x.name) for i, x in formals if x.name.startswith("running")]
    is_special = (
        name in ("lift_fresh", "index", "repeat_interleave") or torch.Tag.inplace_view in tags
    )
    keys, has_kernel = torch._C.DispatchKey, func.has_kernel_for_dispatch_key
    is_composite = has_kernel(keys.CompositeImplicitAutograd) and not has_kernel(keys.CPU)
    is_random = torch.Tag.nondeterministic_seeded in tags
    return _Kind(refusal, is_special, is_random, is_composite, tuple(writes))


class _Recorder(TorchDispatchMode):
    supports_higher_order_operators = False

    def __init__(self, sandbox: Sandbox, arguments: Sequence[Tensor], jitter: float) -> None:
        super().__init__()
        self.trace, self.sandbox, self.jitter = Trace(), sandbox, jitter
        self.refusal: CannotCapture | None = None
        self.seen: dict[int, Tensor] = {}  # by id, held so that no id or storage is used again
        self.buffers: dict[int, int] = {}  # by storage
        self.outer: set[int] = set()  # the buffers that were there before
        self.from_numpy: set[int] = set()  # the copies that stand for numpy's arrays
        self.random_ops: list[tuple[int, torch.device]] = []  # their places among the operations
        self.random = torch.get_rng_state()
        self.trace.arguments = [self._made(x) for x in arguments]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or each operation would pass through a wrapper that takes longer than it

    def refuse(self, reason: str) -> NoReturn:
        self.refusal = CannotCapture(reason)
        raise self.refusal

    def __torch_dispatch__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        kind, kwargs = _kind_of(func), kwargs or {}
        with torch._C.DisableTorchFunction():
            if kind.refusal is not None:
                self.refuse(kind.refusal)
            if kind.is_composite or func in noise.REWRITES:  # the first only in inference mode
                with self:
                    out = noise.REWRITES.get(func, func.decompose)(*args, **kwargs)
                if out is not NotImplemented:
                    return out
            if func is aten.lift_fresh.default:
                return self._constant(args[0])
            if kind.is_special:
                self._check(func, args)
            if self.jitter and func is aten._assert_async.msg:
                return None  # it has held for the true values, and may be stricter than the jitter
            return self._record(func, kind, args, kwargs)

    def _record(self, func: OpOverload, kind: _Kind, args: Any, kwargs: Options) -> Any:
        given = mapped(args, Tensor, self._view)
        named = mapped(kwargs, Tensor, self._view) if kwargs else kwargs
        written = [args[i] if i < len(args) else kwargs.get(name) for i, name in kind.writes]
        changed = [] if torch.Tag.inplace_view in func.tags else list(found_in(written, Tensor))
        for tensor in changed:
            self.trace.written.add(buffer := self._view(tensor).buffer)
            if buffer in self.outer:
                self.sandbox.keep(tensor)
        if kind.is_random:
            out = self._draw(func, args, kwargs)
        else:
            try:
                out = func(*args, **kwargs)
            except RuntimeError:
                if func is aten._assert_async.msg and args[1] in self.trace.errors:
                    raise self.trace.errors[args[1]] from None
                raise
        made = mapped(out, Tensor, self._made)
        if changed and kwargs:  # an `out` may have been resized
            named = mapped(kwargs, Tensor, self._view)
        self.trace.ops.append(Op(func, given, named, made, tuple(map(self._view, changed))))
        if self.jitter and not func.is_view:
            noise.jitter(found_in(out, Tensor), self.jitter)
        return out

    def _draw(self, func: OpOverload, args: Any, kwargs: Options) -> object:
        self._check_generator()
        own = list(found_in((args, kwargs), torch.Generator))
        devices = {x.device for x in found_in((args, kwargs), Tensor)}
        devices |= {torch.device(kwargs.get("device") or "cpu")}
        self.sandbox.keep_generators(own, devices)
        self.trace.generators += own
        out = func(*args, **kwargs)
        before, self.random = self.random, torch.get_rng_state()
        device = next(found_in(out, Tensor)).device
        # Attention, for one, draws only if it has dropout.
        if own or device.type != "cpu" or not torch.equal(before, self.random):
            self.random_ops.append((len(self.trace.ops), device))
        return out

    def _check_generator(self) -> None:
        if not torch.equal(self.random, torch.get_rng_state()):
            self.refuse("it seeds or rewinds torch's generator, as activation checkpoints do")

    def _check(self, func: OpOverload, args: Any) -> None:
        if func._opname == "index":
            if any(x.dtype in (torch.bool, torch.uint8) for x in found_in(args[1], Tensor)):
                self.refuse(_SHAPE_OF_DATA)
        elif func._opname == "repeat_interleave":
            self.refuse(_SHAPE_OF_DATA)
        elif self._view(args[0]).buffer in self.outer and func is not aten.detach_.default:
            self.refuse("it changes the shape of a stored tensor")

    def _constant(self, tensor: Tensor) -> Tensor:
        """The step gets a copy, which it may write into."""
        self.trace.constants.append((self._made(tensor), tensor))
        copy = self._record(aten.clone.default, _kind_of(aten.clone.default), (tensor,), {})
        if not tensor.untyped_storage().resizable():
            self.from_numpy.add(self._view(copy).buffer)
        return copy

    def _view(self, tensor: Tensor) -> View:
        """Of an operation's argument."""
        if id(tensor) in self.seen:
            return self._made(tensor)
        count = len(self.buffers)
        view = self._made(tensor)
        if view.buffer == count:
            self.outer.add(count)
        if view.buffer in self.outer:
            self.trace.captured.append((view, tensor))
        return view

    def _made(self, tensor: Tensor) -> View:
        if id(tensor) not in self.seen:
            is_plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
            odd = tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
            if tensor.layout is not torch.strided or odd or not is_plain or tensor._is_zerotensor():
                self.refuse("it has a tensor that is sparse, or otherwise no plain array")
            self.seen[id(tensor)] = tensor
            self.trace.devices.add(tensor.device)
        storage, sizes = tensor.untyped_storage(), self.trace.sizes
        buffer = self.buffers.setdefault(storage._cdata, len(sizes))
        if buffer == len(sizes):
            sizes.append(0)
            self.seen[id(storage)] = storage  # type: ignore[assignment]
        sizes[buffer] = max(sizes[buffer], storage.nbytes())
        shape = tuple(tensor.shape)
        return View(buffer, int(tensor.storage_offset()), shape, tensor.stride(), tensor.dtype)

    def finish(self, outputs: Results) -> Trace:
        self._check_generator()
        if self.trace.written & self.from_numpy:
            self.refuse("it writes into a numpy array")
        self.trace.outputs = {key: self._view(x) for key, x in outputs.items()}
        noise.hoist(self.trace, self.random_ops)
        return self.trace
