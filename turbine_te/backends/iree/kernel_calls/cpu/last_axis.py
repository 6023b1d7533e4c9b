"""Calls of the kernels for softmax and running sums."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch.fx import Node

from turbine_te.backends.iree.kernel_calls.call import FLOATS, calling, is_empty
from turbine_te.dynamo.nodes import value_of
from turbine_te.dynamo.program import Function
from turbine_te.dynamo.sizes import static
from turbine_te.kernels.cpu.isa import Isa
from turbine_te.kernels.cpu.last_axis import LastAxis, RunningSum, Softmax

aten = torch.ops.aten
_KERNELS: dict[object, Callable[..., LastAxis]] = {
    aten._softmax.default: partial(Softmax, logarithm=False),
    aten._log_softmax.default: partial(Softmax, logarithm=True),
    aten.cumsum.default: RunningSum,
}


def find_last_axis(node: Node) -> Callable[..., LastAxis] | None:
    if node.target not in _KERNELS:
        return None
    x, axis = value_of(node.args[:2])
    applies = x.dtype == value_of(node).dtype in FLOATS and x.ndim and axis in (-1, x.ndim - 1) and not is_empty(x)
    return _KERNELS[node.target] if applies else None


def replace_last_axis(function: Function, isa: Isa, node: Node, make: Callable[..., LastAxis]) -> None:
    with calling(function, node) as caller:
        x = caller.recorder.values(node.args[0])
        sizes = math.prod(x.shape[:-1]), x.shape[-1]
        (result,) = caller.call(make(isa, *map(static, sizes), x.dtype), sizes, [x], [(x.shape, x.dtype)])
        caller.recorder.replace(node, result)
