"""Finds rotary positions as most models spell them: `x * cos + cat([-second_half, first_half]) * sin`."""

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from turbine_te.dynamo.nodes import arguments, value_of
from turbine_te.dynamo.sizes import same_shape, static

aten = torch.ops.aten


class Rotation(NamedTuple):
    x: Node  # `[1, heads, tokens, depth]`
    angles: tuple[Node, Node]  # the cosines and sines, of `[1, 1, tokens, depth]`


def find_rotation(node: Any) -> Rotation | None:
    """`node` is the result, as `[1, tokens, heads, depth]`."""
    if node.target is not aten.permute.default or list(node.args[1]) != [0, 2, 1, 3]:
        return None
    products = _pair(node.args[0], aten.add.Tensor)
    (x, cos), (swapped, sin) = (_pair(each, aten.mul.Tensor) for each in products)
    if x is None or swapped is None or swapped.target is not aten.cat.default or len(swapped.args[0]) != 2:
        return None
    (negated, first), example = swapped.args[0], x.meta["val"]
    if example.ndim != 4 or negated.target is not aten.neg.default or not static(example.shape[3]):
        return None
    _, _, tokens, depth = example.shape
    halves = [_channels(each, x) for each in (first, negated.args[0])]
    applies = (
        arguments(swapped)["dim"] in (-1, 3)
        and halves == [range(depth // 2), range(depth // 2, depth)]
        and depth % 2 == 0
        and all(each.dtype == example.dtype for each in value_of([cos, sin]))
        and all(same_shape(each.shape, (1, 1, tokens, depth)) for each in value_of([cos, sin]))
    )
    return Rotation(x, (cos, sin)) if applies else None


def _pair(node: Any, op: Any) -> tuple[Any, Any]:
    """The operands, if the node is that op on two tensors."""
    is_plain = node is not None and node.target is op and arguments(node).get("alpha", 1) == 1
    return node.args[:2] if is_plain and all(isinstance(each, Node) for each in node.args[:2]) else (None, None)


def _channels(node: Node, x: Node) -> range | None:
    """Those that the node has, if it is a slice of the last axis of `x`."""
    if node.target is not aten.slice.Tensor or node.args[0] is not x:
        return None
    given = arguments(node)
    bounds = [given[name] for name in ("start", "end", "step")]
    is_fixed = all(each is None or type(each) is int for each in bounds)
    return range(x.meta["val"].shape[3])[slice(*bounds)] if is_fixed and given["dim"] in (-1, 3) else None
