"""Layers with Transformer Engine's interface. Each has one `forward`, for eager use, training and export."""

from turbine_te.nn.attention import DotProductAttention
from turbine_te.nn.context import autocast, fp8_autocast
from turbine_te.nn.linear import GroupedLinear, LayerNormLinear, Linear
from turbine_te.nn.mlp import LayerNormMLP
from turbine_te.nn.multihead import MultiheadAttention
from turbine_te.nn.norms import LayerNorm, RMSNorm
from turbine_te.nn.rotary import RotaryPositionEmbedding
from turbine_te.nn.transformer import TransformerLayer

__all__ = [
    "DotProductAttention",
    "GroupedLinear",
    "LayerNorm",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "MultiheadAttention",
    "RMSNorm",
    "RotaryPositionEmbedding",
    "TransformerLayer",
    "autocast",
    "fp8_autocast",
]
