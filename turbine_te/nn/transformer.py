"""A whole transformer block."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from turbine_te.errors import UsageError
from turbine_te.nn.arguments import check_choice, refuse_unsupported
from turbine_te.nn.layer import Device, Initializer, Layer
from turbine_te.nn.masks import MASK_TYPES, Masks, Window
from turbine_te.nn.mlp import LayerNormMLP
from turbine_te.nn.multihead import MultiheadAttention
from turbine_te.nn.norms import NORMS

_ATTENTION_OPTIONS = (
    "fuse_qkv_params",
    "kv_channels",
    "layer_number",
    "qk_norm_before_rope",
    "qk_norm_eps",
    "qk_norm_type",
    "qkv_weight_interleaved",
    "rotary_pos_interleaved",
    "softmax_type",
)


class TransformerLayer(Layer):
    """Self attention, then cross attention if it is a `decoder`, then an MLP, each with a residual.

    A GPT block is an `encoder`, since it has no cross attention. Further keywords are those of `MultiheadAttention`.
    """

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        num_attention_heads: int,
        num_gqa_groups: int | None = None,
        layernorm_epsilon: float = 1e-5,
        hidden_dropout: float = 0.1,
        attention_dropout: float = 0.1,
        *,
        init_method: Initializer = None,
        output_layer_init_method: Initializer = None,
        self_attn_mask_type: str = "causal",
        window_size: Window = None,
        enc_dec_attn_mask_type: str = "no_mask",
        enc_dec_window_size: Window = None,
        params_dtype: torch.dtype | None = None,
        apply_residual_connection_post_layernorm: bool = False,
        output_layernorm: bool = False,
        parallel_attention_mlp: bool = False,
        layer_type: str = "encoder",
        drop_path_rate: float = 0.0,
        zero_centered_gamma: bool = False,
        bias: bool = True,
        activation: str = "gelu",
        activation_params: Mapping[str, float] | None = None,
        normalization: str = "LayerNorm",
        device: Device = None,
        attn_input_format: str = "sbhd",
        **options: Any,
    ) -> None:
        super().__init__()
        attention = {name: options.pop(name) for name in _ATTENTION_OPTIONS if name in options}
        refuse_unsupported("TransformerLayer", options)
        check_choice("layer_type", layer_type, ("encoder", "decoder"))
        check_choice("enc_dec_attn_mask_type", enc_dec_attn_mask_type, MASK_TYPES)
        from_norm = apply_residual_connection_post_layernorm
        if parallel_attention_mlp and (layer_type == "decoder" or from_norm or output_layernorm):
            raise UsageError(
                "parallel_attention_mlp needs an encoder layer, without output_layernorm or "
                "apply_residual_connection_post_layernorm"
            )
        if drop_path_rate and attn_input_format == "thd":
            raise UsageError("drop_path_rate needs a batch axis, which the thd format lacks")
        self.hidden_dropout, self.drop_path_rate = hidden_dropout, drop_path_rate
        self.parallel_attention_mlp, self.attn_input_format = parallel_attention_mlp, attn_input_format

        norm: dict[str, Any] = {
            "zero_centered_gamma": zero_centered_gamma,
            "params_dtype": params_dtype,
            "device": device,
        }
        shared = {"init_method": init_method, "output_layer_init_method": output_layer_init_method, **norm}
        shared |= {"bias": bias, "normalization": normalization}

        def attend(kind: str, mask_type: str, window: Window, *, normalizes: bool) -> MultiheadAttention:
            return MultiheadAttention(
                hidden_size,
                num_attention_heads,
                attention_dropout=attention_dropout,
                layernorm_epsilon=layernorm_epsilon,
                num_gqa_groups=num_gqa_groups,
                attention_type=kind,
                attn_mask_type=mask_type,
                window_size=window,
                input_layernorm=normalizes,
                return_layernorm_output=from_norm and normalizes,
                qkv_format=attn_input_format,
                **attention,
                **shared,
            )

        self.self_attention = attend("self", self_attn_mask_type, window_size, normalizes=not output_layernorm)
        self.inter_attention = None
        if layer_type == "decoder":
            self.inter_attention = attend("cross", enc_dec_attn_mask_type, enc_dec_window_size, normalizes=True)
        self.layernorm_mlp = LayerNormMLP(
            hidden_size,
            ffn_hidden_size,
            layernorm_epsilon,
            activation=activation,
            activation_params=activation_params,
            return_layernorm_output=from_norm,
            **shared,
        )
        self.layernorm = NORMS[normalization](hidden_size, layernorm_epsilon, **norm) if output_layernorm else None

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Masks = None,
        self_attn_mask_type: str | None = None,
        window_size: Window = None,
        encoder_output: Tensor | None = None,
        enc_dec_attn_mask: Masks = None,
        enc_dec_attn_mask_type: str | None = None,
        enc_dec_window_size: Window = None,
        is_first_microbatch: bool | None = None,
        **options: Any,
    ) -> Tensor:
        """Further keywords, such as `rotary_pos_emb`, go to the self attention. A decoder's `cu_seqlens_kv` are those
        of `encoder_output`.
        """
        x, lengths = hidden_states, {}
        if self.inter_attention is not None and options.get("cu_seqlens_q") is not None:
            lengths = {name: options.get(name) for name in ("cu_seqlens_q", "cu_seqlens_kv")}
            options["cu_seqlens_kv"] = options["cu_seqlens_q"]
        attended = self.self_attention(x, attention_mask, None, self_attn_mask_type, window_size, **options)
        if self.inter_attention is None and (encoder_output is not None or enc_dec_attn_mask is not None):
            raise UsageError("encoder_output and enc_dec_attn_mask need layer_type='decoder'")
        if self.parallel_attention_mlp:
            return self._add(x, attended + self.layernorm_mlp(x))
        x = self._add(x, attended)
        if self.inter_attention is not None:
            cross = self.inter_attention(
                x, enc_dec_attn_mask, encoder_output, enc_dec_attn_mask_type, enc_dec_window_size, **lengths
            )
            x = self._add(x, cross)
        x = self._add(x, self.layernorm_mlp(x))
        return x if self.layernorm is None else self.layernorm(x)

    def _add(self, residual: Tensor, branch: Tensor | tuple[Tensor, Tensor]) -> Tensor:
        """A branch that returns its normalized input makes that the residual."""
        branch, residual = branch if isinstance(branch, tuple) else (branch, residual)
        if self.training:
            branch = nn.functional.dropout(branch, self.hidden_dropout)
        if self.training and self.drop_path_rate:
            shape = [
                size if axis == "b" else 1 for axis, size in zip(self.attn_input_format, branch.shape, strict=False)
            ]
            branch = branch * nn.functional.dropout(branch.new_ones(shape), self.drop_path_rate)
        return residual + branch
