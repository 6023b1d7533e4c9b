"""To FP8 and back."""

from collections.abc import Sequence

import torch
from torch import Tensor

from turbine_te.errors import UsageError
from turbine_te.ops import blocks
from turbine_te.ops.registry import pure_op
from turbine_te.recipe import FP8_DTYPES, MIN_SCALE

E4M3 = torch.float8_e4m3fn


def check_format(dtype: torch.dtype) -> None:
    if dtype not in FP8_DTYPES:
        raise UsageError(f"expected {' or '.join(map(str, FP8_DTYPES))}, but got {dtype}")


def scale_for(amax: Tensor, dtype: torch.dtype) -> Tensor:
    """The scale that maps `amax` to the format's largest value."""
    return (amax / torch.finfo(dtype).max).clamp(min=MIN_SCALE)


def _scale_like(x: Tensor, block: Sequence[int], dtype: torch.dtype = E4M3, *_: object, **__: object) -> Tensor:
    check_format(dtype)
    return x.new_empty(blocks.scale_shape(x.shape, block), dtype=torch.float32)


@pure_op(_scale_like)
def dynamic_scale(
    x: Tensor,
    block: Sequence[int],
    dtype: torch.dtype = E4M3,
    power_of_two: bool = False,
    amax_bound: float | None = None,
) -> Tensor:
    """For each block, the float32 scale that fits its finite values, up to `amax_bound`, into the format.

    It is never zero. A power of two is reached by rounding up, so that no value is clipped.
    """
    amax = blocks.finite_amax(x, block)
    scale = scale_for(amax if amax_bound is None else amax.clamp(max=amax_bound), dtype)
    return ((scale.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32) if power_of_two else scale


def _codes_like(x: Tensor, scale: Tensor, block: blocks.Block = None, dtype: torch.dtype = E4M3) -> Tensor:
    check_format(dtype)
    blocks.check_scale(scale, x.shape, block)
    return x.new_empty(x.shape, dtype=dtype)


@pure_op(_codes_like)
def quantize(x: Tensor, scale: Tensor, block: Sequence[int] | None = None, dtype: torch.dtype = E4M3) -> Tensor:
    """The codes nearest to `x / scale`, ties to even. Overflow saturates, and NaN stays NaN."""
    limit = torch.finfo(dtype).max
    return (x.float() / blocks.spread(scale, x.shape, block)).clamp(-limit, limit).to(dtype)


def _values_like(
    codes: Tensor, scale: Tensor, block: blocks.Block = None, dtype: torch.dtype = torch.float32
) -> Tensor:
    check_format(codes.dtype)
    blocks.check_scale(scale, codes.shape, block)
    return codes.new_empty(codes.shape, dtype=dtype)


@pure_op(_values_like)
def dequantize(
    codes: Tensor, scale: Tensor, block: Sequence[int] | None = None, dtype: torch.dtype = torch.float32
) -> Tensor:
    """`codes * scale`, computed in float32."""
    return (codes.float() * blocks.spread(scale, codes.shape, block)).to(dtype)
