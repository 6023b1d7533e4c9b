"""Keeps a cache's position on the device, where the host would otherwise fetch it before it could launch anything."""

import operator
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import sympy
import torch
from sympy.functions.elementary.piecewise import ExprCondPair
from torch.fx import Node
from torch.utils import _pytree as pytree

from turbine_te.dynamo.decompositions import Decompositions
from turbine_te.dynamo.nodes import VALUE_READS, arguments, value_of
from turbine_te.dynamo.program import Function
from turbine_te.dynamo.rewrite import Recorder, recording
from turbine_te.dynamo.sizes import SYMBOLIC, expression, number_as_tensor

aten = torch.ops.aten
_OPERATORS: dict[Any, Callable[..., Any]] = {
    sympy.Add: lambda *terms: reduce(operator.add, terms),
    sympy.Mul: lambda *terms: reduce(operator.mul, terms),
    sympy.And: lambda *terms: reduce(operator.and_, terms),
    sympy.Le: operator.le,
    sympy.Lt: operator.lt,
    sympy.Ge: operator.ge,
    sympy.Gt: operator.gt,
    ExprCondPair: lambda value, condition: (value, condition),
    sympy.Piecewise: lambda *cases: reduce(
        lambda rest, case: case[0].where(case[1], rest), cases[-2::-1], cases[-1][0]
    ),
}


def keep_position_on_device(function: Function) -> None:
    """Only if the numbers that are read are just stored, added to tensors and checked. The checks join the status.

    Writes to state depend on those checks already, and the cache's kernels are safe at any position.
    """
    graph = function.graph
    reads = {expression(node.meta["val"]): node for node in graph.nodes if node.target in VALUE_READS}
    uses = [node for node in graph.nodes if any(each.free_symbols & reads.keys() for each in _formulas(node))]
    if not function.outputs.updates or function.control_flow or not all(_can_stay(node, reads) for node in uses):
        return
    checks = [node for node in uses if node.target is aten._assert_scalar.default]
    for node in (each for each in uses if each not in checks):
        with recording(function, node, Decompositions()) as recorder:
            number = _computed(expression(node.args[1]), reads, recorder)
            recorder.replace(node, recorder.values(node.args[0]) + number if node.target is aten.add.Tensor else number)
    if checks:
        with recording(function, graph.output_node(), Decompositions()) as recorder:
            earlier = function.outputs.status
            status = torch.zeros((), dtype=torch.int32) if earlier is None else recorder.values(earlier)
            # On the host they would have failed before any other.
            for check in reversed(checks):
                function.checks.append(str(check.args[1]))
                status = torch.where(
                    _computed(expression(check.args[0]), reads, recorder), status, len(function.checks)
                )
            function.outputs = function.outputs._replace(status=recorder.node_of(status))
    for node in (*checks, *reads.values()):
        graph.erase_node(node)


def _formulas(node: Node) -> list[Any]:
    return [expression(each) for each in pytree.tree_leaves((node.args, node.kwargs)) if isinstance(each, SYMBOLIC)]


def _can_stay(use: Node, reads: Mapping[Any, Node]) -> bool:
    def is_computable(part: Any) -> bool:
        if part in reads:
            source = value_of(reads[part].args[0])
            return bool(part.is_Symbol and source.dtype == torch.int64 and not source.ndim)
        return part.func in _OPERATORS or isinstance(part, sympy.Integer) or part is sympy.true

    applies = (
        use.target is aten._assert_scalar.default
        or (use.target is aten.full.default and not use.args[0])
        or (use.target is aten.add.Tensor and arguments(use)["alpha"] == 1 and value_of(use).dtype == torch.int64)
    )
    return applies and all(is_computable(part) for each in _formulas(use) for part in sympy.preorder_traversal(each))


def _computed(formula: Any, reads: Mapping[Any, Node], recorder: Recorder) -> Any:
    if formula in reads:
        return recorder.values(reads[formula].args[0])
    if not formula.args:
        return number_as_tensor(True if formula is sympy.true else int(formula))
    return _OPERATORS[formula.func](*(_computed(part, reads, recorder) for part in formula.args))
