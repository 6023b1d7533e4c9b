"""Exact powers of integers."""

from typing import Any

import torch
from torch import Tensor

from turbine_te.dynamo.rewrite import Rules

aten = torch.ops.aten


def integer_power(base: Any, exponent: Any) -> Any:
    """By repeated squaring. An engine that goes through float64 loses bits above 2**53."""
    dtype = torch.result_type(base, exponent)
    if dtype.is_floating_point or dtype == torch.bool:
        return NotImplemented
    bits = exponent.bit_length() if isinstance(exponent, int) else 63
    base, exponent = (each.long() if isinstance(each, Tensor) else torch.full((), each) for each in (base, exponent))
    result, square = torch.ones_like(base + exponent), base
    for bit in range(bits):
        result, square = torch.where((exponent & (1 << bit)) != 0, result * square, result), square * square
    return torch.where((exponent < 0) & (base.abs() != 1), 0, result).to(dtype)


RULES: Rules = dict.fromkeys((aten.pow.Tensor_Tensor, aten.pow.Tensor_Scalar, aten.pow.Scalar), integer_power)
