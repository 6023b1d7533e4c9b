"""Calls of the CUDA kernels."""

from functools import partial

from turbine_te.backends.iree.kernel_calls.cuda.alignment import mark_unaligned
from turbine_te.backends.iree.kernel_calls.cuda.attention import replace_attention
from turbine_te.backends.iree.kernel_calls.cuda.matmul import replace_product
from turbine_te.backends.iree.kernel_calls.cuda.rows import drop_unused_norms
from turbine_te.backends.iree.kernel_calls.replace import replace_ops
from turbine_te.backends.iree.kernel_calls.rows import RowKernels
from turbine_te.dynamo.program import Function
from turbine_te.kernels.cuda.gpu import Gpu
from turbine_te.kernels.cuda.rows import MAX_WIDTH, Rows


def use_kernels(function: Function, gpu: Gpu) -> None:
    rows = RowKernels(partial(Rows, gpu), MAX_WIDTH)
    replace_ops(
        function, partial(replace_product, function, gpu, rows), partial(replace_attention, function, gpu), rows
    )
    drop_unused_norms(function)
    mark_unaligned(function)
