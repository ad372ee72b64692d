"""ATen's elementwise operations as formulas, under ATen's names and with its arguments.

Tensors and numbers arrive as values of the type in which torch would compute. Flags and names
arrive as they are.
"""

import math
import operator
from collections.abc import Callable

import torch

from canter._capture.cpu.maths import (
    exp,
    expm1,
    log,
    log1p,
    maximum,
    minimum,
    sigmoid,
    sqrt,
    tanh,
)
from canter._llvm import Value, where


def _times(x: Value, factor: Value) -> Value:
    return x if factor.number == 1 else x * factor


def _sign(x: Value) -> Value:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def _clamp(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def _lerp(a: Value, b: Value, weight: Value) -> Value:
    near = abs(weight) < 0.5  # from the nearer end, so that both ends are exact
    return where(near, weight, weight - 1).fma(b - a, where(near, a, b))


def _power(x: Value, exponent: Value) -> Value:
    short: dict[float | None, Callable[[], Value]] = {
        1: lambda: x,
        2: lambda: x * x,
        3: lambda: x * x * x,
        0.5: lambda: sqrt(x),
        -0.5: lambda: 1 / sqrt(x),
        -1: lambda: 1 / x,
        -2: lambda: 1 / (x * x),
    }
    return short.get(exponent.number, lambda: x.intrinsic("pow", exponent))()


def _is_past_zero(rest: Value, divisor: Value) -> Value:
    return rest.ne(0) & ((rest < 0) ^ (divisor < 0))


def _remainder(a: Value, b: Value) -> Value:
    rest = a % b
    return where(_is_past_zero(rest, b), rest + b, rest)


def _softplus(x: Value, beta: Value, threshold: Value) -> Value:
    return where(x * beta > threshold, x, log1p(exp(x * beta)) / beta)


def _softplus_backward(grad: Value, x: Value, beta: Value, threshold: Value) -> Value:
    grown = exp(x * beta)
    return where(x * beta > threshold, grad, grad * grown / (grown + 1))


def _elu(x: Value, alpha: Value, scale: Value, input_scale: Value) -> Value:
    return where(x > 0, x * scale, expm1(x * input_scale) * (alpha * scale))


def _elu_backward(
    grad: Value, alpha: Value, scale: Value, input_scale: Value, is_result: bool, x: Value
) -> Value:
    below = x + alpha * scale if is_result else exp(x * input_scale) * (alpha * scale)
    return where(x <= 0, grad * input_scale * below, grad * scale)


def _silu_backward(grad: Value, x: Value) -> Value:
    gate = sigmoid(x)
    return grad * gate * (1 + x * (1 - gate))


def _gelu_gate(x: Value, approximate: str) -> Value:
    """From -1 to 1."""
    if approximate == "tanh":
        return tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))
    return (x * math.sqrt(0.5)).libm("erf")


def _gelu_backward(grad: Value, x: Value, approximate: str) -> Value:
    gate = _gelu_gate(x, approximate)
    slope = (1 - gate * gate) * (1 + 3 * 0.044715 * x * x) if approximate == "tanh" else None
    slope = exp(-0.5 * x * x) if slope is None else slope
    return grad * 0.5 * (1 + gate + x * math.sqrt(2 / math.pi) * slope)


def _nan_to_num(x: Value, nan: Value | None, high: Value | None, low: Value | None) -> Value:
    most = torch.finfo(x.dtype).max
    kept = where(x.eq(math.inf), most if high is None else high, x)
    kept = where(x.eq(-math.inf), -most if low is None else low, kept)
    return where(x.isnan(), 0 if nan is None else nan, kept)


def _named(name: str) -> Callable[..., Value]:
    return lambda x, *others: x.intrinsic(name, *others)


def _from_libm(name: str) -> Callable[[Value], Value]:
    return lambda x: x.libm(name)


Formulas = dict[str, Callable[..., Value]]

# For every type.
ARITHMETIC: Formulas = {
    "add": lambda a, b, alpha: a + _times(b, alpha),
    "sub": lambda a, b, alpha: a - _times(b, alpha),
    "rsub": lambda a, b, alpha: b - _times(a, alpha),
    "mul": operator.mul,
    "addcmul": lambda x, a, b, factor: x + _times(a, factor) * b,
    "neg": operator.neg,
    "abs": abs,
    "sign": _sign,
    "sgn": _sign,
    "maximum": maximum,
    "minimum": minimum,
    "clamp": _clamp,
    "clamp_min": maximum,
    "clamp_max": minimum,
    "hardtanh": _clamp,
    "relu": lambda x: x.at_least(0),
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_not": operator.invert,
}

# For floats.
REAL: Formulas = {
    "div": operator.truediv,
    "addcdiv": lambda x, a, b, factor: x + _times(a, factor) / b,
    "reciprocal": lambda x: 1 / x,
    "sqrt": sqrt,
    "rsqrt": lambda x: 1 / sqrt(x),
    "pow": _power,
    "lerp": _lerp,
    "remainder": _remainder,
    "fmod": operator.mod,
    "exp": exp,
    "expm1": expm1,
    "log": log,
    "log1p": log1p,
    "tanh": tanh,
    "sigmoid": sigmoid,
    "round": _named("roundeven"),
    **{name: _named(name) for name in ("floor", "ceil", "trunc", "sin", "cos", "log2", "log10")},
    **{name: _from_libm(name) for name in ("tan", "asin", "acos", "atan", "atanh", "erf")},
    "nan_to_num": _nan_to_num,
    "leaky_relu": lambda x, slope: where(x > 0, x, x * slope),
    "elu": _elu,
    "silu": lambda x: x / (exp(-x) + 1),
    "gelu": lambda x, approximate: x * 0.5 * (1 + _gelu_gate(x, approximate)),
    "softplus": _softplus,
    "threshold_backward": lambda grad, x, threshold: where(x <= threshold, 0, grad),
    "hardtanh_backward": lambda grad, x, low, high: where((x <= low) | (x >= high), 0, grad),
    "leaky_relu_backward": lambda grad, x, slope, _: where(x > 0, grad, grad * slope),
    "tanh_backward": lambda grad, y: grad * (-y).fma(y, 1),
    "sigmoid_backward": lambda grad, y: grad * (1 - y) * y,
    "elu_backward": _elu_backward,
    "silu_backward": _silu_backward,
    "gelu_backward": _gelu_backward,
    "softplus_backward": _softplus_backward,
}

# For whole numbers, with a second argument that is a constant from 1 to the type's bits.
SHIFTS: Formulas = {
    **dict.fromkeys(["__lshift__", "bitwise_left_shift"], operator.lshift),
    **dict.fromkeys(["__rshift__", "bitwise_right_shift"], operator.rshift),
}

# For whole numbers, with a positive constant for a divisor.
DIVISIONS: Formulas = {
    "remainder": _remainder,
    "fmod": operator.mod,
    "floor_divide": lambda a, b: a // b - _is_past_zero(a % b, b).to(a.dtype),
}

# Their arguments are promoted among themselves, and their results are bools.
PREDICATES: Formulas = {
    "eq": Value.eq,
    "ne": Value.ne,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "isnan": Value.isnan,
    "logical_not": lambda x: x.eq(0),
    "logical_and": lambda a, b: a.ne(0) & b.ne(0),
    "logical_or": lambda a, b: a.ne(0) | b.ne(0),
    "logical_xor": lambda a, b: a.ne(0) ^ b.ne(0),
}
