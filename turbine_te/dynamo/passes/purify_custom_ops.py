"""Turns the wrappers that torch puts around mutating custom ops into plain functional calls."""

from typing import Any

import torch
from torch._higher_order_ops.auto_functionalize import (
    AsStridedViewInfo,
    SliceViewInfo,
    auto_functionalized,
    auto_functionalized_v2,
    get_mutable_args,
    read_view_information_from_args,
)
from torch._ops import OpOverload

from turbine_te.dynamo.program import Function
from turbine_te.dynamo.rewrite import rewrite
from turbine_te.ops.registry import PURE_FORMS

WRAPPERS = (auto_functionalized, auto_functionalized_v2)


def purify_custom_ops(function: Function) -> None:
    for node in list(function.graph.nodes):
        if node.target in WRAPPERS and node.args[0] in PURE_FORMS:
            rewrite(function, node, _version_1 if node.target is auto_functionalized else _version_2)


def _version_1(op: OpOverload, **arguments: Any) -> tuple[torch.Tensor, ...]:
    """Mutated arguments come as they are, and their new values follow the result."""
    return PURE_FORMS[op](**arguments)


def _version_2(op: OpOverload, _all_bases: list[torch.Tensor], **arguments: Any) -> tuple[torch.Tensor, ...]:
    """Mutated arguments come as views of bases, and the bases' new values follow the result."""
    bases = list(_all_bases)
    views = read_view_information_from_args(*get_mutable_args(op), arguments, bases)
    result, *values = PURE_FORMS[op](**arguments, **{name: view.regenerate_view(bases) for name, view in views.items()})
    for view, value in zip(views.values(), values, strict=True):
        base = bases[view.base_index]
        if isinstance(view, AsStridedViewInfo):
            value = base.as_strided_scatter(value, view.size, view.stride, view.storage_offset)
        elif isinstance(view, SliceViewInfo):
            value = base.slice_scatter(value, view.dim, view.start, view.end)
        bases[view.base_index] = value
    return (result, *bases)
