"""Has Inductor fuse a graph into C++ loops, and lists the calls that one run of it makes."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
_ONE_AT_A_TIME = threading.Lock()


class NotFlat(Exception):
    """The graph needs more than fused loops and float32 matrix products."""


@dataclass
class Call:
    source: str | None  # C++ that defines `kernel`, or None for a product of a and b into out
    arguments: list[Tensor]  # they stand for memory: their values mean nothing
    types: list[str]  # of the arguments in C++; those that are only read start with "const"


def calls_of(
    module: fx.GraphModule, inputs: list[Tensor], options: dict[str, Any]
) -> tuple[list[Call], list[Tensor]]:
    """The calls in order, and the graph's outputs. Nothing is compiled or computed."""
    from unittest.mock import patch

    import torch._inductor
    from torch._inductor.async_compile import AsyncCompile
    from torch._inductor.codecache import PyCodeCache

    calls: list[Call] = []
    thread, compiled = threading.get_ident(), AsyncCompile.cpp_pybinding

    def listed(self: Any, types: list[str], source: str) -> Callable[..., None]:
        if threading.get_ident() != thread:
            return compiled(self, types, source)

        def kernel(*arguments: Any) -> None:
            if not all(isinstance(x, Tensor) for x in arguments):
                raise NotFlat
            calls.append(Call(source, list(arguments), types))

        return kernel

    # No cache may keep the stand-ins for the kernels.
    options = options | {"fx_graph_cache": False, "fx_graph_remote_cache": False}
    with (
        _ONE_AT_A_TIME,
        patch.object(AsyncCompile, "cpp_pybinding", listed),
        patch.object(PyCodeCache, "modules_no_attr", {}),
    ):
        run = torch._inductor.compile(module, list(inputs), options)
    with _Products(calls):
        outputs = list(run(*inputs))
    if not calls:  # the kernels have come by another way, and have run unseen
        raise NotFlat
    return calls, outputs


class _Products(TorchDispatchMode):
    def __init__(self, calls: list[Call]) -> None:
        super().__init__()
        self.calls = calls

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view:
            return func(*args, **kwargs)
        if func not in (aten.mm.out, aten.bmm.out) or args[0].dtype != torch.float32:
            raise NotFlat(func)
        pointers = ["const float*", "const float*", "float*"]
        self.calls.append(Call(None, [*args, kwargs["out"]], pointers))
        return kwargs["out"]
