"""Keeps a constant that is filled, or repeated for each batch, from being stored at the size that a kernel reads."""

from typing import Any

import torch

from turbine_te.backends.iree.kernel_calls.call import call_kernel
from turbine_te.dynamo.fusion import unreshaped
from turbine_te.dynamo.nodes import value_of
from turbine_te.dynamo.passes.fold_constants import FOLD
from turbine_te.dynamo.program import Function
from turbine_te.dynamo.sizes import static

aten = torch.ops.aten
PACKED = "packed"  # in a node's meta: it belongs to a layer's weights, and is folded whatever it comes from
_LAYOUTS = (aten._to_copy, aten.constant_pad_nd, aten.expand, aten.permute, aten.reshape, aten.slice, aten.unsqueeze)
_MOST_FOLDED = 2**18  # elements


def unfold_broadcasts(function: Function) -> None:
    calls = function.graph.find_nodes(op="call_function", target=call_kernel)
    for operand in {unreshaped(each) for call in calls for each in call.all_input_nodes}:
        if operand.meta.get(PACKED) or (static(value_of(operand).numel()) or 0) <= _MOST_FOLDED:
            continue
        source: Any = operand
        repeats = False
        while (op := getattr(source.target, "overloadpacket", None)) in _LAYOUTS:
            after, before = (static(each.numel()) for each in value_of([source, source.args[0]]))
            source, repeats = source.args[0], repeats or (op is aten.expand and after != before)
        if repeats or op is aten.full:
            operand.meta[FOLD], source.meta[FOLD] = False, op is not aten.full
