"""Special functions, by series in float64."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from turbine_te.dynamo.decompositions.tools import in_float
from turbine_te.dynamo.rewrite import Rules

aten = torch.ops.aten
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # those of even index, from 2
_SHIFT = 12  # the asymptotic series are accurate from here on


def polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """The constant term comes first."""
    total = torch.full_like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _first_terms(x: Tensor) -> Tensor:
    return x.unsqueeze(-1) + torch.arange(_SHIFT)


def _log_gamma_of_positive(x: Tensor) -> Tensor:
    far = x + _SHIFT
    series = polynomial(1 / (far * far), [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]) / far
    return (far - 0.5) * far.log() - far + math.log(2 * math.pi) / 2 + series - _first_terms(x).log().sum(-1)


def _zeta_of_positive(power: int, x: Tensor) -> Tensor:
    """Hurwitz's, by the Euler-Maclaurin formula. For a power of 1 it is the digamma function negated."""
    far = x + _SHIFT
    factors = [
        b / math.factorial(2 * k) * math.prod(range(power, power + 2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)
    ]
    integral = -far.log() if power == 1 else far ** (1 - power) / (power - 1)
    rest = far**-power * (0.5 + polynomial(1 / (far * far), factors) / far)
    return (_first_terms(x) ** -power).sum(-1) + integral + rest


def _reflected(function: Callable[[Tensor], Tensor], sign: int, x: Tensor) -> Tensor:
    """Extends a function to negative values, by its recurrence and with no trigonometry."""
    fraction = x - x.floor()
    first, second, third = function(torch.stack([torch.where(x < 0, fraction, x), x.floor() + 1 - x, 1 + x.abs()]))
    return torch.where(x < 0, first + sign * (second - third), first)


def _log_gamma(x: Tensor) -> Tensor:
    value = torch.where((x == 1) | (x == 2), 0, _reflected(_log_gamma_of_positive, 1, x))
    return torch.where(x.isinf(), math.inf, value)


def _polygamma(order: int, x: Tensor) -> Tensor:
    power = order + 1
    value = _reflected(partial(_zeta_of_positive, power), (-1) ** power, x) * (
        (-1) ** power * float(math.factorial(order))
    )
    if order > 1:
        return torch.where((x <= 0) & (x == x.floor()), (-1) ** power * math.inf, value)
    return value if order else torch.where(x == 0, -1 / x, torch.where((x < 0) & (x == x.floor()), math.nan, value))


def _incomplete_gamma(is_upper: bool, a: Tensor, x: Tensor) -> Tensor:
    """The tail that leads away from the peak, integrated over log(t / x) by the double exponential rule."""
    step, goes_up = 1 / 32, x >= a + 1
    nodes = torch.arange(-128, 129, dtype=x.dtype) * step
    distances = (math.pi / 2 * nodes.sinh()).exp() / ((x - a).abs() + x.sqrt()).unsqueeze(-1)
    shifts = torch.where(goes_up.unsqueeze(-1), distances.clamp(max=700), -distances)
    heights = (a.unsqueeze(-1) * shifts - x.unsqueeze(-1) * shifts.expm1()).exp()
    area = (heights * distances * nodes.cosh()).sum(-1) * (step * math.pi / 2)
    is_limit = (x == 0) | (a == 0) | x.isinf() | a.isinf()
    tail = torch.where(is_limit, 0, area * (a * x.log() - x - _log_gamma_of_positive(a)).exp())
    value = torch.where((goes_up | (a == 0)) == is_upper, tail, 1 - tail)
    return torch.where((a >= 0) & (x >= 0) & ~(is_limit & (a == x)), value, math.nan)


def _scaled_erfc(x: Tensor) -> Tensor:
    """exp(x * x) * erfc(x) for x >= 0, as an integral by the midpoint rule, corrected for the integrand's pole."""
    step = 0.5
    nodes = (torch.arange(14, dtype=x.dtype) + 0.5) * step
    terms = (-nodes * nodes).exp() / (nodes * nodes + (x * x).unsqueeze(-1))
    near = x.clamp(max=math.pi / step)
    pole = torch.where(x < math.pi / step, 2 * (near * near).exp() / (1 + (2 * math.pi / step * near).exp()), 0)
    return torch.where(x == math.inf, 0, 2 * step / math.pi * x * terms.sum(-1) + pole)


def _erfc(x: Tensor) -> Tensor:
    tail = _scaled_erfc(x.abs()) * (-x * x).exp()
    return torch.where(x < 0, 2 - tail, tail)


def _erfinv(y: Tensor) -> Tensor:
    """Newton's method on the logarithm of erfc, from Winitzki's approximation."""
    size = y.abs()
    logarithm, target = (-size * size).log1p(), (-size).log1p()
    middle = 2 / (math.pi * 0.147) + logarithm / 2
    x = ((middle * middle - logarithm / 0.147).sqrt() - middle).clamp(min=0).sqrt()
    for _ in range(3):
        scaled = _scaled_erfc(x)
        x = (x + (scaled.log() - x * x - target) * scaled * (math.sqrt(math.pi) / 2)).abs()
    small = math.sqrt(math.pi) / 2 * size * polynomial(math.pi * size * size, (1, 1 / 12, 7 / 480))
    x = torch.where(size == 1, math.inf, torch.where(size < 1e-3, small, x))
    return torch.where(y < 0, -x, x)


def _bessel_i0(x: Tensor) -> Tensor:
    """The mean of exp(x cos t), which the midpoint rule gets exactly wherever the result is finite."""
    angles = (torch.arange(128, dtype=x.dtype) + 0.5) * (math.pi / 128)
    size = torch.where(x.isfinite(), x.abs().clamp(max=1000), math.nan)
    return size.exp() * (size.unsqueeze(-1) * (angles.cos() - 1)).exp().mean(-1)


def _window(weights: Sequence[float], length: int, periodic: bool = True, *given: float, **options: Any) -> Tensor:
    """A sum of cosines of alternating sign."""
    angles = torch.arange(length, dtype=torch.float64) * (2 * math.pi) / torch.sym_max(length - (not periodic), 1)
    terms = (
        (-1) ** order * weight * (order * angles).cos() for order, weight in enumerate((*given, *weights[len(given) :]))
    )
    values = torch.where(torch.full((), length) == 1, 1, sum(terms, torch.zeros(())))
    return values.to(options.get("dtype") or torch.get_default_dtype())


_WINDOWS = {aten.hann_window: (0.5, 0.5), aten.hamming_window: (0.54, 0.46), aten.blackman_window: (0.42, 0.5, 0.08)}
_FUNCTIONS: Rules = {
    aten.lgamma.default: _log_gamma,
    aten.digamma.default: partial(_polygamma, 0),
    aten.polygamma.default: _polygamma,
    aten.igamma.default: partial(_incomplete_gamma, False),
    aten.igammac.default: partial(_incomplete_gamma, True),
    aten.erfc.default: _erfc,
    aten.special_erfcx.default: lambda x: torch.where(x < 0, 2 * (x * x).exp() - _scaled_erfc(-x), _scaled_erfc(x)),
    aten.erfinv.default: _erfinv,
    aten.i0.default: _bessel_i0,
}
RULES: Rules = {
    **{op: in_float(rule, torch.float64) for op, rule in _FUNCTIONS.items()},
    **{
        getattr(packet, form): partial(_window, weights)
        for packet, weights in _WINDOWS.items()
        for form in packet.overloads()
        if "out" not in form
    },
}
