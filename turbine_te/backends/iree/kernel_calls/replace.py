"""Offers each op that has a kernel to a processor's own code, then fuses the calls."""

from collections.abc import Callable

import torch
from torch.fx import Node

from turbine_te.backends.iree.kernel_calls.attention import AttentionCall, find_attention
from turbine_te.backends.iree.kernel_calls.call import call_kernel
from turbine_te.backends.iree.kernel_calls.product import Product, find_product
from turbine_te.backends.iree.kernel_calls.rows import RowKernels, fuse_norm_with_quantization, replace_norm
from turbine_te.dynamo.fusion import unreshaped
from turbine_te.dynamo.passes.fold_constants import FOLD
from turbine_te.dynamo.passes.simplify import simplify
from turbine_te.dynamo.program import Function

aten = torch.ops.aten


def replace_ops(
    function: Function,
    replace_product: Callable[[Node, Product], None],
    replace_attention: Callable[[Node, AttentionCall], None],
    row_kernels: RowKernels,
) -> None:
    for node in list(function.graph.nodes):
        if node.target in (aten.linear.default, torch.ops.turbine_te.scaled_matmul.default):
            if product := find_product(node):
                replace_product(node, product)
        elif node.target is aten.scaled_dot_product_attention.default:
            if attention := find_attention(node):
                replace_attention(node, attention)
        elif node.target in (aten.layer_norm.default, aten.rms_norm.default):
            replace_norm(function, node, row_kernels)
    simplify(function)
    fuse_norm_with_quantization(function)
    # Operands that are constant are prepared ahead of time.
    for node in function.graph.find_nodes(op="call_function", target=call_kernel):
        for operand in node.all_input_nodes:
            unreshaped(operand).meta[FOLD] = True
