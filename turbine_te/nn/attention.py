"""Attention over queries, keys and values that are already projected."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from turbine_te.errors import UsageError
from turbine_te.nn import masks
from turbine_te.nn.arguments import check_choice, check_sizes, refuse_unsupported
from turbine_te.nn.layer import Device, Layer
from turbine_te.nn.masks import MASK_TYPES, Masks, Tokens, Window

FORMATS = ("sbhd", "bshd", "thd")
_BIAS_TYPES = ("no_bias", "pre_scale_bias", "post_scale_bias", "alibi")


class DotProductAttention(Layer):
    """By default it is sequence-first and causal. In a mask, True hides. A query that sees no key yields zeros.

    `max_seqlen_q` and `max_seqlen_kv` only size Transformer Engine's kernels, and `layer_number` its cache.
    """

    softmax_offset: Tensor

    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: int | tuple[int, int],
        num_gqa_groups: int | None = None,
        attention_dropout: float = 0.0,
        qkv_format: str = "sbhd",
        attn_mask_type: str = "causal",
        window_size: Window = None,
        *,
        layer_number: int | None = None,
        attention_type: str = "self",
        softmax_scale: float | None = None,
        softmax_type: str = "vanilla",
        device: Device = None,
        **unsupported: Any,
    ) -> None:
        super().__init__()
        refuse_unsupported("DotProductAttention", unsupported)
        self.num_attention_heads, self.num_gqa_groups = num_attention_heads, num_gqa_groups or num_attention_heads
        self.key_channels, self.value_channels = (kv_channels,) * 2 if isinstance(kv_channels, int) else kv_channels
        check_sizes(
            num_attention_heads=num_attention_heads, num_gqa_groups=self.num_gqa_groups, kv_channels=self.key_channels
        )
        if num_attention_heads % self.num_gqa_groups:
            raise UsageError(f"num_gqa_groups={num_gqa_groups} does not divide {num_attention_heads} heads")
        check_choice("attention_type", attention_type, ("self", "cross"))
        check_choice("softmax_type", softmax_type, ("vanilla", "off-by-one", "learnable"))
        self.qkv_format, self.attn_mask_type, self.window_size = _checked(qkv_format, attn_mask_type, window_size)
        self.attention_dropout, self.attention_type, self.softmax_type = attention_dropout, attention_type, softmax_type
        self.softmax_scale = self.key_channels**-0.5 if softmax_scale is None else softmax_scale
        self.layer_number = layer_number
        if softmax_type == "learnable":
            self.softmax_offset = nn.Parameter(torch.zeros(num_attention_heads, device=device))

    def forward(
        self,
        query_layer: Tensor,
        key_layer: Tensor,
        value_layer: Tensor,
        attention_mask: Masks = None,
        qkv_format: str | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        *,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        attn_mask_type: str | None = None,
        window_size: Window = None,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        **unsupported: Any,
    ) -> Tensor:
        refuse_unsupported("DotProductAttention.forward", unsupported)
        layout, mask_type, window = _checked(
            qkv_format or self.qkv_format, attn_mask_type or self.attn_mask_type, window_size or self.window_size
        )
        query = _heads_first("query_layer", query_layer, layout, self.num_attention_heads, self.key_channels)
        key = _heads_first("key_layer", key_layer, layout, self.num_gqa_groups, self.key_channels)
        value = _heads_first("value_layer", value_layer, layout, self.num_gqa_groups, self.value_channels)

        hidden, paddings = _split_masks(attention_mask, mask_type, cu_seqlens_q, cu_seqlens_kv, layout)
        packed = layout == "thd"
        queries = masks.describe_tokens(query.shape[2], paddings[0], cu_seqlens_q, packed=packed, device=query.device)
        keys = masks.describe_tokens(key.shape[2], paddings[1], cu_seqlens_kv, packed=packed, device=query.device)
        bias = self._bias(core_attention_bias_type, core_attention_bias, alibi_slopes, queries, keys, mask_type)
        has_sink = self.softmax_type != "vanilla"
        is_causal = mask_type == "causal" and (window is None or window[0] < 0) and bias is None and not has_sink
        mask = None if is_causal else masks.visibility(queries, keys, mask_type, window, hidden)
        if bias is not None or has_sink:
            bias = query.new_zeros(1, 1, 1, 1) if bias is None else bias.to(query.dtype)
            mask = bias if mask is None else torch.where(mask, bias, -math.inf)
            if has_sink:
                key, value, mask = self._with_sink(query, key, value, mask)

        dropout = self.attention_dropout if self.training else 0.0
        grouped = self.num_gqa_groups != self.num_attention_heads
        result = nn.functional.scaled_dot_product_attention(
            query, key, value, mask, dropout, is_causal, scale=self.softmax_scale, enable_gqa=grouped
        )
        result = result.permute(2, 0, 1, 3) if layout == "sbhd" else result.transpose(1, 2)
        return (result[0] if packed else result).flatten(-2)

    def _bias(
        self, kind: str, bias: Tensor | None, slopes: Tensor | None, queries: Tokens, keys: Tokens, mask_type: str
    ) -> Tensor | None:
        """What is added to the scaled scores."""
        check_choice("core_attention_bias_type", kind, _BIAS_TYPES)
        if (bias is not None) != kind.endswith("scale_bias") or (slopes is not None and kind != "alibi"):
            raise UsageError(f"core_attention_bias and alibi_slopes do not fit core_attention_bias_type={kind!r}")
        if kind == "alibi":
            slopes = masks.alibi_slopes(self.num_attention_heads, queries.position.device) if slopes is None else slopes
            return -slopes[..., None, None] * masks.distances(queries, keys, mask_type).abs()
        return bias * self.softmax_scale if bias is not None and kind == "pre_scale_bias" else bias

    def _with_sink(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """One more key, whose score is the offset and whose value is zero, adds its term to the denominator."""
        offset = self.softmax_offset if self.softmax_type == "learnable" else query.new_zeros(1)
        shape = query.shape[:3]
        columns = [mask.expand(*shape, key.shape[2]), offset.to(query.dtype)[:, None, None].expand(*shape, 1)]
        return pad(key, (0, 0, 0, 1)), pad(value, (0, 0, 0, 1)), torch.cat(columns, -1)


def _checked(layout: str, mask_type: str, window: Window) -> tuple[str, str, Window]:
    mask_type = "padding_causal" if mask_type == "causal_padding" else mask_type.replace(",", "_")
    check_choice("qkv_format", layout, FORMATS)
    check_choice("attn_mask_type", mask_type, MASK_TYPES)
    masks.check_window(window)
    return layout, mask_type, window


def _heads_first(name: str, x: Tensor, layout: str, heads: int, channels: int) -> Tensor:
    if x.ndim != len(layout) or x.shape[-2:] != (heads, channels):
        raise UsageError(f"{name} must be {layout} with {heads} heads of {channels}, but got shape {list(x.shape)}")
    return x.permute(1, 2, 0, 3) if layout == "sbhd" else (x[None] if layout == "thd" else x).transpose(1, 2)


def _split_masks(
    given: Masks, mask_type: str, query_boundaries: Tensor | None, key_boundaries: Tensor | None, layout: str
) -> tuple[Tensor | None, tuple[Tensor | None, Tensor | None]]:
    """The mask of arbitrary pairs, and the padding masks of the queries and of the keys."""
    has_boundaries = query_boundaries is not None or key_boundaries is not None
    if "padding" in mask_type:
        if (given is None) != (query_boundaries is not None and key_boundaries is not None) or (
            given is not None and has_boundaries
        ):
            raise UsageError(
                f"attn_mask_type={mask_type!r} needs either attention_mask, or cu_seqlens_q and cu_seqlens_kv"
            )
        return None, (given[0], given[1]) if isinstance(given, tuple | list) else (given, given)
    if has_boundaries or layout == "thd":
        raise UsageError(f"cu_seqlens and the thd format need a padding mask type, but attn_mask_type is {mask_type!r}")
    if mask_type == "arbitrary":
        if not isinstance(given, Tensor) or given.dtype != torch.bool:
            raise UsageError("attn_mask_type='arbitrary' needs a boolean attention_mask, True where a key is hidden")
        return given, (None, None)
    if given is not None:
        raise UsageError(
            f"attn_mask_type={mask_type!r} takes no attention_mask", remedy="use a padding type, or 'arbitrary'"
        )
    return None, (None, None)
