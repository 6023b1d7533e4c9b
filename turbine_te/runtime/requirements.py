"""Evaluates a manifest's conditions on sizes, for an engine that may run other nodes before its own checks."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from turbine_te.runtime.manifest import Variant
from turbine_te.runtime.session import SizeError

# A formula is a number, ["size", input, axis], or one of these names followed by its operands.
OPERATIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "Min": min,
    "Max": max,
    "FloorDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "StrictLessThan": operator.lt,
    "LessThan": operator.le,
    "StrictGreaterThan": operator.gt,
    "GreaterThan": operator.ge,
    "And": lambda *conditions: all(conditions),
    "Or": lambda *conditions: any(conditions),
    "Not": operator.not_,
}


def check_sizes(variant: Variant, values: Sequence[Any]) -> None:
    def evaluate(formula: Any) -> Any:
        if not isinstance(formula, list):
            return formula
        name, *operands = formula
        if name == "size":
            index, axis = operands
            return values[index] if axis is None else values[index].shape[axis]
        return OPERATIONS[name](*map(evaluate, operands))

    for condition, message in variant.requirements:
        if not evaluate(condition):
            raise SizeError(message)
