"""Calls of the attention kernel."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from turbine_te.backends.iree.kernel_calls.attention import AttentionCall
from turbine_te.backends.iree.kernel_calls.call import calling
from turbine_te.backends.iree.kernel_calls.cuda.views import View, dense_strides
from turbine_te.dynamo.nodes import arguments
from turbine_te.dynamo.program import Function
from turbine_te.dynamo.sizes import expression, static
from turbine_te.kernels.cuda.attention import Attention, Stride
from turbine_te.kernels.cuda.gpu import Gpu


def replace_attention(function: Function, gpu: Gpu, node: Node, found: AttentionCall) -> None:
    views = [_readable(each) for each in (*found.operands, found.mask) if each is not None]
    (batch, heads, queries, depth), _, (_, key_heads, keys, value_depth) = (_four(each.shape, 1) for each in views[:3])
    shape, order = (batch, heads, queries, value_depth), _result_order(node)
    stored_shape, back = [shape[axis] for axis in order], [order.index(axis) for axis in range(4)]
    result_strides = dense_strides(stored_shape)
    layouts = [(view.offset, *_four(view.strides, 0)) for view in views]
    layouts.append((0, *(result_strides[axis] for axis in back)))

    with calling(function, node) as caller:
        operands = [caller.recorder.values(view.base) for view in views]
        operands = [each.to(torch.uint8) if each.dtype == torch.bool else each for each in operands]
        kernel = Attention(
            gpu,
            batch=static(batch),
            queries=static(queries),
            keys=static(keys),
            heads=int(heads),
            key_heads=int(key_heads),
            depth=int(depth),
            value_depth=int(value_depth),
            dtype=operands[0].dtype,
            scale=float(found.scale),
            causal=found.causal,
            mask=None if found.mask is None else operands[3].dtype,
            layouts=tuple(tuple(map(_stride, layout)) for layout in layouts),
        )
        factors = [each // _stride(each).unit for layout in layouts for each in layout if static(each) is None]
        (result,) = caller.call(kernel, [batch, queries, keys, *factors], operands, [(stored_shape, kernel.dtype)])
        caller.recorder.replace(node, result.permute(back).reshape(node.meta["val"].shape))


def _readable(node: Node) -> View:
    """A copy costs less than reading scattered elements over and over."""
    view = View.of(node)
    return view if all(static(stride) in (0, 1) for stride in view.strides[-1:]) else View.whole(node)


def _four(values: Sequence[Any], filler: int) -> tuple[Any, ...]:
    return (filler,) * (4 - len(values)) + tuple(values)


def _result_order(node: Node) -> list[int]:
    """The result is written in the order of axes that its user asks for, so that the permutation needs no copy."""
    rank, users = node.meta["val"].ndim, list(node.users)
    if len(users) == 1 and users[0].target is torch.ops.aten.permute.default:
        order = [*range(4 - rank), *(axis % rank + 4 - rank for axis in arguments(users[0])["dims"])]
        if order[-1] == 3:
            return order
    return list(range(4))


def _stride(elements: Any) -> Stride:
    known = static(elements)
    if known is not None:
        return Stride(known)
    factor, _ = expression(elements).as_content_primitive()
    return Stride(int(factor) if factor.is_Integer else 1, is_dynamic=True)
