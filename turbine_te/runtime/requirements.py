"""Evaluates a manifest's conditions on sizes, for an engine that may run other nodes before its own checks."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from turbine_te.runtime.manifest import ValueSpec, Variant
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


def is_formula(formula: Any, inputs: Sequence[ValueSpec]) -> bool:
    match formula:
        case ["size", int(index), axis] if 0 <= index < len(inputs):
            shape = inputs[index].shape
            return axis is None if shape is None else type(axis) is int and 0 <= axis < len(shape)
        case [str(name), *operands]:
            return name in OPERATIONS and all(is_formula(each, inputs) for each in operands)
    return type(formula) is int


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
        try:
            holds = evaluate(condition)
        except (ArithmeticError, TypeError):  # as for a divisor of zero
            holds = False
        if not holds:
            raise SizeError(message)
