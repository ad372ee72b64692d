"""The back end for devices other than the CPU: `torch.compile`, and on CUDA a CUDA graph."""

import copy
import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, fx

from canter._capture.graph import Trace, View, mapped
from canter._capture.sandbox import Sandbox
from canter._trees import Options

aten = torch.ops.aten
_OPTIONS: Options = {
    "fallback_random": True,  # draws that stay in the graph use torch's generators
    "disabled_passes": "reinplace_inplaceable_ops",  # it gets x[1:] = x[:-1].clone() wrong
}
Runner = Callable[..., Sequence[Tensor]]


def as_module(trace: Trace) -> tuple[fx.GraphModule, list[Exception]]:
    """It takes the arguments, the noise, the captured tensors and the constants.

    It gives the outputs, and then for each of the errors whether that was avoided.
    """
    graph = fx.Graph()
    views = [*trace.arguments, *(draw.view for draw in trace.draws)]
    views += [view for view, _ in (*trace.captured, *trace.constants)]
    # Equal views are the same elements, so any tensor can stand for them all.
    nodes = {view: graph.placeholder(f"input_{i}") for i, view in enumerate(views)}
    checks: list[tuple[fx.Node, Exception]] = []

    def name(out: object, node: fx.Node) -> None:
        if isinstance(out, View):
            nodes.setdefault(out, node)
        elif isinstance(out, tuple):
            for index, item in enumerate(out):
                name(item, graph.call_function(operator.getitem, (node, index)))

    for op in trace.ops:
        args, kwargs = mapped((op.args, op.kwargs), View, nodes.__getitem__)
        if op.func is aten._assert_async.msg and args[1] in trace.errors:
            checks.append((args[0], trace.errors[args[1]]))  # on a GPU it would end the process
            continue
        if torch.Tag.inplace_view in op.func.tags:
            args = (graph.call_function(aten.alias.default, args[:1]), *args[1:])
        name(op.out, graph.call_function(op.func, args, kwargs))
    graph.output([*(nodes[view] for view in trace.outputs.values()), *(node for node, _ in checks)])
    return fx.GraphModule(torch.nn.Module(), graph), [error for _, error in checks]


class Compiled:
    """From the arguments and the noise to the outputs."""

    def __init__(self, trace: Trace, inputs: Sequence[Tensor]) -> None:
        module, self._errors = as_module(trace)
        self._trace = trace
        self.follow()
        self._run: Runner = torch.compile(module, fullgraph=True, dynamic=False, options=_OPTIONS)
        self._graph: torch.cuda.CUDAGraph | None = None
        self._inputs = [x.clone() for x in inputs]
        device, *others = trace.devices
        with Sandbox() as sandbox, torch.no_grad():
            sandbox.keep_generators(trace.generators, trace.devices)
            for view, tensor in trace.captured:
                if view.buffer in trace.written:
                    sandbox.keep(tensor)
            self._run(*self._inputs, *self._captured)  # compiles, and tunes its kernels
            writes_inputs = any(view.buffer in trace.written for view in trace.arguments)
            if device.type == "cuda" and not (others or trace.unhoisted or writes_inputs):
                self._record(device)

    def _record(self, device: torch.device) -> None:
        """Records the kernels as one CUDA graph, over inputs at fixed addresses."""
        with torch.cuda.device(device):
            stream, self._graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):  # libraries set a stream up when they first meet it
                self._run(*self._inputs, *self._captured)
            with torch.cuda.graph(self._graph, stream=stream):
                self._outputs = self._run(*self._inputs, *self._captured)
            torch.cuda.current_stream().wait_stream(stream)

    def follow(self) -> None:
        self._captured = [x.detach() for _, x in (*self._trace.captured, *self._trace.constants)]

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        with torch.no_grad(), torch._C._DisableAutocast():  # the trace has its casts already
            if self._graph is None:
                out = list(self._run(*inputs, *self._captured))
            else:
                for fixed, given in zip(self._inputs, inputs, strict=True):
                    fixed.copy_(given)
                self._graph.replay()
                out = [x.clone() for x in self._outputs]
        count = len(self._trace.outputs)
        for passed, error in zip(out[count:], self._errors, strict=True):
            if not passed:
                raise copy.copy(error)
        return out[:count]
