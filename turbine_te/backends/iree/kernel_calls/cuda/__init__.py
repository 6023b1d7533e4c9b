"""Calls of the CUDA kernels."""

from functools import partial

from turbine_te.backends.iree.kernel_calls.cuda.alignment import mark_unaligned
from turbine_te.backends.iree.kernel_calls.cuda.attention import replace_attention
from turbine_te.backends.iree.kernel_calls.cuda.cache import replace_cached_attention
from turbine_te.backends.iree.kernel_calls.cuda.joint import join_products
from turbine_te.backends.iree.kernel_calls.cuda.matmul import replace_product
from turbine_te.backends.iree.kernel_calls.position import keep_position_on_device
from turbine_te.backends.iree.kernel_calls.replace import replace_ops
from turbine_te.backends.iree.kernel_calls.rows import RowKernels
from turbine_te.dynamo.program import Function
from turbine_te.kernels.cuda.gpu import Gpu
from turbine_te.kernels.cuda.rows import MAX_WIDTH, Rows
from turbine_te.ops.cache import ATTEND_TO_CACHE


def use_kernels(function: Function, gpu: Gpu) -> None:
    if cached := function.graph.find_nodes(op="call_function", target=ATTEND_TO_CACHE):
        for node in cached:
            replace_cached_attention(function, gpu, node)
        keep_position_on_device(function)
    rows = RowKernels(partial(Rows, gpu), MAX_WIDTH)
    replace_ops(
        function, partial(replace_product, function, gpu, rows), partial(replace_attention, function, gpu), rows
    )
    join_products(function)
    mark_unaligned(function)
