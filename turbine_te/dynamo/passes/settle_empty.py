"""Replaces what is computed from, or as, a tensor with no elements by a constant. Engines mishandle such tensors."""

from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx import Node
from torch.utils._pytree import tree_leaves, tree_map_only

from turbine_te.dynamo.nodes import value_of
from turbine_te.dynamo.program import Function
from turbine_te.dynamo.rewrite import rewrite
from turbine_te.dynamo.sizes import SYMBOLIC, static

aten = torch.ops.aten
_WRITES = (aten.index_put, aten.scatter, aten.scatter_reduce, aten.slice_scatter)
_SUMS_OF_PRODUCTS = (aten.mm.default, aten.bmm.default, aten.linear.default)


def settle_empty(function: Function) -> None:
    for node in list(function.graph.nodes):
        if isinstance(node.target, OpOverload) and node.target is not aten.full.default and not node._erased:
            operands, results = _tensors(value_of(node.all_input_nodes)), _tensors(node.meta.get("val"))
            if results and any(map(is_empty, (*operands, *results))) and not node.meta.get("unbacked_bindings"):
                _settle(function, node, operands, results)


def is_empty(example: Tensor) -> bool:
    return any(size == 0 if type(size) is int else static(size) == 0 for size in example.shape)


def _settle(function: Function, node: Node, operands: list[Tensor], results: list[Tensor]) -> None:
    if all(map(is_empty, results)):
        _fill(function, node, [0] * len(results))
    elif getattr(node.target, "overloadpacket", None) in _WRITES:
        rewrite(function, node, lambda x, *_, **__: x)
    elif node.target in _SUMS_OF_PRODUCTS:
        rewrite(function, node, lambda x, _, bias=0: x.new_zeros(results[0].shape) + bias)
    elif all(map(is_empty, operands)) and (numbers := _uniform_results(node)):
        _fill(function, node, numbers)


def _fill(function: Function, node: Node, numbers: list[Any]) -> None:
    pending = iter(numbers)

    def full(example: Tensor) -> Tensor:
        return torch.full(example.shape, next(pending), dtype=example.dtype)

    rewrite(function, node, lambda *_, **__: tree_map_only(Tensor, full, node.meta["val"]))


def _uniform_results(node: Node) -> list[Any] | None:
    """Asks eager. With no elements to go by, it gives one number throughout, such as 0 for a sum and NaN for a mean."""
    args, kwargs = value_of((node.args, node.kwargs))
    if node.target is aten.constant_pad_nd.default:
        return [args[2] if len(args) > 2 else 0]
    if any(isinstance(each, SYMBOLIC) for each in tree_leaves((args, kwargs))):
        return None
    args, kwargs = tree_map_only(Tensor, _real, (args, kwargs))
    results = _tensors(node.target(*args, **kwargs))  # type: ignore[operator]
    if not all(each.nan_to_num().unique().numel() <= 1 for each in results):
        return None
    return [each.reshape(-1)[0].item() if each.numel() else 0 for each in results]


def _real(example: Tensor) -> Tensor:
    return torch.empty([2 if (known := static(size)) is None else known for size in example.shape], dtype=example.dtype)


def _tensors(value: Any) -> list[Tensor]:
    return [value] if isinstance(value, Tensor) else [each for each in tree_leaves(value) if isinstance(each, Tensor)]
