"""Elementwise ops."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from turbine_te.dynamo.decompositions.special import polynomial
from turbine_te.dynamo.decompositions.tools import is_negative
from turbine_te.dynamo.rewrite import Rules, as_is

aten = torch.ops.aten
_WHOLE_BITS = 6


def _trigonometric(combine: Callable[[Tensor, Tensor], Tensor], x: Tensor) -> Any:
    """IREE reduces the angle in float32, which costs a rotary embedding its accuracy at late positions."""
    turns = (x.double() * (2 / math.pi)).add(0.5).floor()
    rest = (x.double() - turns * (math.pi / 2)).to(x.dtype).clamp(-1, 1)
    quadrant = (turns - 4 * (turns / 4).floor()).float()
    square = rest * rest
    sine, cosine = rest * _series(square, 1), _series(square, 0)
    is_odd = (quadrant == 1) | (quadrant == 3)
    sine, cosine = torch.where(is_odd, cosine, sine), torch.where(is_odd, -sine, cosine)
    sign = torch.where(quadrant >= 2, -1.0, 1.0)
    return combine(sine * sign, cosine * sign)


def _series(square: Tensor, first_power: int) -> Tensor:
    """Taylor's series of the cosine, or of the sine over its angle, which is exact enough up to pi / 4."""
    terms = range(9 if square.dtype == torch.float64 else 6)
    return polynomial(square, [(-1) ** term / math.factorial(2 * term + first_power) for term in terms])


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
    is_odd = exponent.remainder(2) == 1
    magnitude = _power_of_positive(base.abs().double(), exponent.double()).to(base.dtype)
    value = torch.where((exponent == 0) | (base.abs() == 1), 1, magnitude)
    has_no_root = (base < 0) & (base > -math.inf) & (exponent != exponent.floor())
    return torch.where(has_no_root, math.nan, torch.where(is_negative(base) & is_odd, -value, value))


def _power_by_number(base: Tensor, exponent: float) -> Any:
    if exponent % 1 == 0:
        return NotImplemented
    return as_is(aten.pow.Tensor_Scalar, torch.where(base == -math.inf, math.inf, base), exponent)


def _power_of_positive(base: Tensor, exponent: Tensor) -> Tensor:
    """IREE's own is inexact even for 5 ** 2. Small whole exponents are applied by squaring."""
    is_whole = (exponent == exponent.floor()) & (exponent.abs() < 2**_WHOLE_BITS)
    bits, product, square = torch.where(is_whole, exponent.abs(), 0).int(), torch.ones_like(base), base
    for bit in range(_WHOLE_BITS):
        product, square = torch.where((bits & (1 << bit)) != 0, product * square, product), square * square
    return torch.where(is_whole, torch.where(exponent < 0, 1 / product, product), (base.log() * exponent).exp())


def _fmod(x: Tensor, divisor: Any) -> Any:
    if not x.is_floating_point():
        return NotImplemented if isinstance(divisor, Tensor) else x.fmod(x.new_full((), divisor))
    rest = x.abs().remainder(abs(divisor))
    return torch.where(is_negative(x), -rest, rest)


def _negate(x: Tensor) -> Any:
    """IREE's own takes integers through float32."""
    return NotImplemented if x.is_floating_point() else x * -1


def _shift(op: Any, x: Tensor, count: Tensor) -> Any:
    """LLVM leaves a count undefined unless it is less than the type's width. In eager, all bits are shifted out."""
    last = 8 * x.itemsize - 1
    fits = (count >= 0) & (count <= last)
    shifted = as_is(op, x, torch.where(fits, count, last))
    return shifted if op is aten.bitwise_right_shift.Tensor else torch.where(fits, shifted, 0)


def _asinh(x: Tensor) -> Tensor:
    size = x.abs()
    small = (size + size * size / (1 + (size * size + 1).sqrt())).log1p()
    value = torch.where(size > 1e4, size.log() + math.log(2), small)
    return torch.where(x < 0, -value, value)


def _acosh(x: Tensor) -> Tensor:
    return torch.where(x > 1e4, x.log() + math.log(2), (x - 1 + (x - 1).sqrt() * (x + 1).sqrt()).log1p())


RULES: Rules = {
    aten.sin.default: partial(_trigonometric, lambda sine, cosine: sine),
    aten.cos.default: partial(_trigonometric, lambda sine, cosine: cosine),
    aten.tan.default: partial(_trigonometric, torch.div),
    aten.maximum.default: partial(_extreme, torch.ge),
    aten.minimum.default: partial(_extreme, torch.le),
    aten.clamp.default: _clamp,
    aten.clamp.Tensor: _clamp,
    aten.eq.Tensor: _equal,
    aten.pow.Tensor_Tensor: _power,
    aten.pow.Tensor_Scalar: _power_by_number,
    aten.fmod.Tensor: _fmod,
    aten.fmod.Scalar: _fmod,
    **{op: partial(_shift, op) for op in (aten.bitwise_left_shift.Tensor, aten.bitwise_right_shift.Tensor)},
    aten.neg.default: _negate,
    aten.asinh.default: _asinh,
    aten.acosh.default: _acosh,
}
