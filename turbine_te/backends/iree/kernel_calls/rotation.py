"""Finds rotary positions as most models spell them: `x * cos + cat([-second_half, first_half]) * sin`."""

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from turbine_te.backends.iree.kernel_calls.call import FLOATS, has_fixed_sizes, is_empty, sliced_columns
from turbine_te.dynamo.nodes import arguments, value_of
from turbine_te.dynamo.sizes import same_shape, static

aten = torch.ops.aten


class Rotation(NamedTuple):
    x: Node  # of rank 4
    angles: tuple[Node, Node]  # the cosines and sines, which are the same for all heads
    head_axis: int


def find_rotation(node: Node) -> Rotation | None:
    (x, cos), (swapped, sin) = (_pair(each, aten.mul.Tensor) for each in _pair(node, aten.add.Tensor))
    if x is None or swapped is None or swapped.target is not aten.cat.default or len(swapped.args[0]) != 2:
        return None
    (negated, first), example, tables = swapped.args[0], value_of(x), value_of([cos, sin])
    if example.ndim != 4 or negated.target is not aten.neg.default or not static(depth := example.shape[3]):
        return None
    shape = (1,) * (4 - tables[0].ndim) + tuple(tables[0].shape)
    axes = [axis for axis in (1, 2) if static(shape[axis]) == 1 and has_fixed_sizes(example.shape[axis])]
    halves = first, negated.args[0]
    applies = (
        arguments(swapped)["dim"] in (-1, 3)
        and depth % 2 == 0
        and [sliced_columns(each) for each in halves] == [range(depth // 2), range(depth // 2, depth)]
        and all(each.args[0] is x for each in halves)
        and example.dtype in FLOATS
        and not is_empty(example)
        and example.dtype == value_of(node).dtype
        and same_shape(example.shape, value_of(node).shape)
        and same_shape(*(each.shape for each in tables))
    )
    if not (applies and axes):
        return None
    return Rotation(x, (cos, sin), max(axes, key=lambda axis: int(example.shape[axis])))


def _pair(node: Any, op: Any) -> tuple[Any, Any]:
    """The operands, if the node is that op on two tensors."""
    is_plain = node is not None and node.target is op and arguments(node).get("alpha", 1) == 1
    return node.args[:2] if is_plain and all(isinstance(each, Node) for each in node.args[:2]) else (None, None)
