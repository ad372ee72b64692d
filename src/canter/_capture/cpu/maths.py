"""Elementary functions on vectors of float32, within 2 units in the last place.

In float64 they call the C library. All keep NaN, the infinities and subnormal numbers.
"""

import math
from collections.abc import Sequence

import torch

from canter._llvm import Value, where

_LN2_HIGH = 0.693359375  # so few bits that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23  # adding it rounds to a whole number, which is then in the low bits
_TINY = 2.0**-126


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The highest power comes first."""
    out = x.fma(coefficients[0], coefficients[1])
    for coefficient in coefficients[2:]:
        out = out.fma(x, coefficient)
    return out


def _exp_parts(x: Value) -> tuple[Value, Value]:
    """e^x = 2^n (1 + p). Returns p, and n in the low bits of an int32."""
    shifted = x.fma(1 / math.log(2), _ROUNDER)
    n = shifted - _ROUNDER
    r = n.fma(-_LN2_LOW, n.fma(-_LN2_HIGH, x))
    series = _polynomial(r, [1 / math.factorial(k) for k in range(7, 1, -1)])
    return (r * r).fma(series, r), shifted.bits_as(torch.int32)


def _power_of_two(n: Value) -> Value:
    return ((n + 127) << 23).bits_as(torch.float32)


def exp(x: Value) -> Value:
    if x.dtype is not torch.float32:
        return x.intrinsic("exp")
    p, n = _exp_parts(x.at_least(-104.0).at_most(89.0))
    half = n >> 1  # in two factors, 2^n reaches both subnormal numbers and infinity
    first = _power_of_two(half)
    return p.fma(first, first) * _power_of_two(n - half)


def expm1(x: Value) -> Value:
    if x.dtype is not torch.float32:
        return x.libm("expm1")
    p, n = _exp_parts(x.at_least(-20.0).at_most(89.0))
    half = _power_of_two(n - 1)
    return where(abs(x) < 1e-20, x, p.fma(half, half - 0.5) * 2)


def tanh(x: Value) -> Value:
    if x.dtype is not torch.float32:
        return x.libm("tanh")
    p, n = _exp_parts(abs(x).at_most(10.0) * -2)
    scale = _power_of_two(n)
    # With d = e^(-2|x|), tanh |x| = (1 - d) / (1 + d). Each of the two is rounded once.
    return (p.fma(scale, scale - 1) / p.fma(scale, scale + 1)).intrinsic("copysign", x)


def log(x: Value) -> Value:
    if x.dtype is not torch.float32:
        return x.intrinsic("log")
    # x = 2^n (1 + f), with 1 + f from sqrt(1/2) to sqrt(2).
    small = x < _TINY
    bits = where(small, x * 2.0**23, x).bits_as(torch.int32)
    exponent = (bits - 0x3F3504F3) >> 23
    f = (bits - (exponent << 23)).bits_as(torch.float32) - 1
    n = where(small, exponent - 23, exponent).to(torch.float32)
    # log(1 + f) = 2 atanh(s) = f - s (f - 2 s^2 / 3 - 2 s^4 / 5 - ...)
    s = f / (f + 2)
    square = s * s
    rest = square.fma(_polynomial(square, [2 / 9, 2 / 7, 2 / 5, 2 / 3]), -f)
    out = n.fma(_LN2_HIGH, s.fma(rest, n * _LN2_LOW) + f)
    odd = where(x.eq(0), -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), out, odd)


def log1p(x: Value) -> Value:
    if x.dtype is not torch.float32:
        return x.libm("log1p")
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded  # what rounding the sum took off its logarithm
    out = log(rounded) + where((rounded > 0) & (rounded < math.inf), lost, 0)
    return where(x.eq(0), x, out)


def sigmoid(x: Value) -> Value:
    return 1 / (exp(-x) + 1)


def sqrt(x: Value) -> Value:
    return x.intrinsic("sqrt")


def maximum(a: Value, b: Value) -> Value:
    """NaN if either is."""
    return where(b.isnan(), b, a.at_least(b)) if _may_be_nan(b) else a.at_least(b)


def minimum(a: Value, b: Value) -> Value:
    return where(b.isnan(), b, a.at_most(b)) if _may_be_nan(b) else a.at_most(b)


def _may_be_nan(x: Value) -> bool:
    return x.dtype.is_floating_point and (x.number is None or math.isnan(x.number))
