"""Elementwise ops."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from turbine_te.backends.iree.lowerings.casts import HALVES, in_float32
from turbine_te.backends.rules.powers import integer_power
from turbine_te.backends.rules.signs import atan2, is_negative
from turbine_te.dynamo.rewrite import Rules, as_is

aten = torch.ops.aten


def _with_number(op: Any, left: Any, right: Any, *args: Any, **kwargs: Any) -> Any:
    """A Python number may only come second, and must not be rounded to a narrow tensor's type."""
    if isinstance(left, Tensor) and isinstance(right, Tensor):
        return NotImplemented
    dtype = torch.result_type(left, right)
    if not isinstance(left, Tensor):
        wide = torch.float32 if dtype in HALVES else dtype
        result = op(torch.full((), left, dtype=wide), right.to(wide), *args, **kwargs)
    elif left.dtype in (*HALVES, torch.int8, torch.uint8, torch.bool):
        result = op(left.to(torch.float32 if dtype.is_floating_point else torch.int64), right, *args, **kwargs)
    else:
        return NotImplemented
    return result.to(dtype) if dtype.is_floating_point == result.is_floating_point() else result


def _trigonometric(combine: Callable[[Tensor, Tensor], Tensor], x: Tensor) -> Any:
    """IREE reduces the angle in float32, which costs a rotary embedding its accuracy at late positions."""
    if x.dtype.is_complex or x.dtype == torch.float64:
        return NotImplemented
    turns = (x.double() * (2 / math.pi)).add(0.5).floor()
    rest = (x.double() - turns * (math.pi / 2)).float().clamp(-1, 1)
    quadrant = (turns - 4 * (turns / 4).floor()).float()
    square = rest * rest
    sine, cosine = rest * _series(square, 1), _series(square, 0)
    is_odd = (quadrant == 1) | (quadrant == 3)
    sine, cosine = torch.where(is_odd, cosine, sine), torch.where(is_odd, -sine, cosine)
    sign = torch.where(quadrant >= 2, -1.0, 1.0)
    return combine(sine * sign, cosine * sign).to(x.dtype if x.is_floating_point() else torch.float32)


def _series(square: Tensor, first_power: int) -> Tensor:
    """Taylor's series of the cosine, or of the sine over its angle, which float32 cannot tell from it up to pi / 4."""
    total = torch.zeros_like(square)
    for term in reversed(range(6)):
        total = total * square + (-1) ** term / math.factorial(2 * term + first_power)
    return total


def _extreme(beats: Callable[[Any, Any], Tensor], left: Tensor, right: Any) -> Any:
    """A NaN on either side wins."""
    dtype = torch.result_type(left, right)
    if not dtype.is_floating_point:
        return NotImplemented
    left = left.to(dtype)
    right = right.to(dtype) if isinstance(right, Tensor) else torch.full((), right, dtype=dtype)
    return torch.where(beats(left, right) | (left != left), left, right)


def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Any:  # named as in the op's schema
    if not x.is_floating_point():
        return NotImplemented
    x = x if min is None else _extreme(torch.ge, x, min)
    return x if max is None else _extreme(torch.le, x, max)


def _equal(left: Tensor, right: Any) -> Any:
    """IREE takes a tensor to equal itself, which a NaN does not."""
    return ~(left != right) if left.is_floating_point() else NotImplemented


def _power(base: Tensor, exponent: Tensor) -> Any:
    if not torch.result_type(base, exponent).is_floating_point:
        return integer_power(base, exponent)
    is_odd = exponent.remainder(2) == 1
    magnitude = as_is(aten.pow.Tensor_Tensor, base.abs(), exponent)
    value = torch.where((exponent == 0) | (base.abs() == 1), 1, magnitude)
    has_no_root = (base < 0) & (base > -math.inf) & (exponent != exponent.floor())
    return torch.where(has_no_root, math.nan, torch.where(is_negative(base) & is_odd, -value, value))


def _fmod(x: Tensor, divisor: Any) -> Any:
    if not x.is_floating_point():
        return NotImplemented
    rest = x.abs().remainder(abs(divisor))
    return torch.where(is_negative(x), -rest, rest)


def _asinh(x: Tensor) -> Tensor:
    size = x.abs()
    small = (size + size * size / (1 + (size * size + 1).sqrt())).log1p()
    value = torch.where(size > 1e4, size.log() + math.log(2), small)
    return torch.where(x < 0, -value, value)


def _acosh(x: Tensor) -> Tensor:
    return torch.where(x > 1e4, x.log() + math.log(2), (x - 1 + (x - 1).sqrt() * (x + 1).sqrt()).log1p())


def _in_float(rule: Callable[..., Tensor]) -> Callable[..., Any]:
    return lambda *args: in_float32(rule, *args) if args[0].dtype in HALVES else rule(*args)


_ARITHMETIC = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor, aten.mul.Scalar, aten.div.Scalar)
RULES: Rules = {
    **{op: partial(_with_number, op) for op in _ARITHMETIC},
    aten.sin.default: partial(_trigonometric, lambda sine, cosine: sine),
    aten.cos.default: partial(_trigonometric, lambda sine, cosine: cosine),
    aten.tan.default: partial(_trigonometric, torch.div),
    aten.maximum.default: partial(_extreme, torch.ge),
    aten.minimum.default: partial(_extreme, torch.le),
    aten.clamp.default: _clamp,
    aten.clamp.Tensor: _clamp,
    aten.eq.Tensor: _equal,
    aten.pow.Tensor_Tensor: _power,
    aten.atan2.default: _in_float(atan2),
    aten.fmod.Tensor: _fmod,
    aten.fmod.Scalar: _fmod,
    aten.asinh.default: _in_float(_asinh),
    aten.acosh.default: _in_float(_acosh),
    aten.log10.default: lambda x: torch.log(x) / math.log(10),
}
