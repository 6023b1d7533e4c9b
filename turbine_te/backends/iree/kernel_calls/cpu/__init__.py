"""Calls of the CPU kernels."""

from functools import partial

from turbine_te.backends.iree.kernel_calls.attention import find_attention
from turbine_te.backends.iree.kernel_calls.cpu.attention import replace_attention
from turbine_te.backends.iree.kernel_calls.cpu.batched import find_batched_product, replace_batched_product
from turbine_te.backends.iree.kernel_calls.cpu.broadcasts import unfold_broadcasts
from turbine_te.backends.iree.kernel_calls.cpu.cache import count_in_place, replace_cached_attention, replace_move
from turbine_te.backends.iree.kernel_calls.cpu.last_axis import find_last_axis, replace_last_axis
from turbine_te.backends.iree.kernel_calls.cpu.lookup import find_lookup, replace_lookup
from turbine_te.backends.iree.kernel_calls.cpu.matmul import prepare_single_rows, replace_products
from turbine_te.backends.iree.kernel_calls.cpu.rotary import replace_rotation
from turbine_te.backends.iree.kernel_calls.cpu.windows import replace_windowed_ops
from turbine_te.backends.iree.kernel_calls.norm import find_norm
from turbine_te.backends.iree.kernel_calls.position import keep_position_on_device
from turbine_te.backends.iree.kernel_calls.replace import finish_calls, replace_each
from turbine_te.backends.iree.kernel_calls.rotation import find_rotation
from turbine_te.backends.iree.kernel_calls.rows import RowKernels, replace_norm
from turbine_te.dynamo.nodes import remove_dead_nodes
from turbine_te.dynamo.program import Function
from turbine_te.kernels.cpu.isa import Isa
from turbine_te.kernels.cpu.rows import Rows
from turbine_te.ops.cache import ATTEND_TO_CACHE, MOVE_CACHE


def use_kernels(function: Function, isa: Isa, *, has_cache: bool) -> None:
    if cached := function.graph.find_nodes(op="call_function", target=ATTEND_TO_CACHE):
        for node in cached:
            replace_cached_attention(function, isa, node)
        keep_position_on_device(function)
    for node in function.graph.find_nodes(op="call_function", target=MOVE_CACHE):
        replace_move(function, isa, node)
    remove_dead_nodes(function.graph)
    replace_each(function, find_rotation, partial(replace_rotation, function, isa))
    replace_each(function, find_attention, partial(replace_attention, function, isa))
    rows = RowKernels(partial(Rows, isa))
    replace_windowed_ops(function, isa)
    replace_each(function, find_norm, partial(replace_norm, function, rows))
    replace_products(function, isa, rows)
    replace_each(function, find_batched_product, partial(replace_batched_product, function, isa))
    replace_each(function, find_last_axis, partial(replace_last_axis, function, isa))
    replace_each(function, partial(find_lookup, isa), partial(replace_lookup, function))
    if has_cache:
        count_in_place(function, isa)
    finish_calls(function)
    unfold_broadcasts(function)
    prepare_single_rows(function)
