"""Ops that torch.compile meets and export does not."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from turbine_te.torch_compile.layouts import inverse, memory_order

aten = torch.ops.aten
_PADDING_MASK = 1  # of the kinds of mask, the one that is `[batch, keys]`


def _dropout(x: Tensor, p: float, train: bool | None) -> Any:
    """Its mask needs only a shape, and so can be drawn ahead of the core. Eager draws it in the order of memory."""
    if train is False:
        return NotImplemented
    order = memory_order(x)
    like = x.new_empty([x.shape[axis] for axis in order], dtype=torch.bool)
    mask = aten.bernoulli.p(like, 1 - p).permute(inverse(order))
    return x * mask * (1 / (1 - p) if p < 1 else 0), mask


def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The fast path of `nn.MultiheadAttention`. It hides whatever the mask has other than zero."""
    projections = zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3), strict=True)
    query, key, value = (functional.linear(*each).unflatten(-1, (heads, -1)).transpose(1, 2) for each in projections)
    visible = None if mask is None else (mask[:, None, None] if mask_type == _PADDING_MASK else mask) == 0
    weights = None
    if need_weights:
        scores = query @ key.mT * (width // heads) ** -0.5
        weights = (scores if visible is None else scores.where(visible, -math.inf)).softmax(-1)
        context, weights = weights @ value, weights.mean(1) if average_weights else weights
    else:
        context = functional.scaled_dot_product_attention(query, key, value, visible)
    return functional.linear(context.transpose(1, 2).flatten(2), out_weight, out_bias), weights


def _encoder_layer(x: Tensor, *args: Any) -> Tensor:
    """The fast path of `nn.TransformerEncoderLayer`."""
    attention, (use_gelu, norm_first, eps), norms, layers = args[:6], args[6:9], args[9:13], args[13:17]
    mask, mask_type, *_ = *args[17:], None, None

    def attend(x: Tensor) -> Tensor:
        return _multi_head_attention(x, x, x, *attention, mask, False, False, mask_type)[0]  # type: ignore[call-arg]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = functional.linear(x, *layers[:2])
        return functional.linear(functional.gelu(hidden) if use_gelu else hidden.relu(), *layers[2:])

    for block, (weight, bias) in ((attend, norms[:2]), (feed_forward, norms[2:])):
        norm = (x.shape[-1:], weight, bias, eps)
        x = x + block(functional.layer_norm(x, *norm)) if norm_first else functional.layer_norm(x + block(x), *norm)
    return x


DECOMPOSITIONS = {
    aten.native_dropout.default: _dropout,
    aten._native_multi_head_attention.default: _multi_head_attention,
    aten._transformer_encoder_layer_fwd.default: _encoder_layer,
}
