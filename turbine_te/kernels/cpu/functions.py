"""Elementwise functions on float32 vectors."""

import math
from collections.abc import Callable, Sequence

from turbine_te.kernels.cpu.builder import Value

_LN2_HIGH = 0.693359375  # few bits, so that its product with an exponent is exact
_ROUNDER = 1.5 * 2**23 + 127  # adding it leaves a biased exponent in the low bits


def exp_of_negative(x: Value) -> Value:
    """exp(x) for x <= 0, within two units in the last place; zero where the result would be subnormal."""
    x = x.at_least(-88.0)
    biased = x.fma(math.log2(math.e), _ROUNDER)
    exponent = biased - _ROUNDER
    rest = exponent.fma(_LN2_HIGH - math.log(2), exponent.fma(-_LN2_HIGH, x))
    series = _polynomial(rest, [1 / math.factorial(power) for power in range(8)])
    return series * (biased.bitcast("i32") << 23).bitcast("f32")


def sigmoid(x: Value) -> Value:
    tail = exp_of_negative(0.0 - x.math("absf"))
    return (x < 0).select(tail, 1.0) / (tail + 1)


def gelu(x: Value) -> Value:
    """x times the normal distribution, whose tail is formula 26.2.17 of Abramowitz and Stegun (within 7.5e-8)."""
    t = 1.0 / x.math("absf").fma(0.2316419, 1.0)
    series = [0.319381530, -0.356563782, 1.781477937, -1.821255978, 1.330274429]
    tail = t * _polynomial(t, [term / math.sqrt(2 * math.pi) for term in series]) * exp_of_negative(x * x * -0.5)
    return x * (x < 0).select(tail, 1.0 - tail)


def gelu_tanh(x: Value) -> Value:
    slope = 2 * math.sqrt(2 / math.pi)
    return x * sigmoid(x * (x * x).fma(0.044715 * slope, slope))


def capped(x: Value, cap: float) -> Value:
    """Squashed to within `cap`, unless that is 0."""
    return (x / cap).math("tanh") * cap if cap else x


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Horner's rule; the constant term comes first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total


# The operations of a formula.
OPERATIONS: dict[str, Callable[..., Value]] = {
    "abs": lambda x: x.math("absf"),
    "add": Value.__add__,
    "at_least": Value.at_least,
    "at_most": Value.at_most,
    "div": Value.__truediv__,
    "gelu": gelu,
    "gelu_tanh": gelu_tanh,
    "leaky_relu": lambda x, slope: (x > 0).select(x, x * slope),
    "mul": Value.__mul__,
    "neg": lambda x: x * -1.0,
    "relu": lambda x: x.at_least(0.0),
    "sigmoid": sigmoid,
    "silu": lambda x: x * sigmoid(x),
    "sub": Value.__sub__,
    "tanh": lambda x: x.math("tanh"),
}
