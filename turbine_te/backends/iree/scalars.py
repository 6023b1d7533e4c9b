"""Computes symbolic numbers, such as dynamic sizes, on the host."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import sympy
from iree.compiler import ir
from iree.compiler.dialects import arith

from turbine_te.backends.formulas import FLOAT_FUNCTIONS, simpler

_CHAINS = {
    "Add": ("addi", "addf"),
    "Mul": ("muli", "mulf"),
    "Min": ("minsi", "minimumf"),
    "Max": ("maxsi", "maximumf"),
    "And": ("andi", ""),
    "Or": ("ori", ""),
    "FloorDiv": ("floordivsi", ""),
    "CleanDiv": ("floordivsi", ""),
    "BitwiseFn_bitwise_and": ("andi", ""),
    "BitwiseFn_bitwise_or": ("ori", ""),
}
_COMPARISONS = {
    "Equality": ("eq", "OEQ"),
    "Unequality": ("ne", "UNE"),
    "StrictLessThan": ("slt", "OLT"),
    "LessThan": ("sle", "OLE"),
    "StrictGreaterThan": ("sgt", "OGT"),
    "GreaterThan": ("sge", "OGE"),
}
_ROUNDINGS = {"TruncToInt": "trunc", "FloorToInt": "floor", "CeilToInt": "ceil"}


def create(name: str, result: ir.Type | str, *operands: ir.Value) -> ir.Value:
    result = ir.Type.parse(result) if isinstance(result, str) else result
    return ir.Operation.create(name, [result], list(operands)).result


def constant(value: float, type_name: str) -> ir.Value:
    return arith.constant(ir.Type.parse(type_name), value)


class Scalars:
    """Yields i64, f64 and i1 values at the current insertion point, each computed once."""

    def __init__(self) -> None:
        self.sources: dict[sympy.Basic, Callable[[], ir.Value]] = {}
        self._values: dict[Any, ir.Value] = {}

    def __call__(self, formula: sympy.Basic) -> ir.Value:
        key = (formula, type(formula))  # sympy takes 1 and 1.0 for equal
        if key not in self._values:
            self._values[key] = self.sources[formula]() if formula in self.sources else self._compute(formula)
        return self._values[key]

    def index(self, formula: sympy.Basic) -> ir.Value:
        return create("arith.index_cast", "index", self(formula))

    def as_float(self, formula: sympy.Basic) -> ir.Value:
        value = self(formula)
        return value if _is_float(value) else create("arith.sitofp", "f64", value)

    def _compute(self, formula: Any) -> ir.Value:
        kind, args = type(formula).__name__, formula.args
        if formula in (sympy.true, sympy.false):
            return constant(int(bool(formula)), "i1")
        if formula.is_Integer:
            # Larger numbers come only from bounds that no size can reach.
            return constant(max(-(2**63), min(int(formula), 2**63 - 1)), "i64")
        if formula.is_Number:
            return constant(float(formula), "f64")
        if kind in _CHAINS:
            values = self._promoted(args)
            name = _CHAINS[kind][_is_float(values[0])]
            return reduce(lambda left, right: create(f"arith.{name}", left.type, left, right), values)
        if kind in _COMPARISONS:
            left, right = self._promoted(args)
            integer, floating = _COMPARISONS[kind]
            if _is_float(left):
                return arith.cmpf(arith.CmpFPredicate[floating], left, right)
            return arith.cmpi(arith.CmpIPredicate[integer], left, right)
        if kind in _ROUNDINGS:
            return _to_integer(self.as_float(args[0]), _ROUNDINGS[kind])
        if kind in FLOAT_FUNCTIONS:
            return create(f"math.{FLOAT_FUNCTIONS[kind]}", "f64", self.as_float(args[0]))
        return self._compute_special(formula, kind, args)

    def _compute_special(self, formula: Any, kind: str, args: Any) -> ir.Value:
        match kind:
            case "Not":
                return create("arith.xori", "i1", self(args[0]), self(sympy.true))
            case "Mod" | "PythonMod":
                quotient = create("arith.floordivsi", "i64", self(args[0]), self(args[1]))
                return create("arith.subi", "i64", self(args[0]), create("arith.muli", "i64", quotient, self(args[1])))
            case "FloatPow":
                return create("math.powf", "f64", *map(self.as_float, args))
            case "IntTrueDiv" | "FloatTrueDiv":
                return create("arith.divf", "f64", *map(self.as_float, args))
            case "ToFloat":
                return self.as_float(args[0])
            case "Piecewise":
                values = self._promoted([piece.expr for piece in args])
                chosen = values.pop()
                for piece, value in reversed(list(zip(args, values, strict=False))):
                    chosen = arith.select(self(piece.cond), value, chosen)
                return chosen
        return self(simpler(formula))

    def _promoted(self, formulas: Any) -> list[ir.Value]:
        values = [self(formula) for formula in formulas]
        return [self.as_float(formula) for formula in formulas] if any(map(_is_float, values)) else values


def _to_integer(value: ir.Value, rounding: str) -> ir.Value:
    """IREE's host code cannot convert a float64, so the integer is shifted into the low bits and read from there."""
    down, up = (create(f"math.{name}", "f64", value) for name in ("floor", "ceil"))
    is_negative = arith.cmpf(arith.CmpFPredicate.OLT, value, constant(0.0, "f64"))
    whole = arith.select(is_negative, up, down) if rounding == "trunc" else down if rounding == "floor" else up
    shift = constant(1.5 * 2**52, "f64")
    bits = (create("arith.bitcast", "i64", each) for each in (create("arith.addf", "f64", whole, shift), shift))
    return create("arith.subi", "i64", *bits)


def _is_float(value: ir.Value) -> bool:
    return str(value.type) == "f64"
