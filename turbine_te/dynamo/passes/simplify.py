"""Removes ops that change nothing, joins chains of reshapes or permutes, and computes equal values once."""

from collections.abc import Hashable
from typing import Any

import torch
from torch.fx import Node

from turbine_te.dynamo.nodes import VALUE_READS, argument_key, is_identity, remove_dead_nodes, value_of
from turbine_te.dynamo.program import Function
from turbine_te.dynamo.sizes import same_shape
from turbine_te.dynamo.unbacked import unify_sizes
from turbine_te.ops.iree import TRACE

aten = torch.ops.aten


def simplify(function: Function) -> None:
    seen: dict[Hashable, Node] = {}
    for node in list(function.graph.nodes):
        if node.op != "call_function" or node.target in (*VALUE_READS, TRACE):
            continue
        _join_with_producer(node)
        equal = _equal_argument(node)
        if equal is None:
            equal = seen.setdefault((node.target, argument_key((node.args, node.kwargs))), node)
        if equal is not node:
            unify_sizes(node.meta.get("val"), equal.meta.get("val"))
            equal.meta["same_as"] = [
                *equal.meta.get("same_as", ()),
                node.meta.get("val"),
                *node.meta.get("same_as", ()),
            ]
            node.replace_all_uses_with(equal)
            function.graph.erase_node(node)
    remove_dead_nodes(function.graph)


def _join_with_producer(node: Node) -> None:
    args: Any = node.args
    if node.target is aten.reshape.default and args[0].target is node.target:
        node.args = (args[0].args[0], args[1])
    elif node.target is aten.permute.default and args[0].target is node.target:
        source, order = args[0].args
        node.args = (source, [order[axis] for axis in args[1]])


def _equal_argument(node: Node) -> Node | None:
    args: Any = node.args
    if is_identity(node, same_shape):
        return args[0]  # type: ignore[no-any-return]
    if node.target is aten.permute.default and all(axis % len(args[1]) == place for place, axis in enumerate(args[1])):
        return args[0]  # type: ignore[no-any-return]
    if node.target is aten.slice_scatter.default:
        whole, part = value_of(args[:2])
        if whole.dtype == part.dtype and same_shape(whole.shape, part.shape):
            return args[1]  # type: ignore[no-any-return]
    return None
