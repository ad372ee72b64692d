"""Whether a trace is being taken, in which modes, and on which CPU."""

import contextlib
import functools
import platform
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, ParamSpec

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

_P = ParamSpec("_P")
TRACING: ContextVar[bool] = ContextVar("tracing", default=False)
is_tracing = TRACING.get
ERRORS: ContextVar[dict[str, Exception]] = ContextVar("errors")  # of the trace that is being taken


def in_graph() -> bool:
    """Whether a trace or `torch.compile` is recording. The second cannot read a ContextVar."""
    return torch.compiler.is_compiling() or is_tracing()


def require(condition: Tensor, error: Exception) -> None:
    """Raise `error` unless all of `condition` is true. A captured step does so at each call."""
    if torch.compiler.is_compiling():
        return
    if is_tracing():
        ERRORS.get()[str(error)] = error
        torch._assert_async(condition.all(), str(error))
    elif not condition.all():
        raise error


def diagnostic(warn: Callable[_P, None]) -> Callable[_P, None]:
    """For a function that only warns. A captured step runs it whenever the step is checked."""

    @functools.wraps(warn)
    def outside_the_graph(*args: _P.args, **kwargs: _P.kwargs) -> None:
        if torch.compiler.is_compiling():
            return
        with contextlib.ExitStack() as stack:
            if is_tracing():
                stack.enter_context(torch._C.DisableTorchFunction())
                stack.enter_context(_disable_current_modes())
            warn(*args, **kwargs)

    return outside_the_graph


class _Modes(threading.local):
    """Switches of ours that change what a step computes, so that each needs its own graph."""

    recurrent: bool | None = None


MODES = _Modes()


class CannotCapture(Exception):
    """The step does something that a graph would get wrong."""


@functools.cache
def processor() -> str:
    """The CPU's maker and instruction sets."""
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        found = {line for line in lines if line.startswith(("vendor_id", "flags", "Features"))}
        return "".join(sorted(found))
    return platform.platform()


def is_plain_autograd() -> bool:
    """Whether gradients are on, with no tracer, transform, mode or autocast around the caller."""
    if not torch.is_grad_enabled() or in_graph() or torch.is_anomaly_enabled():
        return False
    is_wrapped = torch._C._are_functorch_transforms_active() or torch.is_autocast_enabled("cpu")
    has_modes = torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack()
    return not (is_wrapped or has_modes or torch.autograd.forward_ad._current_level >= 0)


def leaves_behind(value: Tensor) -> set[Tensor]:
    """The tensors that `value.backward()` would give a gradient."""
    nodes: list[Any] = [value.grad_fn]
    seen = set(nodes)
    for node in nodes:  # which grows
        new = {x for x, _ in getattr(node, "next_functions", ()) if x is not None} - seen
        seen |= new
        nodes += new
    return {node.variable for node in nodes if hasattr(node, "variable")}
