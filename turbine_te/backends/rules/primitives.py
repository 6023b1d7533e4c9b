"""The torch ops that are left for an engine once all rules have run. Any other is refused."""

from typing import Any

import torch

aten = torch.ops.aten


def _named(names: str) -> frozenset[Any]:
    return frozenset(getattr(aten, name) for name in names.split())


LOGICAL = _named("logical_and logical_not logical_or logical_xor")
COMPARISONS = _named("eq ge gt le lt ne")
ELEMENTWISE = (
    LOGICAL
    | COMPARISONS
    | _named(
        """abs acos acosh add asin asinh atan atanh bitwise_and bitwise_left_shift bitwise_not bitwise_or
        bitwise_right_shift bitwise_xor ceil clamp cos cosh div erf exp expm1 floor fmod gelu leaky_relu log log1p log2
        maximum minimum mul neg pow reciprocal relu remainder round rsqrt sigmoid sin sinh sqrt sub tan tanh trunc
        where"""
    )
)
