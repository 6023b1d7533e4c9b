"""Elementwise ops that are a few simpler ones."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from turbine_te.dynamo.decompositions.tools import in_float, is_negative, own_indices, trailing
from turbine_te.dynamo.rewrite import Rules
from turbine_te.dynamo.sizes import SYMBOLIC, number_as_tensor

aten = torch.ops.aten


def _promoted(left: Any, right: Any) -> tuple[Tensor, Tensor]:
    dtype = torch.result_type(left, right)
    left, right = (x.to(dtype) if isinstance(x, Tensor) else torch.full((), x, dtype=dtype) for x in (left, right))
    return left, right


def _ignoring_nan(extreme: Callable[[Tensor, Tensor], Tensor], left: Tensor, right: Tensor) -> Tensor:
    left, right = _promoted(left, right)
    return torch.where(left != left, right, torch.where(right != right, left, extreme(left, right)))


def _copy_sign(x: Tensor, sign: Any) -> Tensor:
    is_minus = is_negative(sign if isinstance(sign, Tensor) else number_as_tensor(sign, torch.float64))
    return torch.where(is_minus, -x.abs(), x.abs())


def _hypot(left: Tensor, right: Tensor) -> Tensor:
    large, small = torch.maximum(left.abs(), right.abs()), torch.minimum(left.abs(), right.abs())
    length = large * (1 + torch.where(large == 0, 0, small / large).square()).sqrt()
    return torch.where(left.isinf() | right.isinf(), math.inf, length)


def _atan2(y: Tensor, x: Tensor) -> Tensor:
    rise, run = y.abs(), x.abs()
    eighth = torch.where(rise == 0, rise, math.pi / 4)
    angle = torch.where(rise == run, eighth, (rise / run).atan())
    angle = torch.where(is_negative(x), math.pi - angle, angle)
    return torch.where(is_negative(y), -angle, angle)


def _round(x: Tensor, *, decimals: int) -> Tensor:
    factor = 10.0 ** abs(decimals)
    return (x / factor).round() * factor if decimals < 0 else (x * factor).round() / factor


def _decomposed(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A finite float64 other than zero as a fraction from 0.5 up to 1, an exponent, and that power of two."""
    fraction, exponent, power = x.abs(), torch.zeros_like(x, dtype=torch.int32), torch.ones_like(x)
    for step in (2**bit for bit in reversed(range(10))):
        shift = (fraction >= 2.0 ** (step - 1)).int() - (fraction < 2.0**-step).int()
        factor = torch.where(shift > 0, 2.0**step, torch.where(shift < 0, 2.0**-step, torch.ones_like(x)))
        fraction, exponent, power = fraction / factor, exponent + shift * step, power * factor
    return torch.where(x < 0, -fraction, fraction), exponent, power


def _frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    fraction, exponent, _ = _decomposed(x.double())
    is_ordinary = x.isfinite() & (x != 0)
    return torch.where(is_ordinary, fraction.to(x.dtype), x), torch.where(is_ordinary, exponent, 0)


def _next_after(start: Tensor, goal: Tensor) -> Tensor:
    start, goal = _promoted(start, goal)
    info, sign = torch.finfo(start.dtype), torch.where(goal > start, 1, -1)
    fraction, _, power = _decomposed(start.double())
    # Below a power of two, values lie twice as close.
    gap = power * torch.where(fraction * sign == -0.5, info.eps / 4, info.eps / 2)
    moved = start.double() + sign * torch.where(start == 0, 0, gap).clamp(min=info.smallest_normal * info.eps)
    moved = torch.where(start.isinf(), sign.double() * -info.max, moved).to(start.dtype)
    return torch.where(start.isnan() | goal.isnan(), math.nan, torch.where(start == goal, goal, moved))


@own_indices
def _gcd(left: Tensor, right: Tensor) -> Tensor:
    """Euclid's algorithm. With the least remainder of either sign, each step at least halves the number."""
    left, right = (each.abs() for each in _promoted(left, right))
    for _ in range(torch.iinfo(left.dtype).bits):
        is_done = right == 0
        rest = aten.fmod.Tensor(left, right + is_done)
        left, right = torch.where(is_done, left, right), torch.minimum(rest, right - rest)
    return left


@own_indices
def _lcm(left: Tensor, right: Tensor) -> Tensor:
    divisor = torch.gcd(left, right)
    return (left // (divisor + (divisor == 0)) * right).abs()


def _fake_quantize(x: Tensor, scale: Any, zero: Any, lowest: int, highest: int) -> tuple[Tensor, Tensor]:
    steps = (x.float() * (1 / (scale if isinstance(scale, Tensor) else torch.full((), scale)))).round() + zero
    return ((steps.clamp(lowest, highest) - zero) * scale).to(x.dtype), (steps >= lowest) & (steps <= highest)


def _fake_quantize_channels(x: Tensor, scale: Tensor, zero: Tensor, axis: int, *limits: int) -> tuple[Tensor, Tensor]:
    scale, zero = (trailing(each, x.ndim - 1 - axis) for each in (scale, zero))
    return _fake_quantize(x, scale, zero, *limits)


def _cosh(x: Tensor) -> Tensor:
    root = (x.abs() / 2).exp()  # its square overflows before the result does
    return root / 2 * root + 0.5 / root / root


def _leaky_relu(x: Tensor, negative_slope: float = 0.01) -> Any:
    """The engines' own takes the slope as a float32 constant."""
    is_plain = not isinstance(negative_slope, SYMBOLIC) and x.dtype != torch.float64
    return NotImplemented if is_plain else torch.where(x > 0, x, x * negative_slope)


def _fixed_rrelu(x: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, *_random: Any) -> Tensor:
    """Export has refused it in training mode."""
    return torch.nn.functional.leaky_relu(x, (lower + upper) / 2)


def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    return torch.where(x > 0, x * scale, (x * input_scale).expm1() * (alpha * scale))


def _whole_already(x: Tensor) -> Any:
    return NotImplemented if x.is_floating_point() else x


RULES: Rules = {
    **dict.fromkeys((aten.floor.default, aten.ceil.default, aten.round.default, aten.trunc.default), _whole_already),
    aten.hardtanh.default: lambda x, min_val=-1, max_val=1: x.clamp(
        *(each if x.is_floating_point() else int(each) for each in (min_val, max_val))
    ),
    aten.relu.default: lambda x: NotImplemented if x.is_floating_point() else x.clamp(min=0),
    aten.fake_quantize_per_tensor_affine_cachemask.default: _fake_quantize,
    aten.fake_quantize_per_channel_affine_cachemask.default: _fake_quantize_channels,
    aten.fake_quantize_per_tensor_affine.tensor_qparams: lambda *args: _fake_quantize(*args)[0],
    torch.ops.prims.convert_element_type.default: lambda x, dtype: x.to(dtype),
    aten.fmax.default: partial(_ignoring_nan, torch.maximum),
    aten.fmin.default: partial(_ignoring_nan, torch.minimum),
    aten.copysign.Tensor: in_float(_copy_sign),
    aten.copysign.Scalar: in_float(_copy_sign),
    aten.signbit.default: lambda x: is_negative(x) if x.is_floating_point() else x < 0,
    aten.sign.default: lambda x: x if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype),
    aten.angle.default: lambda x: NotImplemented if x.is_complex() else torch.where(x != x, x, (x < 0) * math.pi),
    aten.hypot.default: in_float(_hypot),
    aten.atan2.default: in_float(_atan2),
    aten.round.decimals: in_float(_round),
    aten.exp2.default: in_float(lambda x: 2**x),
    aten.ldexp.Tensor: in_float(lambda x, exponent: x * 2**exponent),
    # In float64, so that a power of the base gives a whole number.
    aten.log2.default: in_float(lambda x: x.log() / math.log(2), torch.float64),
    aten.log10.default: in_float(lambda x: x.log() / math.log(10), torch.float64),
    aten.sinh.default: in_float(lambda x: ((x / 2).expm1() - (-x / 2).expm1()) * (x / 2).cosh()),
    aten.cosh.default: in_float(_cosh),
    aten.atanh.default: in_float(lambda x: (x.log1p() - (-x).log1p()) / 2),
    aten.__lshift__.Tensor: torch.bitwise_left_shift,
    aten.__lshift__.Scalar: torch.bitwise_left_shift,
    aten.__rshift__.Tensor: torch.bitwise_right_shift,
    aten.__rshift__.Scalar: torch.bitwise_right_shift,
    aten.frexp.Tensor: _frexp,
    aten.nextafter.default: _next_after,
    aten.gcd.default: _gcd,
    aten.lcm.default: _lcm,
    aten.leaky_relu.default: _leaky_relu,
    aten.elu.default: in_float(_elu),
    aten.isnan.default: lambda x: NotImplemented if x.is_floating_point() else torch.zeros_like(x, dtype=torch.bool),
    aten.isinf.default: lambda x: (
        x.abs() == math.inf if x.is_floating_point() else torch.zeros_like(x, dtype=torch.bool)
    ),
    aten.rrelu.default: _fixed_rrelu,
    aten.rrelu_with_noise_functional.default: lambda x, noise, *settings: (_fixed_rrelu(x, *settings), noise),
}
