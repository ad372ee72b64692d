"""Capturing a loss that a script calls in a loop of its own, with its own `backward` and `step`.

One graph gives the terms and the gradient of each. `backward` then only weights and adds those.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from canter._capture import Capture, is_plain_autograd, leaves_behind
from canter._capture.tracing import CannotCapture
from canter._errors import UsageError
from canter._keys import build, groups, leaves, unchecked

EAGER_CALLS = 200  # on one shape of batch, each with a backward pass: then compiling repays
_EAGER: ContextVar[bool] = ContextVar("eager", default=False)
_TERM = ""  # the name of the tensor that a method returns, alone or before a dict

Results = dict[tuple[Any, ...], Tensor]  # ("out", name), ("batch", *key), ("gradient", name, i)


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    token = _EAGER.set(True)
    try:
        yield
    finally:
        _EAGER.reset(token)


class Calls:
    """Counts the calls of a loss's methods that were trained on, and captures the frequent ones."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._captures: dict[str, Capture] = {}
        self._forms: dict[str, type] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Calls, ()  # a copy of the loss has other weights

    def __call__(self, loss: nn.Module, method: Callable[..., Any], batch: TensorDictBase) -> Any:
        if _EAGER.get() or type(batch) is not TensorDict or not is_plain_autograd():
            return method(loss, batch)
        name = f"{method.__name__} {list(batch.shape)}"
        with eagerly():
            if self.counts[name] >= EAGER_CALLS and (out := self._captured(loss, method, batch)):
                return out[0]
            result = method(loss, batch)
        terms = [x for x in _entries(result).values() if x.requires_grad]
        if self.counts[name] < EAGER_CALLS and all(x.is_cpu and not x.ndim for x in terms):
            unseen = [name]
            for term in terms:
                term.register_hook(partial(self._count, unseen))
        return result

    def _count(self, unseen: list[str], gradient: Tensor) -> None:
        if torch.is_grad_enabled():  # a gradient of the gradient may follow, which needs the graph
            self.counts.subtract(dict.fromkeys(unseen, 2**40))
        self.counts.update(unseen)
        unseen.clear()

    def _captured(
        self, loss: nn.Module, method: Callable[..., Any], batch: TensorDictBase
    ) -> tuple[object] | None:
        entries, name = leaves(batch), method.__name__
        if not all(isinstance(x, Tensor) and not x.requires_grad for x in entries.values()):
            return None
        weights = [x for x in loss.parameters() if x.requires_grad]
        paths, dims, names = sorted(entries), groups(batch), tuple(batch.names)

        def traced(*tensors: Tensor) -> Results:
            given = dict(zip(paths, tensors, strict=True))
            own = build(given, batch.shape, dims, batch.device, list(names) if any(names) else None)
            self._forms[name] = type(result := method(loss, own))
            added = {("batch", *p): x for p, x in leaves(own).items() if x is not given.get(p)}
            return {key: x.detach() for key, x in added.items()} | _with_gradients(result, weights)

        if name not in self._captures:
            self._captures[name] = Capture(name, loss, quiet=True)
        key: Hashable = tuple(paths), tuple(dims.items()), names, tuple(map(id, weights))
        arguments = [entries[path].contiguous() for path in paths]
        if (program := self._captures[name].program(traced, arguments, key)) is None:
            return None
        out: dict[str, Tensor] = {}
        gradients: dict[str, dict[int, Tensor]] = {}
        for (kind, *rest), value in program(arguments).items():
            if kind == "batch":
                batch.set(tuple(rest), value)
            elif kind == "out":
                out[rest[0]] = value
            else:
                gradients.setdefault(rest[0], {})[rest[1]] = value
        for term, own in gradients.items():
            out[term] = _Term.apply(out[term], [*own.values()], *(weights[i] for i in own))
        if self._forms[name] is tuple:
            return ((out.pop(_TERM), out),)
        return (out[_TERM] if _TERM in out else unchecked(out, torch.Size()),)


def _entries(result: Any) -> dict[str, Tensor]:
    if isinstance(result, tuple):
        return {_TERM: result[0], **result[1]}
    return {_TERM: result} if isinstance(result, Tensor) else dict(result.items())


def _with_gradients(result: object, weights: list[nn.Parameter]) -> Results:
    out: Results = {}
    for name, value in _entries(result).items():
        out["out", name] = value.detach()
        if value.requires_grad:
            if value.ndim or not leaves_behind(value) <= set(weights):
                raise CannotCapture("it trains a tensor that is none of the loss's parameters")
            found = torch.autograd.grad(value, weights, retain_graph=True, allow_unused=True)
            out |= {("gradient", name, i): x for i, x in enumerate(found) if x is not None}
    return out


class _Term(torch.autograd.Function):
    """A scalar whose gradient for each of `weights` is already known."""

    @staticmethod
    def forward(context: Any, value: Tensor, gradients: list[Tensor], *weights: Tensor) -> Tensor:
        context.gradients = gradients
        return value.clone()

    @staticmethod
    def backward(context: Any, *scales: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise UsageError("for create_graph=True, first set the loss's `captures` to False")
        return None, None, *(gradient * scales[0] for gradient in context.gradients)
