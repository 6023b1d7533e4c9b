"""Calls of the CPU kernels."""

from functools import partial

from turbine_te.backends.iree.kernel_calls.cpu.attention import replace_attention
from turbine_te.backends.iree.kernel_calls.cpu.cache import replace_cached_attention
from turbine_te.backends.iree.kernel_calls.cpu.matmul import replace_product
from turbine_te.backends.iree.kernel_calls.replace import replace_ops
from turbine_te.backends.iree.kernel_calls.rows import RowKernels
from turbine_te.dynamo.program import Function
from turbine_te.kernels.cpu.isa import Isa
from turbine_te.kernels.cpu.rows import Rows
from turbine_te.ops.cache import ATTEND_TO_CACHE


def use_kernels(function: Function, isa: Isa) -> None:
    for node in function.graph.find_nodes(op="call_function", target=ATTEND_TO_CACHE):
        replace_cached_attention(function, isa, node)
    rows = RowKernels(partial(Rows, isa))
    replace_ops(
        function, partial(replace_product, function, isa, rows), partial(replace_attention, function, isa), rows
    )
