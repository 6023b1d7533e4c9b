"""Functions of float64 values, for which an IREE module has no math library."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from turbine_te.backends.iree.lowerings.routines import routine
from turbine_te.backends.rules.powers import remainder
from turbine_te.dynamo.decompositions.special import polynomial
from turbine_te.dynamo.decompositions.tools import example_of, is_negative
from turbine_te.dynamo.rewrite import Rules

aten = torch.ops.aten
_MANTISSA, _BIAS = 2**52, 1023
_LN2_HEAD = math.floor(math.log(2) * 2**32) / 2**32  # its products with exponents are exact
_LN2_TAIL = 1.9082149292705877e-10
# The remainders of positive numbers, which are exact since each subtraction is.
_LONG_DIVISION = """
util.func @remainders(%left: tensor<?xf64>, %right: tensor<?xf64>) -> tensor<?xf64> {
  %rests = linalg.map ins(%left, %right : tensor<?xf64>, tensor<?xf64>) outs(%left : tensor<?xf64>)
      (%dividend: f64, %divisor: f64, %unused: f64) {
    %half = arith.constant 0.5 : f64
    %greatest = scf.while (%multiple = %divisor) : (f64) -> f64 {
      %twice = arith.addf %multiple, %multiple : f64
      %fits = arith.cmpf ole, %twice, %dividend : f64
      scf.condition(%fits) %multiple : f64
    } do {
    ^double(%multiple: f64):
      %twice = arith.addf %multiple, %multiple : f64
      scf.yield %twice : f64
    }
    %ends:2 = scf.while (%rest = %dividend, %multiple = %greatest) : (f64, f64) -> (f64, f64) {
      %goes_on = arith.cmpf oge, %multiple, %divisor : f64
      scf.condition(%goes_on) %rest, %multiple : f64, f64
    } do {
    ^subtract(%rest: f64, %multiple: f64):
      %fits = arith.cmpf ole, %multiple, %rest : f64
      %less = arith.subf %rest, %multiple : f64
      %next = arith.select %fits, %less, %rest : f64
      %halved = arith.mulf %multiple, %half : f64
      scf.yield %next, %halved : f64, f64
    }
    linalg.yield %ends#0 : f64
  }
  util.return %rests : tensor<?xf64>
}"""


def _two_to(exponent: Tensor) -> Tensor:
    return ((exponent.long() + _BIAS) * _MANTISSA).view(torch.float64)


def _expm1_of_small(x: Tensor) -> Tensor:
    return x * polynomial(x, [1 / math.factorial(term) for term in range(1, 14)])


def _exp(x: Tensor) -> Tensor:
    bounded = torch.where(x == x, x.clamp(-800, 800), 0)
    twos = (bounded / math.log(2) + 0.5).floor()
    half = (twos / 2).floor()  # the whole power may overflow where the result does not
    value = (1 + _expm1_of_small(bounded - twos * _LN2_HEAD - twos * _LN2_TAIL)) * _two_to(half) * _two_to(twos - half)
    return torch.where(x == x, value, x)


def _log1p_of_small(x: Tensor) -> Tensor:
    ratio = x / (2 + x)
    return 2 * ratio * polynomial(ratio * ratio, [1 / term for term in range(1, 24, 2)])


def _log(x: Tensor) -> Tensor:
    is_ordinary = (x > 0) & (x < math.inf)
    bits = (torch.where(is_ordinary, x, 1) * math.sqrt(0.5)).view(torch.int64)
    twos = (bits.div(_MANTISSA, rounding_mode="trunc") - _BIAS + 1).clamp(max=_BIAS).double()
    value = _log1p_of_small(x / _two_to(twos) - 1) + twos * _LN2_TAIL + twos * _LN2_HEAD
    return torch.where(is_ordinary, value, torch.where(x == 0, -math.inf, torch.where(x < 0, math.nan, x)))


def _tanh(x: Tensor) -> Tensor:
    rise = (2 * x.clamp(-20, 20)).expm1()
    return rise / (rise + 2)


def _round(x: Tensor) -> Tensor:
    low = x.floor()
    return torch.where((x - low > 0.5) | ((x - low == 0.5) & (low / 2 != (low / 2).floor())), low + 1, low)


def _power(base: Tensor, exponent: Any) -> Tensor:
    if isinstance(exponent, int | float) and abs(exponent) in range(1, 9):
        product = math.prod([base] * (int(abs(exponent)) - 1), start=base)
        return product if exponent > 0 else 1 / product
    return base ** base.new_full((), exponent)


def _fmod(x: Tensor, divisor: Any) -> Tensor:
    x, divisor = torch.broadcast_tensors(x, divisor if isinstance(divisor, Tensor) else x.new_full((), divisor))
    is_defined = x.isfinite() & (divisor.abs() > 0)
    divides = is_defined & divisor.isfinite()  # on any others the loops would not end
    left, right = (torch.where(divides, each.abs(), 1).reshape(-1) for each in (x, divisor))
    rest = routine(_LONG_DIVISION, left, right, result=example_of(torch.empty_like, left)).reshape(x.shape)
    return torch.where(divides, torch.where(is_negative(x), -rest, rest), torch.where(is_defined, x, math.nan))


def _missing(x: Tensor, *_args: Any, **_kwargs: Any) -> Tensor:
    raise NotImplementedError("IREE cannot compute it in float64; convert the operand to float32")


def _of_doubles(rule: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Any:
    return rule(x, *args, **kwargs) if x.dtype == torch.float64 else NotImplemented


_LACKING = (aten.acos, aten.asin, aten.atan, aten.erf, aten.gelu)
_FUNCTIONS: Rules = {
    **{packet.default: _missing for packet in _LACKING},
    aten.exp.default: _exp,
    aten.expm1.default: lambda x: torch.where(x.abs() < 0.34, _expm1_of_small(x), x.exp() - 1),
    aten.log.default: _log,
    aten.log1p.default: lambda x: torch.where(x.abs() < 0.29, _log1p_of_small(x), (1 + x).log()),
    aten.sigmoid.default: lambda x: 1 / (1 + (-x).exp()),
    aten.tanh.default: _tanh,
    aten.round.default: _round,
    **dict.fromkeys((aten.fmod.Tensor, aten.fmod.Scalar), _fmod),
    **dict.fromkeys((aten.remainder.Tensor, aten.remainder.Scalar), remainder),
    aten.pow.Tensor_Scalar: _power,
}
RULES: Rules = {op: partial(_of_doubles, rule) for op, rule in _FUNCTIONS.items()}
