"""A graph as an AOTInductor library, which can call any of torch's operations on any device."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from canter._capture.trace import Trace

Runner = Callable[[list[Tensor]], list[Tensor]]


def build(trace: Trace, inputs: list[Tensor], options: dict[str, Any]) -> Path:
    import torch._inductor

    return Path(str(torch._inductor.aot_compile(trace.module, tuple(inputs), options=options)))


def load(library: Path, device: torch.device) -> Runner:
    aoti: Any = torch._C._aoti
    if device.type == "cpu":
        return aoti.AOTIModelContainerRunnerCpu(str(library), 1).run
    return aoti.AOTIModelContainerRunnerCuda(str(library), 1, str(device)).run


def as_cuda_graph(runner: Runner, trace: Trace, device: torch.device) -> Runner:
    """Replay the library's kernels as one CUDA graph, over inputs at fixed addresses.

    The library must have run once.
    """
    changing = [*trace.arguments, *(place for place, _ in trace.draws if place is not None)]
    static = list(trace.inputs)
    if any(x.device != device for x in static):
        return runner
    graph = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.graph(graph):
            outputs = runner(static)
    except RuntimeError:
        return runner

    def replay(inputs: list[Tensor]) -> list[Tensor]:
        for place in changing:
            static[place].copy_(inputs[place])
        graph.replay()
        return [x.clone() for x in outputs]

    return replay
