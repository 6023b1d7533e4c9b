"""Exact powers and quotients of integers."""

from typing import Any

import torch
from torch import Tensor

from turbine_te.dynamo.rewrite import Rules

aten = torch.ops.aten


def _power(base: Any, exponent: Any) -> Any:
    """By repeated squaring. An engine that goes through float64 loses bits above 2**53."""
    dtype = torch.result_type(base, exponent)
    if isinstance(exponent, float) and abs(exponent) == 0.5:  # eager's roots differ from its powers at -0 and -inf
        return base.sqrt() if exponent > 0 else base.rsqrt()
    if dtype.is_floating_point or dtype == torch.bool:
        return NotImplemented
    bits = exponent.bit_length() if isinstance(exponent, int) else 63
    base, exponent = (each.long() if isinstance(each, Tensor) else torch.full((), each) for each in (base, exponent))
    result, square = torch.ones_like(base + exponent), base
    for bit in range(bits):
        result, square = torch.where((exponent & (1 << bit)) != 0, result * square, result), square * square
    return torch.where((exponent < 0) & (base.abs() != 1), 0, result).to(dtype)


def _floor_quotient(x: Tensor, divisor: Tensor, *, rounding_mode: str | None) -> Any:
    """Rounded down from the exact remainder, since the quotient of floats may round up to a whole number."""
    if rounding_mode != "floor":
        return x / divisor if rounding_mode is None else NotImplemented
    if not x.is_floating_point():
        quotient = x.div(divisor, rounding_mode="trunc")
        return quotient - ((quotient * divisor != x) & ((x < 0) != (divisor < 0))).to(x.dtype)
    rest = x.fmod(divisor)
    quotient = ((x - rest) / divisor).round() - ((rest != 0) & ((rest < 0) != (divisor < 0))).to(x.dtype)
    return torch.where(divisor == 0, x / divisor, quotient)


def remainder(x: Tensor, divisor: Any) -> Any:
    """With the divisor's sign, for an engine that has only `fmod` of floats."""
    if not x.is_floating_point():
        return NotImplemented
    rest = x.fmod(divisor)
    return torch.where((rest != 0) & ((rest < 0) != (divisor < 0)), rest + divisor, rest)


RULES: Rules = {
    aten.pow.Tensor_Tensor: _power,
    aten.pow.Tensor_Scalar: _power,
    aten.pow.Scalar: _power,
    aten.div.Tensor_mode: _floor_quotient,
}
