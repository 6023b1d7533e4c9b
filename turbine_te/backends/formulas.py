"""Spells the rarer functions of symbolic numbers with the few that each back end computes itself."""

import math
from collections.abc import Callable
from typing import Any

import sympy
from torch.utils._sympy import functions

from turbine_te.errors import ExportError


def _round(x: Any) -> Any:
    """Halves go to the even neighbour, as in Python."""
    low = functions.FloorToInt(x)
    rest = x - functions.ToFloat(low)
    return low + sympy.Piecewise((1, rest > 0.5), (0, rest < 0.5), (functions.PythonMod(low, 2), True))


def _whole_power(base: Any, exponent: Any) -> Any:
    if exponent.is_Integer and exponent > 0:
        return sympy.Mul(*[base] * int(exponent), evaluate=False)
    if not (base.is_integer and exponent.is_integer and exponent.is_nonnegative):
        return functions.FloatPow(base, exponent)
    factors = [
        (base**place, functions.PythonMod(functions.FloorDiv(exponent, place), 2)) for place in (1, 2, 4, 8, 16, 32)
    ]
    return sympy.Mul(*(1 + bit * (power - 1) for power, bit in factors), evaluate=False)


def _log2(x: Any) -> Any:
    """Exact at powers of two, where rounding up or down would show an error."""
    rough = functions.OpaqueUnaryFn_log(x) * (1 / math.log(2))
    nearest = functions.ToFloat(functions.FloorToInt(rough + 0.5))
    return sympy.Piecewise((nearest, sympy.Eq(functions.FloatPow(2.0, nearest), x, evaluate=False)), (rough, True))


_SPELLINGS: dict[str, Callable[..., Any]] = {
    "Abs": lambda x: sympy.Max(x, -x, evaluate=False),
    "Identity": lambda x: x,
    "ITE": lambda condition, yes, no: (condition & yes) | (~condition & no),
    "Where": lambda condition, yes, no: sympy.Piecewise((yes, condition), (no, True)),
    "ModularIndexing": lambda x, divisor, modulus: functions.PythonMod(functions.FloorDiv(x, divisor), modulus),
    "Pow": _whole_power,
    "PowByNatural": _whole_power,
    "RoundToInt": _round,
    "TruncToFloat": lambda x: functions.ToFloat(functions.TruncToInt(x)),
    "floor": lambda x: functions.FloorToInt(x, evaluate=False),
    "ceiling": lambda x: functions.CeilToInt(x, evaluate=False),
    "OpaqueUnaryFn_log2": _log2,
}
# Functions of one float64, by the name that MLIR and, capitalized, ONNX give them.
FLOAT_FUNCTIONS = {f"OpaqueUnaryFn_{name}": name for name in ("sqrt", "log", "exp")}


def simpler(formula: Any) -> Any:
    if (spell := _SPELLINGS.get(type(formula).__name__)) is None:
        raise ExportError(
            f"the size or number {formula} cannot be computed at run time", remedy="compute it with tensors"
        )
    return spell(*formula.args)
