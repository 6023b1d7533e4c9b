"""Offers each op that has a kernel to a processor's own code, then fuses the calls."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from torch.fx import Node

from turbine_te.backends.iree.kernel_calls.attention import AttentionCall, find_attention
from turbine_te.backends.iree.kernel_calls.call import call_kernel
from turbine_te.backends.iree.kernel_calls.norm import find_norm
from turbine_te.backends.iree.kernel_calls.product import Product, find_product
from turbine_te.backends.iree.kernel_calls.rows import (
    RowKernels,
    drop_unused_norms,
    fuse_norm_with_quantization,
    replace_norm,
)
from turbine_te.dynamo.fusion import unreshaped
from turbine_te.dynamo.nodes import remove_dead_nodes
from turbine_te.dynamo.passes.fold_constants import FOLD
from turbine_te.dynamo.passes.simplify import simplify
from turbine_te.dynamo.program import Function

Found = TypeVar("Found")


def replace_ops(
    function: Function,
    replace_product: Callable[[Node, Product], None],
    replace_attention: Callable[[Node, AttentionCall], None],
    row_kernels: RowKernels,
) -> None:
    replace_each(function, find_norm, partial(replace_norm, function, row_kernels))
    for node in list(function.graph.nodes):
        if product := find_product(node):
            replace_product(node, product)
        elif attention := find_attention(node):
            replace_attention(node, attention)
    finish_calls(function)


def replace_each(
    function: Function, find: Callable[[Node], Found | None], replace: Callable[[Node, Found], None]
) -> None:
    for node in list(function.graph.nodes):
        if not node._erased and (found := find(node)):
            replace(node, found)
    remove_dead_nodes(function.graph)


def finish_calls(function: Function) -> None:
    simplify(function)
    fuse_norm_with_quantization(function)
    drop_unused_norms(function)
    # Operands that are constant are prepared ahead of time.
    for node in function.graph.find_nodes(op="call_function", target=call_kernel):
        for operand in node.all_input_nodes:
            unreshaped(operand).meta[FOLD] = True
