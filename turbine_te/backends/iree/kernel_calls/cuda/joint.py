"""Joins the calls of products that read the same few rows, as those for a token's query, key and value do."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from torch.fx import Node

from turbine_te.backends.iree.kernel_calls.call import call_kernel
from turbine_te.dynamo.nodes import ancestors
from turbine_te.dynamo.passes.fold_constants import is_static
from turbine_te.dynamo.program import STORED, Function
from turbine_te.kernels.cuda.joint import MAX_PARTS, JointMatmul
from turbine_te.kernels.cuda.matmul import Matmul
from turbine_te.kernels.cuda.tiling import FEW_ROWS


class _Call(NamedTuple):
    node: Any
    shared: tuple[Node, ...]  # x and its scales
    own: list[Node]


def join_products(function: Function) -> None:
    groups: dict[Hashable, list[_Call]] = defaultdict(list)
    for node in function.graph.find_nodes(op="call_function", target=call_kernel):
        kernel = node.args[0]
        if isinstance(kernel, Matmul) and kernel.rows and kernel.rows <= FEW_ROWS and not kernel.epilogue:
            x, weight, *rest = node.args[3]
            call = _Call(node, (x, rest.pop(0)) if kernel.x_scale else (x,), [weight, *rest])
            # Only what is computed from weights alone can be moved up to the first call.
            if all(
                STORED in each.meta or (each.op == "call_function" and is_static(each)) for each in ancestors(call.own)
            ):
                groups[call.shared, kernel.tile].append(call)
    for calls in groups.values():
        for start in range(0, len(calls) - 1, MAX_PARTS):
            _join(calls[start : start + MAX_PARTS])


def _join(calls: Sequence[_Call]) -> None:
    first, own = calls[0].node, [operand for call in calls for operand in call.own]
    for node in sorted(each for each in ancestors(own) if each > first):
        first.prepend(node)
    kernel = JointMatmul(first.args[0].gpu, tuple(call.node.args[0] for call in calls))
    first.args = (kernel, kernel.workgroups(), [], [*calls[0].shared, *own])
    first.meta["val"] = [call.node.meta["val"][0] for call in calls]
    for place, call in enumerate(calls[1:], start=1):
        for item in list(call.node.users):
            item.args = (first, place)
        first.graph.erase_node(call.node)
