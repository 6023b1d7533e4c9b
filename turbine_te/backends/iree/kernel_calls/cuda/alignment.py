"""Finds the kernels that may be handed a buffer at an odd address, where a wide access would fault.

IREE aligns what it allocates. But it passes a contiguous slice as a pointer into the whole, and has a kernel write
straight into the tensor that its result is joined to.
"""

import math
import operator
from collections.abc import Collection
from dataclasses import replace
from itertools import compress
from typing import Any

import torch
from torch.fx import Node

from turbine_te.backends.iree.kernel_calls.call import call_kernel
from turbine_te.backends.iree.kernel_calls.cuda.views import start_of
from turbine_te.dynamo.nodes import arguments, value_of
from turbine_te.dynamo.overrides import overridden
from turbine_te.dynamo.program import Function
from turbine_te.dynamo.sizes import expression, static
from turbine_te.kernels.cuda.binary import ALIGNMENT
from turbine_te.kernels.cuda.hopper import HopperMatmul

aten = torch.ops.aten
_PARTS = (aten.slice.Tensor, aten.select.int)
_JOINS = (aten.cat.default, aten.slice_scatter.default, aten.select_scatter.default, aten.constant_pad_nd.default)
_KEEPS = (aten.reshape, aten.view, aten.unsqueeze, aten.permute, aten.expand, aten.repeat, aten.flip, aten._to_copy)


def mark_unaligned(function: Function, odd_inputs: Collection[Node] = ()) -> None:
    calls = function.graph.find_nodes(op="call_function", target=call_kernel)
    odd_results = {*odd_inputs, *(item for node in calls for item in node.users if _may_be_joined_oddly(item))}
    for node in reversed(calls):
        kernel, _, sizes, operands = node.args
        is_written_oddly = not odd_results.isdisjoint(node.users)
        if is_written_oddly:
            odd_results.update(operands[len(operands) - kernel.overwritten_operands :])
        if is_written_oddly or any(_may_start_oddly(operand, odd_results) for operand in operands):
            if isinstance(kernel, HopperMatmul):
                kernel, rows = kernel.plain(), sizes or [kernel.rows]
                node.update_arg(1, kernel.workgroups(*rows))
                node.meta["val"] = node.meta["val"][:1]  # no scratch
            node.update_arg(0, replace(kernel, aligned=False))
    for node in function.control_flow:
        regions, inputs, *_ = node.args
        are_odd = [_may_start_oddly(each, odd_results) for each in inputs]
        for region in regions if any(are_odd) else ():
            mark_unaligned(region, list(compress(region.inputs, are_odd)))


def _may_start_oddly(node: Any, odd_results: set[Node]) -> bool:
    if node.target is operator.getitem and node.args[0].target is overridden:
        op, _, operands, *_ = node.args[0].args
        if op is not torch.ops.turbine_te.read_window.default:
            return True  # a user's MLIR may return any slice
        source, starts, _ = operands
        is_cut_oddly = any(_is_odd(value_of(source), axis, start) for axis, start in enumerate(starts))
        return is_cut_oddly or _may_start_oddly(source, odd_results)
    if node.target in _PARTS:
        given = arguments(node)
        if _is_odd(value_of(node.args[0]), given["dim"], start_of(given)):
            return True
    passes_on = node.target in (*_PARTS, *_JOINS) or _may_stay(node)
    return node in odd_results or (passes_on and _may_start_oddly(node.all_input_nodes[0], odd_results))


def _may_be_joined_oddly(node: Node) -> bool:
    return any(
        (user.target in _JOINS and _joins_oddly(user))
        or ((user.target in _JOINS or _may_stay(user)) and _may_be_joined_oddly(user))
        for user in node.users
    )


def _may_stay(node: Node) -> bool:
    """Whether the op may turn out to change nothing, as `x * 1` does, and so leave its one tensor where it is."""
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return len(node.all_input_nodes) == 1 and (is_pointwise or getattr(node.target, "overloadpacket", None) in _KEEPS)


def _joins_oddly(node: Node) -> bool:
    given, whole = arguments(node), node.meta["val"]
    if node.target is aten.cat.default:
        parts = [part for part in value_of(given["tensors"])[:-1] if part.ndim == whole.ndim]
        return any(_is_odd(whole, given["dim"], part.shape[given["dim"]]) for part in parts)
    if node.target is aten.constant_pad_nd.default:
        return any(_is_odd(whole, -1 - axis, before) for axis, before in enumerate(given["pad"][::2]))
    return _is_odd(whole, given["dim"], start_of(given))


def _is_odd(whole: torch.Tensor, axis: int, start: Any) -> bool:
    """Whether a part that begins there may lie at an address that is no multiple of the alignment."""
    axis %= whole.ndim
    step = whole.itemsize * math.prod(whole.shape[axis + 1 :])
    known = static(start)
    steps = 1 if known is None else whole.shape[axis] + known if known < 0 else known
    factor, _ = expression(steps * step).as_content_primitive()
    return static(steps * step) != 0 and factor % ALIGNMENT != 0
