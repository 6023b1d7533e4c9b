"""Products and attention, for the shapes and types that the kernels do not take."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from turbine_te.backends.iree.lowerings.casts import in_float32
from turbine_te.backends.rules.promotion import HALVES
from turbine_te.dynamo.decompositions.convolutions import as_product
from turbine_te.dynamo.decompositions.tools import is_one
from turbine_te.dynamo.rewrite import Rules, as_is
from turbine_te.dynamo.sizes import static

aten = torch.ops.aten


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if x.dtype in HALVES:
        return in_float32(aten.linear.default, x, weight, bias)
    matrix = weight.reshape(math.prod(weight.shape[:-1]), weight.shape[-1])
    product = torch.mm(x.reshape(math.prod(x.shape[:-1]), x.shape[-1]), matrix.t())
    product = product.reshape((*x.shape[:-1], *weight.shape[:-1]))
    return product if bias is None else product + bias


def _mm(left: Tensor, right: Tensor) -> Any:
    return in_float32(torch.mm, left, right) if left.dtype in HALVES else as_is(aten.mm.default, left, right)


def _convolution(x: Tensor, weight: Tensor, *settings: Any) -> Any:
    """IREE cannot compile a transposed depthwise one, nor other groups on a single input of dynamic size."""
    if x.dtype in HALVES:
        return in_float32(aten.convolution.default, x, weight, *settings)
    transposed, _, groups = settings[-3:]
    is_depthwise = static(weight.shape[0]) == static(groups) and is_one(weight.shape[1])
    is_single_and_dynamic = is_one(x.shape[0]) and any(static(size) is None for size in x.shape)
    fails = not is_one(groups) and (transposed if is_depthwise else is_single_and_dynamic)
    return as_product(x, weight, *settings) if fails else NotImplemented


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    dtype = torch.promote_types(query.dtype, torch.float32)
    if enable_gqa:
        key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (key, value))
    scores = query.to(dtype) @ key.to(dtype).mT * (1 / torch.sym_sqrt(query.shape[-1]) if scale is None else scale)
    if attn_mask is not None:
        scores = scores + (torch.where(attn_mask, 0.0, -math.inf) if attn_mask.dtype == torch.bool else attn_mask)
    if is_causal:
        scores = torch.where(torch.arange(query.shape[-2])[:, None] >= torch.arange(key.shape[-2]), scores, -math.inf)
    return (aten._safe_softmax(scores, -1) @ value.to(dtype)).to(query.dtype)  # type: ignore[no-any-return]


RULES: Rules = {
    aten.bmm.default: partial(in_float32, aten.bmm.default),
    aten.convolution.default: _convolution,
    aten.mm.default: _mm,
    aten.linear.default: _linear,
    aten.scaled_dot_product_attention.default: _attention,
}
