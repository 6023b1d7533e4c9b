"""Makes an index out of range an error, as in eager, and keeps it from ever touching memory outside a tensor."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from turbine_te.dynamo.decompositions import Decompositions
from turbine_te.dynamo.decompositions.tools import IN_RANGE
from turbine_te.dynamo.nodes import ancestors, arguments
from turbine_te.dynamo.program import STORED, Function
from turbine_te.dynamo.rewrite import recording
from turbine_te.dynamo.sizes import Requirement, expression, static

aten = torch.ops.aten
_ALONG_A_DIMENSION = (aten.gather, aten.index_select, aten.scatter, aten.scatter_reduce)
_ADVANCED = (aten.index.Tensor, aten.index_put.default)


def check_indices(function: Function) -> None:
    rules = Decompositions()
    for node in list(function.graph.nodes):
        if node.target is aten.embedding.default:
            position, indexed = 1, [(0, node.args[1])]
        elif getattr(node.target, "overloadpacket", None) in _ALONG_A_DIMENSION:
            position, indexed = 2, [(arguments(node)["dim"], node.args[2])]
        elif node.target in _ADVANCED:
            position, indexed = 1, list(enumerate(node.args[1]))
        else:
            continue
        source: Any = node.args[0]
        shape = source.meta["val"].shape or (1,)
        if node.meta.get(IN_RANGE):
            continue
        with recording(function, node, rules) as recorder:
            safe: list[Node | None] = []
            for axis, index in indexed:
                if isinstance(index, Node):
                    message = _message(function, source, index, shape[axis])
                    _refuse_empty_axis(function, shape[axis], recorder.values(index).numel(), message)
                    value = _checked(recorder.values(index), shape[axis], message, wraps=node.target in _ADVANCED)
                    index = recorder.node_of(value)
                safe.append(index)
        node.update_arg(position, safe if node.target in _ADVANCED else safe[0])


def require(function: Function, holds: Callable[..., Any], sizes: Sequence[int], message: str) -> None:
    """Ends the call before anything more is read, unless `holds` of the sizes. It runs under a recorder."""
    if free_unbacked_symbols(sizes):
        aten._assert_scalar.default(holds(*sizes), message)
    else:
        on_axes = (function.sizes.in_axes(expression(each)) for each in sizes)
        function.sizes.added.append(Requirement(holds(*on_axes), message))


def _refuse_empty_axis(function: Function, size: int, count: int, message: str) -> None:
    """A bad index is replaced by 0, which an empty axis lacks too."""
    if not static(size):
        require(function, lambda size, count: (size > 0) | (count <= 0), (size, count), message)


def _checked(index: Tensor, size: int, message: str, *, wraps: bool) -> Tensor:
    index = index.long()
    if wraps:
        index = torch.where(index < 0, index + size, index)
    valid = (index >= 0) & (index < size)
    aten._assert_async.msg(valid.all(), message)
    return torch.where(valid, index, 0)


def _message(function: Function, source: Node, index: Node, size: Sequence[int] | int) -> str:
    origins = ancestors([index])
    names = [
        f"'{name}'"
        for node, name in zip(function.inputs, function.input_names, strict=True)
        if name and node in origins
    ]
    origin = f" from {' or '.join(names)}" if names else ""
    target = f"'{source.meta[STORED]}'" if STORED in source.meta else "a tensor"
    return (
        f"an index{origin} is out of range for {target}, whose size there is {function.sizes.spell(expression(size))}"
    )
