"""Puts symbolic numbers into arguments directly, so that no tensor is kept alive just for its shape."""

import sympy
import torch
from torch.fx import Node
from torch.fx.node import map_arg

from turbine_te.dynamo.nodes import VALUE_READS, remove_dead_nodes
from turbine_te.dynamo.program import Function
from turbine_te.dynamo.sizes import SYMBOLIC, expression

aten = torch.ops.aten
# Facts for the tracer alone. Every bound that matters at run time also arrives as an assertion.
_HINTS = (
    aten._assert_tensor_metadata.default,
    aten.sym_constrain_range.default,
    aten.sym_constrain_range_for_size.default,
)


def inline_sizes(function: Function) -> None:
    def inline(node: Node) -> object:
        value = node.meta.get("val")
        if isinstance(value, SYMBOLIC):
            formula = expression(value)
            if formula.is_Integer or formula in (sympy.true, sympy.false):
                return int(formula) if formula.is_Integer else bool(formula)
        return value if isinstance(value, (*SYMBOLIC, int, float)) else node

    for node in list(function.graph.nodes):
        node.args, node.kwargs = map_arg((node.args, node.kwargs), inline)  # type: ignore[arg-type]
        is_settled = node.target is aten._assert_scalar.default and node.args[0] is True
        is_known = node.target in VALUE_READS and not isinstance(node.meta.get("val"), SYMBOLIC)
        if node.target in _HINTS or is_settled:
            function.graph.erase_node(node)
        elif is_known:
            node.target = aten.alias.default
        elif node.target is aten._assert_async.default:
            node.target, node.args = aten._assert_async.msg, (node.args[0], "an assertion in the model failed")
    remove_dead_nodes(function.graph)
