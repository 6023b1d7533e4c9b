"""Replaces products, attention, norms and quantization by calls of the tuned CPU kernels, where those apply."""

import torch

from turbine_te.backends.iree.kernel_calls.attention import replace_attention
from turbine_te.backends.iree.kernel_calls.call import call_kernel
from turbine_te.backends.iree.kernel_calls.matmul import replace_product
from turbine_te.backends.iree.kernel_calls.rows import fuse_norm_with_quantization, replace_norm
from turbine_te.dynamo.passes.simplify import simplify
from turbine_te.dynamo.program import Function
from turbine_te.kernels.cpu.isa import Isa

__all__ = ["call_kernel", "use_kernels"]

aten = torch.ops.aten
_REPLACERS = {
    aten.linear.default: replace_product,
    torch.ops.turbine_te.scaled_matmul.default: replace_product,
    aten.scaled_dot_product_attention.default: replace_attention,
    aten.layer_norm.default: replace_norm,
    aten.rms_norm.default: replace_norm,
}


def use_kernels(function: Function, isa: Isa) -> None:
    for node in list(function.graph.nodes):
        if node.target in _REPLACERS:
            _REPLACERS[node.target](function, node, isa)
    simplify(function)
    fuse_norm_with_quantization(function)
