"""FP8 for onnxruntime, in float32 arithmetic on the values of codes.

Its casts to FP8 are slow, it repeats DequantizeLinear on every run, and two of its default optimizers change the
results of QuantizeLinear. A Cast and a Mul of a weight it folds once, at load.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset19 as op

from turbine_te.ops.blocks import Block, per_axis
from turbine_te.recipe import MIN_SCALE

Shape = Sequence[Any]  # an int where the size is known


def dynamic_scale(
    x: ir.Value, shape: Shape, block: Block, dtype: torch.dtype, power_of_two: bool, amax_bound: float | None
) -> Any:
    lengths = per_axis(block, len(shape))
    # This drops NaN and infinity twenty times faster than Where does.
    negated = op.ThresholdedRelu(op.Neg(op.Abs(x)), alpha=-math.inf)
    tiles = _Tiles(shape, lengths)
    whole = [axis for axis, length in enumerate(lengths) if length == 0]
    least = op.ReduceMin(tiles.split(negated), tiles.inner_axes, keepdims=0) if tiles.inner_axes else negated
    amax = op.Neg(op.ReduceMin(least, whole, keepdims=1) if whole else least)
    amax = amax if amax_bound is None else op.Min(amax, _float(amax_bound))
    scale = op.Max(op.Div(amax, _float(torch.finfo(dtype).max)), _float(MIN_SCALE))
    return _next_power_of_two(scale) if power_of_two else scale


def quantize(
    x: ir.Value, shape: Shape, scale: ir.Value, block: Block, dtype: torch.dtype, *, signed_zero: bool = True
) -> Any:
    """Keeping the sign of a zero is slow, and a product cannot tell."""
    info = torch.finfo(dtype)
    value = op.Clip(_scaled(op.Div, x, shape, scale, block), _float(-info.max), _float(info.max))
    # Adding a number whose last bit is worth one FP8 step, and taking it away again, rounds to nearest even.
    magnitude = op.Clip(op.Abs(value), _float(1.5 * info.smallest_normal))
    shifted = op.Add(op.Mul(magnitude, _float(info.eps * 2**23)), value)
    rounded = op.Sub(shifted, op.Sub(shifted, value))
    return op.Mul(op.Abs(rounded), op.Sign(op.Reciprocal(value))) if signed_zero else rounded


def dequantize(codes: ir.Value, shape: Shape, scale: ir.Value | None, block: Block) -> Any:
    return codes if scale is None else _scaled(op.Mul, codes, shape, scale, block)


def linear(x: ir.Value, weight: ir.Value, bias: ir.Value | None) -> Any:
    product = op.MatMul(x, op.Transpose(weight))
    return product if bias is None else op.Add(product, bias)


def tiled_scale_shape(shape: Shape, scale_shape: Shape, block: Block) -> list[Any] | None:
    """The shape in which a scale broadcasts against its tiles, if it has tiles."""
    tiles = _Tiles(shape, per_axis(block, len(shape)))
    sizes = [*[1] * (len(shape) - len(scale_shape)), *scale_shape]
    for axis in tiles.inner_axes:
        sizes.insert(axis, 1)
    return sizes if tiles.inner_axes else None


def _scaled(apply: Callable[..., ir.Value], x: ir.Value, shape: Shape, scale: ir.Value, block: Block) -> Any:
    tiles = _Tiles(shape, per_axis(block, len(shape)))
    if not tiles.inner_axes:
        return apply(x, scale)
    rank = len(shape) + len(tiles.inner_axes)
    if scale.shape is None or len(scale.shape) < rank:
        missing = len(shape) - len(scale.shape or ()) if scale.shape is not None else 0
        scale = op.Unsqueeze(op.Unsqueeze(scale, list(range(missing))) if missing else scale, tiles.inner_axes)
    return tiles.join(apply(tiles.split(x), scale), x)


class _Tiles:
    """Gives each axis that has blocks a second axis, for the place within a block."""

    def __init__(self, shape: Shape, lengths: Sequence[int]) -> None:
        self._shape, self._lengths = shape, lengths
        self._axes = [axis for axis, length in enumerate(lengths) if length > 1]
        self.inner_axes = [axis + 1 + count for count, axis in enumerate(self._axes)]
        self._is_ragged = any(not isinstance(shape[axis], int) or shape[axis] % lengths[axis] for axis in self._axes)

    def split(self, x: ir.Value) -> Any:
        sizes, ends = [], []
        for axis, length in enumerate(self._lengths):
            known = self._shape[axis]
            size = _vector(known) if isinstance(known, int) else op.Shape(x, start=axis, end=axis + 1)
            if length > 1:
                count = op.Div(op.Add(size, _vector(length - 1)), _vector(length))
                ends.append(op.Sub(op.Mul(count, _vector(length)), size))
                sizes += [count, _vector(length)]
            else:
                sizes.append(size)
        if self._is_ragged:
            x = op.Pad(x, op.Concat(*[_vector(0)] * len(ends), *ends, axis=0), None, self._axes)
        return op.Reshape(x, op.Concat(*sizes, axis=0), allowzero=1)

    def join(self, tiled: ir.Value, original: ir.Value) -> Any:
        shape = op.Shape(original)
        if not self._is_ragged:
            return op.Reshape(tiled, shape, allowzero=1)
        lengths = op.Constant(value_ints=[max(length, 1) for length in self._lengths])
        padded = op.Mul(op.Div(op.Add(shape, op.Sub(lengths, _vector(1))), lengths), lengths)
        return op.Slice(op.Reshape(tiled, padded, allowzero=1), [0] * len(self._lengths), shape)


def _next_power_of_two(scale: ir.Value) -> Any:
    """Added to 2**24 times itself, a number rounds up to a power of two, unless it is one and vanishes."""
    small = op.Mul(scale, _float(2.0**-16))  # keeps the largest scales from overflowing
    large = op.Mul(small, _float(2.0**24))
    return op.Max(op.Mul(op.Sub(op.Add(large, small), large), _float(2.0**16)), scale)


def _float(value: float) -> Any:
    return op.Constant(value_float=value)


def _vector(value: int) -> Any:
    return op.Constant(value_ints=[value])
