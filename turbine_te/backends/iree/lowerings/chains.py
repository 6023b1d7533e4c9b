"""Cuts long computations on single values. IREE's compiler takes time exponential in their depth."""

from functools import partial
from typing import Any

from torch import Tensor
from torch.fx import Node

from turbine_te.backends.iree.lowerings.routines import stored
from turbine_te.backends.rules.primitives import ELEMENTWISE_OVERLOADS
from turbine_te.dynamo.decompositions.tools import recorder
from turbine_te.dynamo.rewrite import Rules

_DEEPEST = 12
_DEPTH = "depth"  # in a node's meta


def _cut(op: Any, *args: Any, **kwargs: Any) -> Any:
    is_deep = [isinstance(each, Tensor) and _depth(recorder().node_of(each)) >= _DEEPEST for each in args]
    if not any(is_deep):
        return NotImplemented
    return op(*(stored(each) if cut else each for each, cut in zip(args, is_deep, strict=True)), **kwargs)


def _depth(node: Node) -> int:
    """How many ops on single values lead up to it."""
    example = node.meta.get("val")
    is_single = isinstance(example, Tensor) and all(type(size) is int and size == 1 for size in example.shape)
    if not is_single:
        return 0
    if _DEPTH not in node.meta:
        node.meta[_DEPTH] = 1 + max(map(_depth, node.all_input_nodes), default=0)
    return int(node.meta[_DEPTH])


RULES: Rules = {op: partial(_cut, op) for op in ELEMENTWISE_OVERLOADS}
