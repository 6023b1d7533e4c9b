"""The torch ops that are left for an engine once all rules have run.

Any other is refused, since what IREE and onnxscript make of it may crash or differ from eager.
"""

from typing import Any

import torch
from torch.fx import Node

from turbine_te.dynamo.passes.split_complex import is_complex

aten = torch.ops.aten


def _named(names: str) -> frozenset[Any]:
    return frozenset(getattr(aten, name) for name in names.split())


LOGICAL = _named("logical_and logical_not logical_or logical_xor")
COMPARISONS = _named("eq ge gt le lt ne")
ELEMENTWISE = (
    LOGICAL
    | COMPARISONS
    | _named(
        """abs acos acosh add asin asinh atan bitwise_and bitwise_left_shift bitwise_not bitwise_or
        bitwise_right_shift bitwise_xor ceil clamp cos div erf exp expm1 floor fmod gelu leaky_relu log log1p
        maximum minimum mul neg pow reciprocal relu remainder round rsqrt sigmoid sin sqrt sub tan tanh trunc
        where"""
    )
)
_OVERLOADS = (getattr(packet, name) for packet in ELEMENTWISE for name in packet.overloads())
ELEMENTWISE_OVERLOADS = [op for op in _OVERLOADS if torch.Tag.pointwise in op.tags]
_SHARED = ELEMENTWISE | _named(
    """_to_copy amax amin any arange bmm cat constant_pad_nd convolution cumsum embedding expand flip full gather
    index_put index_select isnan mean mm permute prod repeat reshape scatter_reduce select slice slice_scatter sum
    unsqueeze"""
)
_ONLY_IN_ONNX = _named(
    """_log_softmax _softmax avg_pool2d avg_pool3d grid_sampler_2d index layer_norm linear max_pool1d max_pool2d
    max_pool3d nonzero rms_norm scaled_dot_product_attention scatter silu topk"""
)


def is_primitive(node: Node, *, for_onnx: bool = False) -> bool:
    packet = getattr(node.target, "overloadpacket", None)
    is_listed = packet in _SHARED or (for_onnx and packet in _ONLY_IN_ONNX)
    return is_listed and not any(map(is_complex, (node, *node.all_input_nodes)))
