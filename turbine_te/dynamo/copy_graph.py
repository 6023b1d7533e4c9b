"""Copies the ops of one of torch's graphs into one of ours."""

import operator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from turbine_te.dynamo.passes.apply_autocast import AUTOCAST

_GRAD_REGION = torch.ops.higher_order.wrap_with_set_grad_enabled
_AUTOCAST_REGION = torch.ops.higher_order.wrap_with_autocast


def copy_body(module: GraphModule, graph: Graph, copies: dict[Node, Any], autocast: torch.dtype | None) -> Any:
    """Copies the ops and returns the outputs. Regions that switch gradients or autocast are opened up."""
    for node in module.graph.nodes:
        if node.op == "get_attr" and isinstance(operator.attrgetter(node.target)(module), GraphModule):
            copies[node] = module.get_submodule(node.target)
        elif node.target in (_GRAD_REGION, _AUTOCAST_REGION):
            region, *given = map_arg(node.args[1 if node.target is _GRAD_REGION else 4 :], copies.__getitem__)
            inner = dict(zip(region.graph.find_nodes(op="placeholder"), given, strict=True))
            switches = node.target is _AUTOCAST_REGION and node.args[0] == "cpu"
            dtype = (node.args[1] or torch.bfloat16) if switches and node.args[2] else None
            copies[node] = copy_body(region, graph, inner, dtype if switches else autocast)
        elif node.target is operator.getitem and isinstance(copies[node.args[0]], tuple | list):
            copies[node] = copies[node.args[0]][node.args[1]]
        elif node.target is torch.ops.aten.detach_.default:
            copies[node] = copies[node.args[0]]
        elif node.op not in ("placeholder", "output"):
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].meta[AUTOCAST] = autocast
    return map_arg(module.graph.output_node().args[0], copies.__getitem__)
