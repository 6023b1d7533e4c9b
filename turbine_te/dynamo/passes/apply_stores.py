"""Makes a graph pure without torch's second trace, if all that it writes is whole tensors, by `copy_`."""

from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Graph, Node

from turbine_te.dynamo.program import Function

aten = torch.ops.aten


def are_plain_stores(graph: Graph, writes: list[Node]) -> bool:
    """Whether each write is to a placeholder, of which no view that was taken before is used after."""
    targets: dict[Node, Node] = {node: node for node in graph.find_nodes(op="placeholder")}
    views: dict[Node, set[Node]] = {}  # the placeholders whose memory a node may share
    outdated: set[Node] = set()
    for node in graph.nodes:
        if outdated.intersection(node.all_input_nodes):
            return False
        if node.target is aten.copy_.default and node.args[0] in targets:
            targets[node] = target = targets[node.args[0]]
            outdated.update(view for view, shared in views.items() if target in shared)
        elif _may_be_a_view(node):
            operands = node.all_input_nodes
            views[node] = {
                each
                for operand in operands
                for each in ([targets[operand]] if operand in targets else views.get(operand, ()))
            }
    return all(write in targets for write in writes)


def apply_stores(function: Function) -> None:
    targets: dict[Node, Node] = {}
    latest: dict[Node, Node] = {}
    for node in function.graph.nodes:
        for operand in node.all_input_nodes if latest else ():
            if (target := targets.get(operand, operand)) in latest:
                node.replace_input_with(operand, latest[target])
        if node.target is aten.copy_.default:
            first: Any = node.args[0]
            node.target, targets[node] = aten.copy.default, targets.get(first, first)
            latest[targets[node]] = node
    if latest:
        function.outputs = function.outputs._replace(updates=list((dict(function.outputs.updates) | latest).items()))


def _may_be_a_view(node: Node) -> bool:
    op, example = node.target, node.meta.get("val")
    if node.op != "call_function" or not isinstance(example, torch.Tensor | tuple | list):
        return False
    # An op that is made of others may hand back an argument, whatever its schema says.
    return (
        not isinstance(op, OpOverload)
        or op.is_view
        or op._can_decompose()
        or any(each.alias_info for each in op._schema.returns)
    )
