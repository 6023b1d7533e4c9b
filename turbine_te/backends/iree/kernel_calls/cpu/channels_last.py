"""Keeps images with their channels last from one kernel to the next.

A kernel's call ends with a permute back to torch's order. Moving that past the ops that follow lets it cancel the
permute that the next call begins with, and leaves those ops where a formula can take them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from turbine_te.dynamo.nodes import arguments, value_of
from turbine_te.dynamo.program import Function
from turbine_te.dynamo.rewrite import Recorder, recording
from turbine_te.dynamo.sizes import same_shape

aten = torch.ops.aten
_MARK = "channels_last"
_REDUCTIONS = (aten.mean.dim, aten.sum.dim_IntList, aten.amax.default)


def channels_last(recorder: Recorder, node: Any, rank: int) -> Tensor:
    """The node's value, as it broadcasts to that rank."""
    if node.meta.get(_MARK) and value_of(node).ndim == rank:
        return recorder.values(node.args[0])  # type: ignore[no-any-return]
    x = recorder.values(node)
    return x.reshape([1] * (rank - x.ndim) + list(x.shape)).permute(_order(rank)) if x.ndim else x  # type: ignore[no-any-return]


def replace_by_channels_last(recorder: Recorder, node: Node, result: Tensor) -> None:
    restored = result.permute(0, -1 % result.ndim, *range(1, result.ndim - 1))
    recorder.node_of(restored).meta[_MARK] = True
    recorder.replace(node, restored)


def follow(function: Function, node: Any) -> None:
    """Has the node compute with its channels last, if an operand has them so and its op can."""
    marked = [each for each in node.all_input_nodes if each.meta.get(_MARK)]
    op, example = node.target, node.meta.get("val")
    if not marked or not isinstance(op, torch._ops.OpOverload) or not isinstance(example, Tensor):
        return
    rank, given = value_of(marked[0]).ndim, arguments(node)
    order = _order(rank)

    def moved(axes: Sequence[int]) -> list[int]:
        return [order.index(axis % rank) for axis in axes]

    rest, named = list(node.args[1:]), node.kwargs
    if op is aten.reshape.default and example.ndim > 2 and same_shape(example.shape[:2], value_of(marked[0]).shape[:2]):
        rest = [[example.shape[axis] for axis in _order(example.ndim)]]
    elif example.ndim != rank:
        return
    elif op is aten.cat.default and all(each.ndim == rank for each in value_of(given["tensors"])):
        rest, named = moved([given["dim"]]), {}
    elif op in _REDUCTIONS and given["dim"]:
        rest = [moved(given["dim"]), True]
        named = {name: each for name, each in named.items() if name == "dtype"}
    elif op is aten.constant_pad_nd.default and len(given["pad"]) <= 2 * (rank - 2):
        rest, named = [[0, 0, *given["pad"]], given["value"]], {}
    elif torch.Tag.pointwise not in op.tags and op is not aten._to_copy.default:
        return
    with recording(function, node) as recorder:
        args, kwargs = torch.fx.node.map_arg(
            ((node.args[0], *rest), named), lambda each: channels_last(recorder, each, rank)
        )
        replace_by_channels_last(recorder, node, op(*args, **kwargs))


def _order(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]
