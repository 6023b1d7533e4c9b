"""Computes symbolic numbers, such as dynamic sizes, as 0-d tensors."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import onnx_ir as ir
import sympy
from onnxscript import opset19 as op

from turbine_te.backends.formulas import FLOAT_FUNCTIONS, simpler

_INT, _FLOAT, _BOOL = ir.DataType.INT64, ir.DataType.DOUBLE, ir.DataType.BOOL
_CHAINS = {
    "Add": op.Add,
    "Mul": op.Mul,
    "Min": op.Min,
    "Max": op.Max,
    "And": op.And,
    "Or": op.Or,
    "Mod": op.Mod,
    "PythonMod": op.Mod,
    "BitwiseFn_bitwise_and": op.BitwiseAnd,
    "BitwiseFn_bitwise_or": op.BitwiseOr,
    # Mod follows the divisor's sign, as in Python, so the division that is left is exact.
    "FloorDiv": lambda left, right: op.Div(op.Sub(left, op.Mod(left, right)), right),
    "CleanDiv": op.Div,
}
_COMPARISONS = {
    "Equality": op.Equal,
    "Unequality": lambda left, right: op.Not(op.Equal(left, right)),
    "StrictLessThan": op.Less,
    "LessThan": op.LessOrEqual,
    "StrictGreaterThan": op.Greater,
    "GreaterThan": op.GreaterOrEqual,
}
_FLOAT_FUNCTIONS = {
    "ToFloat": op.Identity,
    "IntTrueDiv": op.Div,
    "FloatTrueDiv": op.Div,
    "FloatPow": op.Pow,
    **{kind: getattr(op, name.capitalize()) for kind, name in FLOAT_FUNCTIONS.items()},
}
_ROUNDINGS = {"TruncToInt": op.Identity, "FloorToInt": op.Floor, "CeilToInt": op.Ceil}


class Scalars:
    """Yields int64, float64 and boolean values, each computed once."""

    def __init__(self) -> None:
        self.sources: dict[sympy.Basic, Callable[[], tuple[Any, ir.DataType]]] = {}
        self._values: dict[Any, ir.Value] = {}

    def __call__(self, formula: sympy.Basic, dtype: ir.DataType | None = None) -> Any:
        key = (formula, type(formula), dtype)  # sympy takes 1 and 1.0 for equal
        if key not in self._values:
            if dtype is None:
                value, dtype = self.sources[formula]() if formula in self.sources else self._compute(formula)
            elif (value := self(formula)).dtype != dtype:
                value = op.Cast(value, to=dtype)
            value.dtype, value.shape = dtype, ir.Shape([])
            self._values[key] = value
        return self._values[key]

    def _compute(self, formula: Any) -> tuple[Any, ir.DataType]:
        kind, args = type(formula).__name__, formula.args
        if formula in (sympy.true, sympy.false):
            return op.Constant(value=ir.tensor(bool(formula))), _BOOL
        if formula.is_Integer:
            return op.Constant(value_int=max(-(2**63), min(int(formula), 2**63 - 1))), _INT
        if formula.is_Number:
            return op.Constant(value=ir.tensor(float(formula), dtype=_FLOAT)), _FLOAT
        if kind in _CHAINS or kind in _COMPARISONS:
            values = self._promoted(args)
            return (
                (reduce(_CHAINS[kind], values), values[0].dtype)
                if kind in _CHAINS
                else (_COMPARISONS[kind](*values), _BOOL)
            )
        if kind in _FLOAT_FUNCTIONS:
            return _FLOAT_FUNCTIONS[kind](*(self(each, _FLOAT) for each in args)), _FLOAT
        if kind in _ROUNDINGS:
            return op.Cast(_ROUNDINGS[kind](self(args[0], _FLOAT)), to=_INT), _INT
        if kind == "Not":
            return op.Not(self(args[0])), _BOOL
        if kind == "Piecewise":
            *values, chosen = self._promoted([piece.expr for piece in args])
            dtype = chosen.dtype
            for piece, value in reversed(list(zip(args, values, strict=False))):
                chosen = op.Where(self(piece.cond), value, chosen)
            return chosen, dtype
        value = self(simpler(formula))
        return value, value.dtype

    def _promoted(self, formulas: Any) -> list[Any]:
        has_float = any(self(formula).dtype == _FLOAT for formula in formulas)
        return [self(formula, _FLOAT if has_float else None) for formula in formulas]
