"""What stands in for `nn.MultiheadAttention`, whose projections are bare parameters."""

import math
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from turbine_te.errors import UsageError
from turbine_te.quantization.linear import QuantizedLinear


class QuantizedMultiheadAttention(nn.Module):
    """It is called as `nn.MultiheadAttention` is. Its projections are `q_proj`, `k_proj`, `v_proj` and `out_proj`."""

    # nn.TransformerEncoderLayer reads these, and they keep it from its fused path, which would go around this layer.
    _qkv_same_embed_dim = False
    in_proj_bias = None

    def __init__(self, original: nn.MultiheadAttention) -> None:
        super().__init__()
        self.embed_dim, self.num_heads, self.head_dim = original.embed_dim, original.num_heads, original.head_dim
        self.batch_first, self.dropout, self.add_zero_attn = (
            original.batch_first,
            original.dropout,
            original.add_zero_attn,
        )
        separate = (original.q_proj_weight, original.k_proj_weight, original.v_proj_weight)
        weights = original.in_proj_weight.chunk(3) if original._qkv_same_embed_dim else separate
        biases: Any = (None,) * 3 if original.in_proj_bias is None else original.in_proj_bias.chunk(3)
        self.q_proj, self.k_proj, self.v_proj = map(QuantizedLinear.around, weights, biases)
        self.out_proj = QuantizedLinear.around(original.out_proj.weight, original.out_proj.bias)
        extras = (original.bias_k, original.bias_v)
        self.bias_k, self.bias_v = (None if each is None else nn.Parameter(each.detach().clone()) for each in extras)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if is_causal and attn_mask is None:
            raise UsageError("is_causal only says that attn_mask is causal, so it needs that mask")
        is_batched = query.ndim == 3
        queries = self._heads(self.q_proj(query), None, extend=False)
        keys = self._heads(self.k_proj(key), self.bias_k, extend=True)
        values = self._heads(self.v_proj(value), self.bias_v, extend=True)

        mask = _additive(attn_mask, queries.dtype)
        if mask is not None and mask.ndim == 3:
            mask = mask.unflatten(0, (-1, self.num_heads))
        if (padding := _additive(key_padding_mask, queries.dtype)) is not None:
            padding = padding[..., None, None, :]
            mask = padding if mask is None else mask + padding
        if mask is not None and (self.bias_k is not None or self.add_zero_attn):
            mask = functional.pad(mask, (0, (self.bias_k is not None) + self.add_zero_attn))

        dropout, weights = self.dropout if self.training else 0.0, None
        if need_weights:
            scores = queries @ keys.mT * self.head_dim**-0.5
            weights = functional.dropout(
                (scores if mask is None else scores + mask).softmax(-1), dropout, self.training
            )
            context = weights @ values
            weights = weights.mean(1) if average_attn_weights else weights
            weights = weights if is_batched else weights[0]
        else:
            context = functional.scaled_dot_product_attention(queries, keys, values, mask, dropout)
        result = self.out_proj(context.transpose(1, 2).flatten(2))
        return result[0] if not is_batched else result if self.batch_first else result.transpose(0, 1), weights

    def _heads(self, x: Tensor, extra: Tensor | None, *, extend: bool) -> Tensor:
        x = x[None] if x.ndim == 2 else x if self.batch_first else x.transpose(0, 1)
        if extra is not None:
            x = torch.cat([x, extra.expand(x.shape[0], 1, -1)], 1)
        if extend and self.add_zero_attn:
            x = functional.pad(x, (0, 0, 0, 1))
        return cast(Tensor, x.unflatten(-1, (self.num_heads, self.head_dim)).transpose(1, 2))


def _additive(mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if mask is None:
        return None
    return (torch.where(mask, -math.inf, 0.0) if mask.dtype == torch.bool else mask).to(dtype)
