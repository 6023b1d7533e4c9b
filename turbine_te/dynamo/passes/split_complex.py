"""Computes with complex tensors, as some rotary embeddings do, on their real and imaginary parts."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from turbine_te.dynamo.decompositions import KEPT_WHOLE, Decompositions
from turbine_te.dynamo.nodes import remove_dead_nodes
from turbine_te.dynamo.passes.fold_constants import FOLD
from turbine_te.dynamo.program import STORED, Function
from turbine_te.dynamo.rewrite import Recorder, recording

aten = torch.ops.aten
_Parts = tuple[Any, Any]
# These do to each part what they do to the whole.
_LINEAR = (
    *(aten.alias, aten.cat, aten.clone, aten.detach, aten.embedding, aten.expand, aten.flip, aten.gather, aten.index),
    *(aten.index_select, aten.permute, aten.repeat, aten.reshape, aten.select, aten.slice, aten.unsqueeze),
    *(aten.lift_fresh_copy, aten.mean, aten.neg, aten.sum),
)


def _sum(op: Any) -> Callable[..., _Parts]:
    return lambda x, y, alpha=1: (op(x[0], y[0], alpha=alpha), op(x[1], y[1], alpha=alpha))


def _product(op: Any) -> Callable[..., _Parts]:
    return lambda x, y: (op(x[0], y[0]) - op(x[1], y[1]), op(x[0], y[1]) + op(x[1], y[0]))


# From the parts of its operands, each gives the parts of a complex result, or a real result.
_ARITHMETIC: dict[Any, Callable[..., Any]] = {
    aten.add: _sum(torch.add),
    aten.sub: _sum(torch.sub),
    aten.mul: _product(lambda x, y: x * y),
    aten.mm: _product(torch.mm),
    aten.bmm: _product(torch.bmm),
    aten.exp: lambda x: (x[0].exp() * x[1].cos(), x[0].exp() * x[1].sin()),
    aten.polar: lambda size, angle: (size[0] * angle[0].cos(), size[0] * angle[0].sin()),
    aten.complex: lambda real, imaginary: (real[0], imaginary[0]),
    aten.view_as_complex: lambda pairs: tuple(pairs[0].unbind(-1)),
    aten.view_as_real: lambda x: torch.stack(x, -1),
    aten.abs: lambda x: torch.hypot(*x),
    aten.angle: lambda x: torch.atan2(x[1], x[0]),
    aten._conj: lambda x: (x[0], -x[1]),
    aten._conj_physical: lambda x: (x[0], -x[1]),
    aten._to_copy: lambda x, **_: x,
}


def split_complex(function: Function) -> None:
    """What it cannot split stays complex, and a back end refuses it."""
    parts: dict[Node, tuple[Node, Node]] = {}
    rules = Decompositions(keep=KEPT_WHOLE)
    for node in list(function.graph.nodes):
        operands = list(filter(is_complex, node.all_input_nodes))
        packet = getattr(node.target, "overloadpacket", None)
        if not (operands or is_complex(node)) or (packet not in _LINEAR and packet not in _ARITHMETIC):
            continue
        if all(each in parts or STORED in each.meta for each in operands):
            with recording(function, node, rules) as recorder:
                _split(recorder, node, parts)
    if parts:
        remove_dead_nodes(function.graph)


def is_complex(node: Node) -> bool:
    return isinstance(example := node.meta.get("val"), Tensor) and example.is_complex()


def _split(recorder: Recorder, node: Any, parts: dict[Node, Any]) -> None:
    def parts_of(item: Any) -> _Parts:
        if not isinstance(item, Node):
            return (item.real, item.imag) if isinstance(item, complex) else (item, 0)
        if item in parts:
            return tuple(recorder.values(parts[item]))
        if not is_complex(item):
            return recorder.values(item), torch.zeros_like(recorder.values(item))
        pairs = torch.view_as_real(recorder.values(item))
        recorder.node_of(pairs).meta[FOLD] = True
        return pairs[..., 0], pairs[..., 1]

    def part_of(which: int, item: Any) -> Any:
        is_split = isinstance(item, Node) and (is_complex(item) or packet is aten.cat)
        return parts_of(item)[which] if is_split else recorder.values(item)

    packet, example = node.target.overloadpacket, node.meta["val"]
    if packet in _LINEAR:
        result = [node.target(*map_aggregate(node.args, partial(part_of, which))) for which in (0, 1)]
    else:
        result = _ARITHMETIC[packet](*map(parts_of, node.args), **node.kwargs)
    if example.is_complex():
        parts[node] = [recorder.node_of(each.to(example.dtype.to_real()).expand(example.shape)) for each in result]
    elif isinstance(result, Tensor):
        recorder.replace(node, result)
    else:
        recorder.replace(node, (result[0] != 0) | (result[1] != 0) if example.dtype == torch.bool else result[0])
