"""Finds the elementwise work after a node that its kernel can do as well. Back ends decide what to do with it."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from turbine_te.dynamo.nodes import arguments, value_of
from turbine_te.dynamo.sizes import same_shape, static

aten = torch.ops.aten
# The leaves of a formula: the node itself, a constant, a tensor of the node's size, and one value for each column.
SOURCE, NUMBER, TENSOR, COLUMN = "source", "number", "tensor", "column"
_UNARY = {getattr(aten, name).default: name for name in ("abs", "gelu", "neg", "relu", "sigmoid", "silu", "tanh")}
_BINARY = {
    getattr(getattr(aten, name), kind): name for name in ("add", "sub", "mul", "div") for kind in ("Tensor", "Scalar")
}
_MAX_STEPS = 40  # a longer formula would not stay in registers


class Step(NamedTuple):
    op: str
    operands: tuple[int, ...] = ()  # the places of earlier steps
    number: str = ""  # in hexadecimal, so that 0.0 and -0.0 differ


@dataclass(frozen=True)
class Formula:
    """How `last` follows from a node that has no other use. Each tensor or column takes the next of `others`."""

    steps: tuple[Step, ...]
    others: tuple[Node, ...]
    shapes: tuple[torch.Size, ...]  # that each of `others` is broadcast to
    last: Node


@dataclass(frozen=True)
class Epilogue:
    """A formula in which each step takes the one before and, if it is binary, the next of `others`."""

    steps: tuple[str, ...]
    others: tuple[Node, ...]
    last: Node


def find_formula(node: Node, columns: int) -> Formula:
    """The longest, for a node that is a matrix of so many columns in memory."""
    *_, longest = _Search(node, columns).formulas()
    return longest


def find_epilogue(node: Node, supported: Collection[str]) -> Epilogue:
    found = Epilogue((), (), node)
    for formula in _Search(node, None).formulas():
        names, previous = [], 0
        for place, step in enumerate(formula.steps):
            if step.op not in (SOURCE, TENSOR):
                rest = [formula.steps[each].op for each in step.operands if each != previous]
                if step.op not in supported or rest != [TENSOR] * (len(step.operands) - 1):
                    return found
                names.append(step.op)
                previous = place
        found = Epilogue(tuple(names), formula.others, formula.last)
    return found


def unreshaped(node: Any) -> Node:
    """The node that holds the same memory, for a kernel that needs no shape."""
    while node.target is aten.reshape.default:
        node = node.args[0]
    return node  # type: ignore[no-any-return]


class _Unfit(Exception):
    pass


class _Search:
    def __init__(self, node: Node, columns: int | None) -> None:
        self._node, self._columns, self._dtype = node, columns, value_of(node).dtype
        self._steps, self._places = [Step(SOURCE)], {node: 0}
        self._others: list[Node] = []
        self._shapes: list[torch.Size] = []

    def formulas(self) -> Iterator[Formula]:
        """Takes in users in the graph's order, and yields whenever only the latest has a use left."""
        latest, pending = self._node, set[Node]()
        while len(self._steps) <= _MAX_STEPS:
            if not pending and value_of(latest).dtype == self._dtype and self._places[latest] == len(self._steps) - 1:
                yield Formula(tuple(self._steps), tuple(self._others), tuple(self._shapes), latest)
            pending.update(latest.users)
            if not pending:
                return
            pending.remove(latest := min(pending))
            try:
                self._places[latest] = self._take(latest)
            except _Unfit:
                return

    def _take(self, node: Node) -> int:
        op, example = node.target, node.meta.get("val")
        if not isinstance(example, torch.Tensor) or example.dtype not in (self._dtype, torch.float32):
            raise _Unfit
        args: Any = node.args
        if op in (aten.reshape.default, aten._to_copy.default):  # formulas are computed in float32 throughout
            return self._places[args[0]]
        if op in _UNARY:
            is_approximate = arguments(node).get("approximate") == "tanh"
            return self._add("gelu_tanh" if is_approximate else _UNARY[op], self._places[args[0]])
        if op in _BINARY and arguments(node).get("alpha", 1) == 1:
            return self._add(_BINARY[op], *(self._operand(each, example.shape) for each in args[:2]))
        if op is aten.pow.Tensor_Scalar and isinstance(args[1], int | float) and args[1] in (2, 3):
            square = self._add("mul", self._places[args[0]], self._places[args[0]])
            return square if args[1] == 2 else self._add("mul", square, self._places[args[0]])
        if op is aten.leaky_relu.default:
            return self._add("leaky_relu", self._places[args[0]], self._number(arguments(node)["negative_slope"]))
        if op is aten.clamp.default:
            place = self._places[args[0]]
            for name, bound in (("at_least", arguments(node)["min"]), ("at_most", arguments(node)["max"])):
                place = place if bound is None else self._add(name, place, self._number(bound))
            return place
        raise _Unfit

    def _operand(self, operand: Any, shape: torch.Size) -> int:
        if not isinstance(operand, Node):
            return self._number(operand)
        example = value_of(operand)
        is_whole = same_shape(example.shape, shape)
        if operand in self._places and is_whole:
            return self._places[operand]
        if operand in self._places:
            raise _Unfit
        if is_whole and example.dtype == self._dtype:
            return self._leaf(TENSOR, operand, shape)
        sizes = [static(size) for size in example.shape]
        varying = len(sizes) - next((axis for axis, size in enumerate(sizes) if size != 1), len(sizes))
        period = static(math.prod(tail := shape[len(shape) - varying :]))
        if not (self._columns and period) or self._columns % period:
            raise _Unfit
        return self._leaf(COLUMN, operand, tail)

    def _number(self, number: Any) -> int:
        if not isinstance(number, int | float) or not abs(number) <= torch.finfo(torch.float32).max:
            raise _Unfit
        self._steps.append(Step(NUMBER, number=float(number).hex()))
        return len(self._steps) - 1

    def _leaf(self, kind: str, node: Node, shape: torch.Size) -> int:
        self._others.append(node)
        self._shapes.append(shape)
        return self._add(kind)

    def _add(self, op: str, *operands: int) -> int:
        self._steps.append(Step(op, operands))
        return len(self._steps) - 1
