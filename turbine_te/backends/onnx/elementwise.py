"""Elementwise ops that ONNX lacks, or at which the library's spelling differs from eager."""

import math
from typing import Any

import torch
from torch import Tensor

from turbine_te.backends.rules.powers import remainder
from turbine_te.dynamo.decompositions.tools import in_float
from turbine_te.dynamo.rewrite import Rules

aten = torch.ops.aten


def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Any:  # named as in the op's schema
    """The library takes bounds for float32, and Clip's missing bound would make infinity finite."""
    if x.dtype == torch.float64 or not x.is_floating_point():
        x = x if min is None else x.maximum(x.new_full((), min))
        return x if max is None else x.minimum(x.new_full((), max))
    if min is not None and max is not None:
        return NotImplemented
    return x.clamp(-math.inf if min is None else min, math.inf if max is None else max)


def _fmod(x: Tensor, divisor: Any) -> Any:
    """onnxruntime's goes through float64."""
    return NotImplemented if x.is_floating_point() else x - x.div(divisor, rounding_mode="trunc") * divisor


def _log1p(x: Tensor) -> Tensor:
    """The quotient undoes the rounding of the sum."""
    total = 1 + x
    return torch.where((total == 1) | (x == math.inf), x, total.log() * (x / (total - 1)))


def _expm1(x: Tensor) -> Tensor:
    power = x.exp()
    return torch.where(power == 1, x, torch.where(x.abs() < 1, (power - 1) * (x / power.log()), power - 1))


RULES: Rules = {
    aten.clamp.default: _clamp,
    aten.remainder.Tensor: remainder,
    aten.remainder.Scalar: remainder,
    aten.fmod.Tensor: _fmod,
    aten.fmod.Scalar: _fmod,
    aten.log1p.default: in_float(_log1p),
    aten.expm1.default: in_float(_expm1),
}
