"""Changes to a graph that make its compiled code quicker, or keep it right."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

aten = torch.ops.aten


def _addmm(bias: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Apart from the product, the bias is added in the same loop as the activation."""
    return (a.mm(b) if a.ndim == 2 else a.bmm(b)) + bias


def _is_outer(a: Tensor, b: Tensor) -> bool:
    return a.shape[-1] == 1 and a.shape[:-2] == b.shape[:-2] and b.shape[-2:-1] == (1,)


def rewrite_of(func: Any, args: Any, kwargs: Any) -> Callable[..., Tensor] | None:
    """Another way of writing an operation, if it compiles to quicker CPU code."""
    if func in (aten.addmm.default, aten.baddbmm.default):
        rewrite: Callable[..., Tensor] = _addmm
    elif func in (aten.mm.default, aten.bmm.default) and _is_outer(*args[:2]):
        rewrite = torch.mul  # an outer product joins the loop that reads it
    else:
        return None
    plain = not kwargs and all(x.is_cpu and x.dtype == torch.float32 for x in args)
    return rewrite if plain else None


def keep_old_values(graph: fx.Graph) -> None:
    """Where one input is written from another that is written too, copy that one first.

    Inductor moves all writes to the end of the graph, and then drops the copies that it takes
    for idle. Without them, swapping two buffers would leave the same values in both.
    """

    def storage(node: Any) -> Any:
        value = node.meta.get("val") if isinstance(node, fx.Node) else None
        return value.untyped_storage()._cdata if isinstance(value, Tensor) else None

    writes = graph.find_nodes(op="call_function", target=aten.copy_.default)
    written = {storage(write.args[0]) for write in writes} - {None}
    first = min(writes, default=None)
    for write in writes:
        source: Any = write.args[1]
        if storage(source) in written:
            with graph.inserting_before(first):
                copy = graph.call_function(aten.clone.default, (source,))
            copy.meta["val"] = source.meta["val"].clone()
            write.update_arg(1, copy)
