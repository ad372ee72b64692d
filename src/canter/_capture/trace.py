"""Records the tensor operations of a function, backward passes included, as one graph.

The function runs on fake tensors, so nothing real changes. Each real tensor that it touches
becomes an input of the graph, and stays live: what is later written into it is seen.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributions import Distribution
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from canter._capture.rewrites import rewrite_of
from canter._capture.tracing import TRACING, CannotCapture

aten = torch.ops.aten
_READS_VALUES = "it reads a tensor's values in Python, as a branch on data does"
_FILLS = {"uniform_", "normal_", "exponential_", "bernoulli_", "random_", "cauchy_", "geometric_"}
_AS_FILLS = {"rand": "uniform_", "randn": "normal_", "randint": "random_"}
_MAY_KNOW_SHAPE = {"index", "one_hot", "repeat_interleave"}  # depending on their arguments
_LIKES = {"rand_like", "randn_like", "randint_like"}


@dataclass
class Trace:
    module: fx.GraphModule = field(init=False)
    keys: list[Any] = field(default_factory=list)  # of the outputs
    outputs: list[tuple[torch.Size, torch.dtype]] = field(default_factory=list)
    inputs: list[Tensor] = field(default_factory=list)  # one for each placeholder
    arguments: dict[int, int] = field(default_factory=dict)  # place in `inputs` -> argument
    draws: list[tuple[int | None, Callable[[], Tensor]]] = field(default_factory=list)  # in order
    constants: list[Tensor] = field(default_factory=list)  # made by `torch.tensor` in the trace
    written: list[Tensor] = field(default_factory=list)
    generators: list[Any] = field(default_factory=list)  # those that draws name

    def check_memory(self) -> None:
        for written in self.written:
            if any(x is not written and _overlap(x, written) for x in self.inputs):
                raise CannotCapture("it writes a tensor that shares its memory with another one")

    def same_as(self, other: "Trace") -> bool:
        return (
            self.module.code == other.module.code
            and [x._cdata for x in self.generators] == [x._cdata for x in other.generators]
            and len(self.constants) == len(other.constants)
            and all(map(torch.equal, self.constants, other.constants))
        )


def trace(function: Callable[..., dict[Any, Tensor]], arguments: Sequence[Tensor]) -> Trace:
    examples = [x.detach().clone(memory_format=torch.contiguous_format) for x in arguments]
    with (
        _tracing(),
        FakeTensorMode(allow_non_fake_inputs=True),
        _Recorder() as recorder,
        _NoReading(recorder),
    ):
        out = function(*examples)
        if recorder.refusal is not None:  # the function caught it, and went another way
            raise recorder.refusal
        if not all(isinstance(value, Tensor) for value in out.values()):
            raise CannotCapture("it writes an entry that is not a tensor")
        fresh = [x.detach().clone(memory_format=torch.contiguous_format) for x in out.values()]
        recorder.check_generator()
    return recorder.finish(list(out), fresh, examples)


@contextmanager
def _tracing() -> Iterator[None]:
    token, validates = TRACING.set(True), Distribution._validate_args
    mkldnn, random = torch.backends.mkldnn.enabled, torch.get_rng_state()
    Distribution.set_default_validate_args(False)  # those checks read values
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]  # its LSTM does not compile
    try:
        yield
    finally:
        TRACING.reset(token)
        Distribution.set_default_validate_args(validates)
        torch.backends.mkldnn.enabled = mkldnn
        torch.set_rng_state(random)


class _NoReading(TorchFunctionMode):
    """Refuses the ways of reaching a real tensor that do not pass through the dispatcher."""

    def __init__(self, recorder: "_Recorder") -> None:
        super().__init__()
        self.refuse = recorder.refuse

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__set__" and func.__self__.__name__ in ("data", "grad"):
            self.refuse(f"it assigns to a tensor's .{func.__self__.__name__}; use copy_ instead")
        if name in ("tolist", "numpy", "__array__", "__dlpack__", "__repr__", "__format__"):
            self.refuse(_READS_VALUES)
        if name in ("tensor", "as_tensor", "new_tensor"):
            lists = [x for x in args if isinstance(x, list | tuple)]
            if any(isinstance(x, Tensor) for x in tree_leaves(lists)):
                self.refuse(_READS_VALUES)
        return func(*args, **(kwargs or {}))


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self.nodes: dict[int, tuple[Tensor, fx.Node]] = {}  # by id, holding the tensor so it lasts
        self.fakes: dict[int, Tensor] = {}  # by the id of the real tensor
        self.sources: dict[fx.Node, Any] = {}  # a placeholder's real tensor, or its draw
        self.constants: list[Tensor] = []
        self.written: set[int] = set()  # storages
        self.from_numpy: set[int] = set()  # storages of the copies that stand for numpy's arrays
        self.generators: list[torch.Generator] = []
        self.refusal: CannotCapture | None = None
        with _disable_current_modes():
            self.random = torch.get_rng_state()

    def refuse(self, reason: str) -> NoReturn:
        self.refusal = CannotCapture(reason)
        raise self.refusal

    def check_generator(self) -> None:
        """Move torch's generator on, as a real draw does, and see that nothing else moves it."""
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            if not torch.equal(self.random, torch.get_rng_state()):
                self.refuse("it seeds or rewinds torch's generator, as activation checkpoints do")
            torch.rand(1, device="cpu")
            self.random = torch.get_rng_state()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.prim.device.default:
            return func(*args)
        if torch.Tag.data_dependent_output in func.tags:
            self.refuse(_READS_VALUES)
        if torch.Tag.dynamic_output_shape in func.tags and func._opname not in _MAY_KNOW_SHAPE:
            self.refuse("the shape of a tensor in it depends on data")
        if torch.Tag.inplace_view in func.tags and not isinstance(args[0], FakeTensor):
            self.refuse("it changes the shape of a stored tensor")
        if func is aten.lift_fresh.default:
            self.constants.append(constant := args[0])
            with self:
                copy = aten.clone.default(constant)
            if not constant.untyped_storage().resizable():
                self.from_numpy.add(storage_of(copy))
            return copy
        if func is aten.native_batch_norm.default and args[3] is not None:
            func = aten._native_batch_norm_legit.default  # it declares that it writes statistics
        args, kwargs = tree_map_only(Tensor, self._fake, (args, kwargs))
        if (rewrite := rewrite_of(func, args, kwargs)) is not None:
            with self:
                return rewrite(*args)
        if torch.Tag.nondeterministic_seeded in func.tags:
            self.check_generator()
            self.generators += filter(None, [kwargs.get("generator")])
            noise = self._hoist(func, args, kwargs)
            if noise is not None and not func._schema.is_mutable:
                func, args, kwargs = aten.clone.default, (noise,), {}
            elif noise is not None:
                func, args, kwargs = aten.copy_.default, (args[0], noise), {}
        out = func(*args, **kwargs)
        for index, formal in enumerate(func._schema.arguments):
            if formal.alias_info is not None and formal.alias_info.is_write:
                given = args[index] if index < len(args) else kwargs.get(formal.name)
                self.written |= {storage_of(x) for x in tree_leaves(given) if x is not None}
        self._name(
            out, self.graph.call_function(func, *tree_map_only(Tensor, self._node, (args, kwargs)))
        )
        return out

    def _node(self, fake: Tensor) -> fx.Node:
        if id(fake) not in self.nodes:
            raise CannotCapture("it makes a tensor in a way that tracing cannot see")
        return self.nodes[id(fake)][1]

    def _name(self, out: Any, node: fx.Node) -> None:
        if isinstance(out, Tensor):
            self.nodes.setdefault(id(out), (out, node))
        elif isinstance(out, list | tuple):
            for index, item in enumerate(out):
                self._name(item, self.graph.call_function(operator.getitem, (node, index)))

    def _fake(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, FakeTensor):
            return tensor
        if id(tensor) not in self.fakes:
            self.fakes[id(tensor)] = self._input(_blank(tensor)(), tensor)
        return self.fakes[id(tensor)]

    def _input(self, fake: Tensor, source: Any) -> Tensor:
        placeholders = self.graph.find_nodes(op="placeholder")
        where = (
            self.graph.inserting_after(placeholders[-1])
            if placeholders
            else self.graph.inserting_before()
        )
        with where:
            node = self.graph.placeholder(f"input_{len(placeholders)}")
        self.sources[node] = source
        self._name(fake, node)
        return fake

    def _hoist(self, func: Any, args: Any, kwargs: Any) -> Tensor | None:
        """Noise that depends on no value is drawn before the graph runs, as eager code draws it."""
        tensors = sum(isinstance(x, Tensor) for x in tree_leaves((args, kwargs)))
        plain = {name: None if name == "generator" else value for name, value in kwargs.items()}
        if not tensors:
            like, draw = func(*args, **plain), partial(func, *args, **kwargs)
            return self._input(like, _refill(func, args[:-1], kwargs, _blank(like)) or draw)
        if tensors == 1 and func._opname in _FILLS | _LIKES:
            blank, rest = _blank(args[0], torch.empty_like(args[0])), args[1:]
            like = func(blank(), *rest, **plain)
            draw = _refill(func, rest, kwargs, _blank(like))
            return self._input(like, draw or (lambda: func(blank(), *rest, **kwargs)))
        return None

    def finish(self, keys: list[Any], outputs: list[Tensor], examples: list[Tensor]) -> Trace:
        if self.written & self.from_numpy:
            self.refuse("it writes into a numpy array")
        graph = self.graph
        out = Trace(keys=keys, constants=self.constants, generators=self.generators)
        out.outputs = [(x.shape, x.dtype) for x in outputs]
        graph.output([self._node(x) for x in outputs])
        module = fx.GraphModule(torch.nn.Module(), graph)
        graph.eliminate_dead_code()
        positions = {id(example): index for index, example in enumerate(examples)}
        fakes = {node: fake for fake, node in self.nodes.values()}
        for node, source in self.sources.items():
            place = len(out.inputs) if node.users else None
            if not isinstance(source, Tensor):
                out.draws.append((place, source))  # even if unused: it moves the generator
                source = _blank(fakes[node])().zero_()
            if place is None:
                graph.erase_node(node)
                continue
            out.inputs.append(source)
            if id(source) in positions:
                out.arguments[place] = positions[id(source)]
            elif storage_of(fakes[node]) in self.written:
                out.written.append(source)
        module.recompile()
        out.module = module
        out.check_memory()
        return out


def _blank(tensor: Tensor, layout: Tensor | None = None) -> Callable[[], Tensor]:
    strides = (tensor if layout is None else layout).stride()
    return partial(
        torch.empty_strided, tensor.shape, strides, dtype=tensor.dtype, device=tensor.device
    )


def _refill(func: Any, numbers: Any, kwargs: Any, blank: Callable[[], Tensor]) -> Any:
    """Draws the numbers that `func` would, always into one tensor, if a method can do that."""
    name = _AS_FILLS.get(func._opname.removesuffix("_like"), func._opname)
    if name not in _FILLS:
        return None
    with _disable_current_modes(), torch.inference_mode(False):
        return partial(getattr(blank(), name), *numbers, generator=kwargs.get("generator"))


def storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _overlap(a: Tensor, b: Tensor) -> bool:
    def end(x: Tensor) -> int:
        last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        return x.data_ptr() + (last + 1) * x.element_size() * (x.numel() > 0)

    return a.device == b.device and a.data_ptr() < end(b) and b.data_ptr() < end(a)
