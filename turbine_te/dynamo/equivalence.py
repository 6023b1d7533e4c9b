"""Decides whether a graph with dynamic sizes also computes what was traced with some of them fixed."""

from collections.abc import Hashable, Mapping
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.fx.node import map_aggregate
from torch.utils import _pytree as pytree

from turbine_te.dynamo.nodes import CHECKS, argument_key, is_identity
from turbine_te.dynamo.program import STORED, Function
from turbine_te.dynamo.regions import CONTROL_FLOW
from turbine_te.dynamo.sizes import SYMBOLIC, expression
from turbine_te.ops.iree import TRACE

Fixed = Mapping[sympy.Symbol, int]  # sizes, by the symbols of their axes


def covers(general: Function, special: Function, fixed: Fixed) -> bool:
    """False may be said of graphs that do agree; True is never said of graphs that do not."""
    numbers: dict[Hashable, int] = {}
    if general.result_spec != special.result_spec:
        return False
    # The general graph may have more conditions, such as that a product of sizes is not 1, if ordinary sizes meet them.
    own, others = _conditions(general, fixed), _conditions(special, fixed)
    hints = {each: sympy.Integer(special.sizes.shape_env.optimization_hint(each)) for each in special.sizes.dimensions}  # type: ignore[union-attr]
    example = {axis.symbol: axis.size.xreplace(hints) for axis in special.sizes.axes}
    if not others <= own or any(each.xreplace(example) is not sympy.true for each in own - others):
        return False
    return _number(general, fixed, numbers) == _number(special, fixed, numbers)


def shapes_hold(function: Function, values: Mapping[sympy.Symbol, int]) -> bool:
    """Whether running the graph's ops at these values of its symbols gives the shapes that the graph declares."""

    def concrete(item: Any) -> Any:
        if isinstance(item, SYMBOLIC):
            return item.node.pytype(expression(item).xreplace(values))
        return results[item] if isinstance(item, Node) else item

    results: dict[Node, Any] = {}
    try:
        with torch._subclasses.FakeTensorMode():
            for node in function.graph.nodes:
                declared = [each for each in pytree.tree_leaves(node.meta.get("val")) if isinstance(each, torch.Tensor)]
                if node.target in CONTROL_FLOW:
                    results[node] = [
                        torch.empty(list(map(concrete, each.shape)), dtype=each.dtype) for each in declared
                    ]
                    if not all(shapes_hold(region, values) for region in node.args[0]):
                        return False
                elif node.op == "placeholder" and declared:
                    results[node] = torch.empty([concrete(size) for size in declared[0].shape], dtype=declared[0].dtype)
                elif node.op == "call_function" and declared:
                    args, kwargs = map_aggregate((node.args, node.kwargs), concrete)
                    results[node] = node.target(*args, **kwargs)
                    found = [each.shape for each in pytree.tree_leaves(results[node]) if isinstance(each, torch.Tensor)]
                    if found != [tuple(map(concrete, each.shape)) for each in declared]:
                        return False
    except Exception:  # any op may refuse the sizes, in its own way
        return False
    return True


def _conditions(function: Function, fixed: Fixed) -> set[sympy.Basic]:
    sizes = {symbol: sympy.Integer(size) for symbol, size in fixed.items()}
    return {each.condition.xreplace(sizes) for each in function.sizes.requirements()} - {sympy.true}


def _number(function: Function, fixed: Fixed, numbers: dict[Hashable, int]) -> Hashable:
    """Gives nodes that compute the same value the same number, and returns the numbers of the outputs and checks."""
    sizes = {symbol: sympy.Integer(size) for symbol, size in fixed.items()}
    formulas: dict[sympy.Expr, Hashable] = {}
    numbered: dict[Node, Hashable] = {node: ("stored", node.meta[STORED]) for node in function.stored}
    numbered.update({node: ("input", index) for index, node in enumerate(function.inputs)})

    def leaf(item: Any) -> Hashable:
        if isinstance(item, Node):
            return numbered[item]
        formula = expression(item)
        if formula not in formulas:
            value = function.sizes.in_axes(formula).xreplace(sizes)
            formulas[formula] = argument_key(item.node.pytype(value)) if value.is_number else value
        return formulas[formula]

    def same(left: Any, right: Any) -> bool:
        return argument_key(left, leaf) == argument_key(right, leaf)

    checks, traces = set(), []
    for node in function.graph.nodes:
        if node.op == "get_attr":
            numbered[node] = node  # it is never taken to match
        elif node.op == "call_function" and is_identity(node, same):
            numbered[node] = numbered[node.args[0]]
        elif node.op == "call_function":
            shapes = [getattr(each, "shape", each) for each in pytree.tree_leaves(node.meta.get("val"))]
            args: Any = node.args
            if node.target in CONTROL_FLOW:
                args = (
                    [numbers.setdefault(_number(each, fixed, numbers), len(numbers)) for each in args[0]],
                    *args[1:],
                )
            key = (node.target, argument_key((args, node.kwargs, shapes), leaf))
            numbered[node] = numbers.setdefault(key, len(numbers))
            if node.target in CHECKS:
                checks.add(numbered[node])
            elif node.target is TRACE:
                traces.append(numbered[node])
    input_shapes = [getattr(node.meta["val"], "shape", None) for node in function.inputs]
    return argument_key((input_shapes, function.outputs), leaf), frozenset(checks), tuple(traces)
