"""Calls of the kernel for embeddings. With dynamic sizes, IREE's own code copies one element at a time."""

import torch
from torch.fx import Node

from turbine_te.backends.iree.kernel_calls.call import FLOATS, calling, has_fixed_sizes
from turbine_te.dynamo.nodes import value_of
from turbine_te.dynamo.program import Function
from turbine_te.dynamo.sizes import static
from turbine_te.kernels.cpu.isa import Isa
from turbine_te.kernels.cpu.lookup import Lookup


def find_lookup(isa: Isa, node: Node) -> Lookup | None:
    if node.target is not torch.ops.aten.embedding.default:
        return None
    table, indices = value_of(node.args[:2])
    applies = table.dtype in FLOATS and has_fixed_sizes(*table.shape) and static(indices.numel()) is None
    return Lookup(isa, int(table.shape[0]), int(table.shape[1]), table.dtype) if applies else None


def replace_lookup(function: Function, node: Node, kernel: Lookup) -> None:
    with calling(function, node) as caller:
        table, indices = caller.recorder.values(node.args[:2])
        results = [(value_of(node).shape, table.dtype)]
        caller.recorder.replace(node, caller.call(kernel, [indices.numel()], [table, indices.long()], results)[0])
