"""Conversions. Those of FP8 are integer arithmetic: IREE's own lose negative NaNs and misround some subnormals."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from turbine_te.backends.rules.promotion import HALVES
from turbine_te.dynamo.rewrite import Rules
from turbine_te.recipe import FP8_DTYPES

aten = torch.ops.aten

_NAN_CODE = 0x7F
_OVERFLOW_CODES = {torch.float8_e4m3fn: 0x7E, torch.float8_e5m2: 0x7C}  # the largest value, and infinity


def in_float32(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Eager computes on half-precision values in float32; IREE would compute in their own type."""
    dtype = kwargs.get("dtype") or args[0].dtype
    if dtype not in HALVES:
        return NotImplemented
    widened = [arg.float() if isinstance(arg, Tensor) and arg.is_floating_point() else arg for arg in args]
    return op(*widened, **{name: value for name, value in kwargs.items() if name != "dtype"}).to(dtype)


def _convert(x: Tensor, *, dtype: torch.dtype | None = None, **_placement: Any) -> Any:
    if dtype in (None, x.dtype):
        return x
    if x.dtype in FP8_DTYPES:
        return _decode(x).to(dtype)
    if dtype in FP8_DTYPES:
        return _encode(x.float(), dtype)
    if any(each.is_floating_point and each.itemsize == 1 for each in (x.dtype, dtype)):
        raise NotImplementedError(f"there is no exact conversion from {x.dtype} to {dtype}")
    if x.is_floating_point() and dtype in (torch.uint8, torch.uint16):
        return x.int().to(dtype)  # IREE's direct conversion drops the upper bound of a clamp before it
    return NotImplemented


def _layout(dtype: torch.dtype) -> tuple[int, int, float]:
    """The mantissa bits that float32 has more, the difference of the exponent biases as a code, and the least step."""
    info = torch.finfo(dtype)
    mantissa = -int(math.log2(info.eps))
    return 23 - mantissa, (126 + int(math.log2(info.smallest_normal))) << mantissa, info.smallest_normal * info.eps


def _encode(x: Tensor, dtype: torch.dtype) -> Tensor:
    dropped, rebias, step = _layout(dtype)
    bits, magnitude = x.view(torch.int32), x.abs()
    unsigned = torch.where(x == x, bits & 0x7FFFFFFF, 0)
    odd = _shift_right(unsigned, dropped) & 1
    normal = _shift_right(unsigned + odd + (2 ** (dropped - 1) - 1), dropped) - rebias
    is_small = magnitude < torch.finfo(dtype).smallest_normal
    subnormal = (torch.where(is_small, magnitude, 0.0) / step).round().int()
    code = torch.where(is_small, subnormal, normal.clamp(max=_OVERFLOW_CODES[dtype]))
    code = torch.where(x == x, code, _NAN_CODE)
    return torch.where(bits < 0, code - 128, code).to(torch.int8).view(dtype)


def _decode(codes: Tensor) -> Tensor:
    dropped, rebias, step = _layout(codes.dtype)
    signed, overflow = codes.view(torch.int8).int(), _OVERFLOW_CODES[codes.dtype]
    code = signed & 0x7F
    normal = ((code + rebias) * 2**dropped).view(torch.float32)
    value = torch.where(code < 2 ** (23 - dropped), code.float() * step, normal)
    value = torch.where(value > torch.finfo(codes.dtype).max, math.inf, value)
    value = torch.where(code > overflow, math.nan, value)
    return torch.where(signed < 0, -value, value)


def _shift_right(x: Tensor, count: int) -> Tensor:
    return torch.bitwise_right_shift(x, torch.full((), count, dtype=x.dtype))


RULES: Rules = {aten._to_copy.default: _convert}
