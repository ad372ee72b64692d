"""Turns a trace's operations into statements. What has no lowering is left to torch."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from canter._capture.cpu import convolutions, indexing, layers, pointwise, reductions
from canter._capture.cpu.emitter import Emitter, Formula, Input, NoLowering, same
from canter._capture.cpu.statements import IOTA, InTorch, Work
from canter._capture.graph import Op, Trace, View, found_in
from canter._llvm import Value, where
from canter._llvm.builder import TYPES

_BLANKS = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")  # with no mark in the schema


def lower(trace: Trace, kept: set[int]) -> Emitter:
    """The work that leads to the buffers `kept`."""
    emitter = _lowered(trace, trace.ops, kept)
    if not any(op.func._opname == "convolution" for op in trace.ops):
        return emitter
    # Some of torch's kernels count on the layout that they were traced with.
    theirs = {a.buffer for x in emitter.work if isinstance(x, InTorch) for a in x.accesses}
    return _lowered(trace, convolutions.with_channels_last(trace.ops, kept | theirs), kept)


def _lowered(trace: Trace, ops: Sequence[Op], kept: set[int]) -> Emitter:
    emitter = Emitter(trace)
    for op in ops:
        name = op.func._opname
        if op.func.is_view or torch.Tag.inplace_view in op.func.tags or name in _BLANKS + _VIEWS:
            continue
        if name == "_assert_async" and op.args[-1] in trace.errors:
            emitter.require(same, op.args[0], trace.errors[op.args[-1]])
            continue
        before = len(emitter.work)
        try:
            _lower(emitter, op)
        except NoLowering:
            del emitter.work[before:]
            emitter.add(InTorch(op))
    emitter.work = _needed(emitter.work, set(kept))
    return emitter


def _needed(work: Sequence[Work], live: set[int]) -> list[Work]:
    out = []
    for piece in reversed(work):
        accesses = piece.accesses
        written = {access.buffer for access in accesses if access.writes}
        draws = (
            isinstance(piece, InTorch) and torch.Tag.nondeterministic_seeded in piece.op.func.tags
        )
        if draws or not written or written & live:
            out.append(piece)
            live.update(access.buffer for access in accesses if not access.writes)
    return out[::-1]


def name_of(op: Op) -> str:
    """The same for all forms of an operation, those in place too."""
    name = op.func._opname
    if name in ("max", "min") and op.func._overloadname == "other":
        return f"{name}imum"
    return name.replace("__i", "__") if name.endswith("__") else name.removesuffix("_")


def _lower(emitter: Emitter, op: Op) -> None:
    schema, name = op.func._schema, name_of(op)
    for view in found_in((op.args, op.kwargs, op.out), View):
        if view.dtype not in TYPES or not (view.numel or name == "cat"):
            raise NoLowering
    if op.func.namespace != "aten" or any(formal.is_out for formal in schema.arguments):
        raise NoLowering
    # Every argument in its place, apart from a result's type and layout, which `op.out` shows.
    arguments = [
        op.args[i] if i < len(op.args) else op.kwargs.get(formal.name, formal.default_value)
        for i, formal in enumerate(schema.arguments)
        if formal.name not in _OF_THE_RESULT
    ]
    if any(isinstance(x, complex) for x in arguments):
        raise NoLowering
    if name in LOWERINGS:
        LOWERINGS[name](emitter, op.out, *arguments)
    elif isinstance(op.out, View) and schema.overload_name != "decimals":
        _pointwise(emitter, name, op.out, arguments, _operands(op.func))
    else:
        raise NoLowering


_OF_THE_RESULT = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}


@functools.cache
def _operands(func: Any) -> list[bool]:
    """For each argument, whether it is a tensor or a number to compute with."""
    formals = [x for x in func._schema.arguments if x.name not in _OF_THE_RESULT]
    return [any(kind in str(x.type) for kind in ("Tensor", "number", "float")) for x in formals]


def _pointwise(emitter: Emitter, name: str, out: View, given: list[Any], kinds: list[bool]) -> None:
    if name == "div" and len(given) == 3:
        if (rounding := given.pop()) not in (None, "floor"):
            raise NoLowering
        name = "floor_divide" if rounding else name
    places = [i for i, x in enumerate(given) if kinds[i] and x is not None]
    operands = [given[i] for i in places]
    if name in pointwise.PREDICATES:
        dtype = _promoted(operands)
    else:
        dtype = torch.promote_types(
            _promoted([x for x in operands if isinstance(x, View)]), out.dtype
        )
    formula = _formula(name, dtype, given[-1] if given else None)
    if not dtype.is_floating_point and dtype is not torch.bool:
        info = torch.iinfo(dtype)
        if not all(isinstance(x, View) or info.min <= x <= info.max for x in operands):
            raise NoLowering

    def applied(*values: Value) -> Value:
        own = dict(zip(places, values, strict=True))
        return formula(*(own.get(i, x) for i, x in enumerate(given)))

    emitter.store(out, applied, *operands, dtype=dtype)


def _formula(name: str, dtype: torch.dtype, last: object) -> Formula:
    tables = [pointwise.PREDICATES, pointwise.ARITHMETIC]
    if dtype.is_floating_point:
        tables.append(pointwise.REAL)
    elif dtype is torch.bool:
        tables = tables if name not in ("sign", "sgn", "abs") else []
    elif type(last) is int and last > 0:
        tables += [pointwise.DIVISIONS, *[pointwise.SHIFTS] * (last < 8 * dtype.itemsize - 1)]
    for table in tables:
        if name in table:
            return table[name]
    raise NoLowering


def _promoted(operands: Sequence[Input]) -> torch.dtype:
    """torch's rule: tensors with dimensions count most, then those without, then numbers."""
    kinds = ((x.dtype, bool(x.shape)) if isinstance(x, View) else type(x) for x in operands)
    return _result_type(tuple[object, ...](kinds), torch.get_default_dtype())


@functools.cache
def _result_type(kinds: tuple[Any, ...], default: torch.dtype) -> torch.dtype:
    if not kinds:
        raise NoLowering
    stand_ins = [
        torch.zeros((1,) * kind[1], dtype=kind[0], device="cpu")
        if isinstance(kind, tuple)
        else kind(1)
        for kind in kinds
    ]
    total = stand_ins[0]
    for other in stand_ins:
        ndim = max(getattr(x, "ndim", 0) for x in (total, other))
        if isinstance(total, torch.Tensor) or isinstance(other, torch.Tensor):
            total = torch.zeros((1,) * ndim, dtype=torch.result_type(total, other), device="cpu")
    return total.dtype


def _filled(number: float) -> Callable[..., object]:
    return lambda emitter, out, *_: emitter.copy(out, number)


def _fill(emitter: Emitter, out: View, *arguments: Any) -> None:
    emitter.copy(out, arguments[-1])


def _arange(emitter: Emitter, out: View, *bounds: float) -> None:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    exact = all(float(x).is_integer() for x in (start, step))
    if not (exact or out.dtype.is_floating_point):
        raise NoLowering
    index = View(IOTA, 0, out.shape, (1,), torch.int64)
    wide = torch.float64 if out.dtype.is_floating_point else torch.int64
    emitter.store(out, lambda i, a, b: a + i * b, index, start, step, dtype=wide)


def _where(emitter: Emitter, out: View, condition: View, yes: Input, no: Input) -> None:
    def pick(condition: Value, yes: Value, no: Value) -> Value:
        return where(condition.to(torch.bool), yes.to(out.dtype), no.to(out.dtype))

    emitter.store(out, pick, condition, yes, no)


def _isinf(emitter: Emitter, out: View, x: View) -> None:
    if x.dtype.is_floating_point:
        emitter.store(out, lambda x: abs(x).eq(math.inf), x)
    else:
        emitter.copy(out, False)


LOWERINGS: dict[str, Callable[..., object]] = {
    **dict.fromkeys(["zeros", "zeros_like", "new_zeros", "zero"], _filled(0)),
    **dict.fromkeys(["ones", "ones_like", "new_ones"], _filled(1)),
    **dict.fromkeys(["full", "full_like", "new_full", "fill", "scalar_tensor"], _fill),
    **dict.fromkeys(["clone", "_to_copy", "copy"], _fill),
    "arange": _arange,
    "where": _where,
    "masked_fill": lambda emitter, out, x, mask, value: _where(emitter, out, mask, value, x),
    "isinf": _isinf,
    **indexing.LOWERINGS,
    **reductions.LOWERINGS,
    **layers.LOWERINGS,
    **convolutions.LOWERINGS,
}
