"""Attention with its projections."""

from typing import Any

import torch
from torch import Tensor, nn

from turbine_te.errors import UsageError
from turbine_te.nn.arguments import check_choice, check_sizes, refuse_unsupported
from turbine_te.nn.attention import DotProductAttention
from turbine_te.nn.layer import Device, Initializer, Layer
from turbine_te.nn.linear import LayerNormLinear, Linear, together
from turbine_te.nn.masks import Masks, Window, describe_tokens
from turbine_te.nn.norms import NORMS, L2Normalization
from turbine_te.nn.rotary import rotate


class MultiheadAttention(Layer):
    """Self or cross attention, with no residual. Returns the result, then the bias and normalized input if asked for.

    Further keywords of `forward` are those of `DotProductAttention`.
    """

    def __init__(
        self,
        hidden_size: int,
        num_attention_heads: int,
        kv_channels: int | None = None,
        attention_dropout: float = 0.1,
        layernorm_epsilon: float = 1e-5,
        *,
        init_method: Initializer = None,
        output_layer_init_method: Initializer = None,
        layer_number: int | None = None,
        attn_mask_type: str = "causal",
        window_size: Window = None,
        num_gqa_groups: int | None = None,
        params_dtype: torch.dtype | None = None,
        return_bias: bool = False,
        return_layernorm_output: bool = False,
        input_layernorm: bool = False,
        attention_type: str = "self",
        fuse_qkv_params: bool = False,
        zero_centered_gamma: bool = False,
        qkv_weight_interleaved: bool = True,
        rotary_pos_interleaved: bool = False,
        bias: bool = True,
        normalization: str = "LayerNorm",
        device: Device = None,
        qkv_format: str = "sbhd",
        qk_norm_type: str | None = None,
        qk_norm_eps: float = 1e-6,
        qk_norm_before_rope: bool = False,
        softmax_type: str = "vanilla",
        **unsupported: Any,
    ) -> None:
        super().__init__()
        refuse_unsupported("MultiheadAttention", unsupported)
        check_sizes(hidden_size=hidden_size, num_attention_heads=num_attention_heads)
        check_choice("normalization", normalization, NORMS)
        check_choice("qk_norm_type", qk_norm_type, (None, *NORMS, "L2Normalization"))
        if return_layernorm_output and not input_layernorm:
            raise UsageError("return_layernorm_output needs input_layernorm=True")
        self.channels = kv_channels or hidden_size // num_attention_heads
        self.heads, self.groups = num_attention_heads, num_gqa_groups or num_attention_heads
        self.attention_type, self.qkv_format = attention_type, qkv_format
        self.interleaved = qkv_weight_interleaved and fuse_qkv_params
        self.return_bias, self.return_layernorm_output = return_bias, return_layernorm_output
        self.rotary_pos_interleaved, self.qk_norm_before_rope = rotary_pos_interleaved, qk_norm_before_rope

        placement: dict[str, Any] = {"params_dtype": params_dtype, "device": device}
        norm = {"eps": layernorm_epsilon, "normalization": normalization, "zero_centered_gamma": zero_centered_gamma}

        def projection(rows: dict[str, int], *, normalizes: bool) -> Linear:
            # A query's own projection names its weight `query_weight` only if it has a norm.
            is_split = not fuse_qkv_params and (len(rows) > 1 or normalizes)
            options = {
                "bias": bias,
                "init_method": init_method,
                "parameters_split": rows if is_split else None,
                **placement,
            }
            if normalizes:
                return LayerNormLinear(hidden_size, sum(rows.values()), return_layernorm_output=True, **norm, **options)  # type: ignore[arg-type]
            return Linear(hidden_size, sum(rows.values()), **options)

        query, key_value = (
            {"query": self.heads * self.channels},
            dict.fromkeys(("key", "value"), self.groups * self.channels),
        )
        if attention_type == "cross":
            self._first = "layernorm_query" if input_layernorm else "query_layer"
            self.add_module(self._first, projection(query, normalizes=input_layernorm))
            self.key_value = projection(key_value, normalizes=False)
        else:
            self._first = "layernorm_qkv" if input_layernorm else "qkv"
            self.add_module(self._first, projection(query | key_value, normalizes=input_layernorm))

        def head_norm() -> nn.Module | None:
            if qk_norm_type in NORMS:
                return NORMS[qk_norm_type](
                    self.channels, qk_norm_eps, zero_centered_gamma=zero_centered_gamma, **placement
                )
            return L2Normalization(qk_norm_eps) if qk_norm_type else None

        self.q_norm, self.k_norm = head_norm(), head_norm()
        self.core_attention = DotProductAttention(
            self.heads,
            self.channels,
            self.groups,
            attention_dropout,
            qkv_format,
            attn_mask_type,
            window_size,
            layer_number=layer_number,
            attention_type=attention_type,
            softmax_type=softmax_type,
            device=device,
        )
        width = self.heads * self.channels
        self.proj = Linear(
            width, hidden_size, init_method=output_layer_init_method, bias=bias, return_bias=return_bias, **placement
        )

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Masks = None,
        encoder_output: Tensor | None = None,
        attn_mask_type: str | None = None,
        window_size: Window = None,
        is_first_microbatch: bool | None = None,
        *,
        rotary_pos_emb: Tensor | tuple[Tensor, Tensor] | None = None,
        **options: Any,
    ) -> Any:
        if (encoder_output is not None) != (self.attention_type == "cross"):
            raise UsageError("encoder_output is needed for cross attention, and only for that")
        projected = getattr(self, self._first)(hidden_states)
        projected, normalized = projected if isinstance(projected, tuple) else (projected, None)
        if encoder_output is None:
            query, key, value = self._split(projected, [self.heads, self.groups, self.groups])
        else:
            query = projected.unflatten(-1, (self.heads, self.channels))
            key, value = self._split(self.key_value(encoder_output), [self.groups, self.groups])

        angles = rotary_pos_emb if isinstance(rotary_pos_emb, tuple | list) else (rotary_pos_emb, rotary_pos_emb)
        layout = options.get("qkv_format") or self.qkv_format
        query = self._position(query, self.q_norm, angles[0], layout, options.get("cu_seqlens_q"))
        key = self._position(key, self.k_norm, angles[1], layout, options.get("cu_seqlens_kv"))
        context = self.core_attention(
            query, key, value, attention_mask, attn_mask_type=attn_mask_type, window_size=window_size, **options
        )
        result = self.proj(context)
        return together(
            *(result if self.return_bias else [result]), *([normalized] if self.return_layernorm_output else [])
        )

    def _split(self, projected: Tensor, heads: list[int]) -> list[Tensor]:
        """Interleaved rows go group by group: its query heads, its key and its value."""
        groups = self.groups if self.interleaved else 1
        parts = projected.unflatten(-1, (groups, sum(heads) // groups, self.channels))
        return [part.flatten(-3, -2) for part in parts.split([count // groups for count in heads], -2)]

    def _position(
        self, x: Tensor, norm: nn.Module | None, angles: Tensor | None, layout: str, boundaries: Tensor | None
    ) -> Tensor:
        if norm is not None and self.qk_norm_before_rope:
            x = norm(x)
        if angles is not None:
            x = rotate(x, self._angles_for(x, angles, layout, boundaries), interleaved=self.rotary_pos_interleaved)
        return norm(x) if norm is not None and not self.qk_norm_before_rope else x

    def _angles_for(self, x: Tensor, angles: Tensor, layout: str, boundaries: Tensor | None) -> Tensor:
        if layout == "thd":
            tokens = describe_tokens(x.shape[0], None, boundaries, packed=True, device=x.device)
            return angles[(tokens.position * tokens.is_real)[0], 0]  # type: ignore[operator]
        length = x.shape[layout.index("s")]
        if angles.ndim != 4 or angles.shape[0] < length or angles.shape[-1] > self.channels:
            raise UsageError(
                f"rotary_pos_emb of shape {list(angles.shape)} does not cover {length} positions of a head"
            )
        return angles[:length] if layout == "sbhd" else angles[:length].transpose(0, 1)
