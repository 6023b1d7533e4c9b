"""Elementwise Triton functions: conversions between formats, and activations in float32."""

import torch
import triton
import triton.language as tl

ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "sigmoid", "silu", "tanh")
TYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


@triton.jit
def widen(stored: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The same values in a type that holds them exactly. Bytes are E4M3 codes."""
    if stored.dtype == tl.uint8:
        # Shifted into float16's fields, a code means its value / 256. Only NaN carries into the top exponent bit.
        bits = (stored.to(tl.int8, bitcast=True).to(tl.int16) << 7) & -0x4080
        values = (bits | ((bits + 0x80) & 0x4000)).to(tl.float16, bitcast=True) * 256
    elif stored.dtype.is_fp8():
        values = stored.to(tl.float16)
    else:
        values = stored
    return values if values.dtype == dtype else values.to(tl.float32).to(dtype)


@triton.jit
def round_to_fp8(value: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """The nearest value of the format with that `finfo`, ties to even and saturating, still as float32."""
    magnitude = tl.minimum(tl.abs(value), FORMAT.max, propagate_nan=tl.PropagateNan.ALL)
    # Adding a number whose last bit is worth one FP8 step lets the addition do the rounding.
    binade = tl.maximum(magnitude, FORMAT.smallest_normal).to(tl.int32, bitcast=True) & 0x7F800000
    pivot = binade.to(tl.float32, bitcast=True) * (FORMAT.eps * 2**23)
    rounded = (magnitude + pivot) - pivot
    sign = value.to(tl.int32, bitcast=True) >> 31 << 31
    return (rounded.to(tl.int32, bitcast=True) | sign).to(tl.float32, bitcast=True)


@triton.jit
def activate(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    if NAME == "relu":
        result = tl.where(x < 0, 0.0, x)
    elif NAME == "gelu":
        result = x * (0.5 + 0.5 * tl.erf(x * 0.7071067811865476))
    elif NAME == "gelu_tanh":
        result = x * _sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))
    elif NAME == "sigmoid":
        result = _sigmoid(x)
    elif NAME == "silu":
        result = x * _sigmoid(x)
    else:
        tl.static_assert(NAME == "tanh")
        # Near zero the exponential form cancels, and the series is exact to float32.
        square = x * x
        series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
        result = tl.where(square < 0.0625, series, 2 * _sigmoid(2 * x) - 1)
    return result


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp2(x * -1.4426950408889634))


@triton.jit
def load(pointers: tl.tensor, inside: tl.tensor, IS_RAGGED: tl.constexpr) -> tl.tensor:
    """Zeros where it is not `inside`, which costs nothing unless that can happen."""
    return tl.load(pointers, inside, 0.0) if IS_RAGGED else tl.load(pointers)
