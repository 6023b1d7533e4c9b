"""Norms and quantization, on rows that are read once and held in registers."""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from turbine_te.kernels.cuda.binary import Launch, size
from turbine_te.kernels.cuda.functions import round_to_fp8
from turbine_te.kernels.cuda.kernel import CudaKernel
from turbine_te.kernels.kernel import ceil_div
from turbine_te.kernels.rows import RowKernel
from turbine_te.recipe import MIN_SCALE

MAX_WIDTH = 65536  # the registers of a multiprocessor
_WORKGROUP_ELEMENTS = 2048
_WARP_ELEMENTS = 1024
_MIN_SCALE = tl.constexpr(MIN_SCALE)
_INFINITY = tl.constexpr(float("inf"))


@dataclass(frozen=True)
class Rows(RowKernel, CudaKernel):
    @property
    def padded_width(self) -> int:
        return 1 << (self.width - 1).bit_length()

    @property
    def padded_block(self) -> int:
        return self.quantization.block if self.quantization and self.blocks > 1 else self.padded_width

    @property
    def block_rows(self) -> int:
        return max(1, _WORKGROUP_ELEMENTS // self.padded_width)

    @property
    def format(self) -> torch.finfo | None:
        return torch.finfo(self.quantization.format) if self.quantization else None

    def workgroups(self, *sizes: Any) -> Any:
        (rows,) = sizes
        return ceil_div(rows, self.block_rows)

    def launch(self) -> Launch:
        norm, quantization, floats = self.norm, self.quantization, self.buffer(torch.float32)
        arguments = (
            self.buffer(self.dtype),
            floats if norm and norm.weight else None,
            floats if norm and norm.bias else None,
            floats if quantization and not quantization.dynamic else None,
            self.buffer(self.dtype, written=True) if norm and self.stores_norm else None,
            self.buffer(quantization.dtype, written=True) if quantization else None,
            self.buffer(torch.float32, written=True) if quantization and quantization.dynamic else None,
            size(self.rows),
            self,
        )
        return Launch(_rows, arguments, warps=min(max(self.padded_width // _WARP_ELEMENTS, 4), 32), flushes=False)


@triton.jit
def _rows(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    given_scales: tl.tensor,
    normalized: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    K: tl.constexpr,
) -> None:
    row = (tl.program_id(0).to(tl.int64) * K.block_rows + tl.arange(0, K.block_rows))[:, None]
    column = tl.arange(0, K.padded_width)[None, :]
    place, inside = row * K.width + column, (row < rows) & (column < K.width)
    values = tl.load(x + place, inside, 0.0)
    if K.norm is not None:
        # Codes come from the rounded values, as they do when the two ops run apart.
        values = _normalize(values.to(tl.float32), weight, bias, column, K).to(values.dtype)
        if normalized is not None:
            tl.store(normalized + place, values, inside)
    if K.quantization is not None:
        blocked = values.to(tl.float32).reshape(K.block_rows, K.padded_width // K.padded_block, K.padded_block)
        block = tl.arange(0, K.padded_width // K.padded_block)[None, :]
        scale_place, has_scale = row * K.blocks + block, (row < rows) & (block < K.blocks)
        if K.quantization.dynamic:
            scale = _dynamic_scale(blocked, K)
            tl.store(scales + scale_place, scale, has_scale)
        elif K.quantization.single_scale:
            scale = tl.load(given_scales + tl.full((1, 1), 0, tl.int32))
        else:
            scale = tl.load(given_scales + scale_place, has_scale, 1.0)
        scaled = tl.div_rn(blocked, scale[:, :, None]).reshape(K.block_rows, K.padded_width)
        # Hopper's conversion rounds to even, saturates and keeps NaN. For sm_89, Triton rounds to float16 on the way.
        rounded = scaled if K.gpu.is_hopper else round_to_fp8(scaled, K.format)
        tl.store(codes + place, rounded.to(codes.dtype.element_ty), inside)


@triton.jit
def _normalize(x: tl.tensor, weight: tl.tensor, bias: tl.tensor, column: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """Columns past the end are zero, and stay so."""
    inside = column < K.width
    if K.norm.centered:
        x = tl.where(inside, x - tl.div_rn(tl.sum(x, 1, keep_dims=True), 1.0 * K.width), 0.0)
    x *= tl.div_rn(1.0, tl.sqrt_rn(tl.div_rn(tl.sum(x * x, 1, keep_dims=True), 1.0 * K.width) + K.norm.eps))
    if weight is not None:
        x *= tl.load(weight + column, inside, 0.0)
    if bias is not None:
        x += tl.load(bias + column, inside, 0.0)
    return x


@triton.jit
def _dynamic_scale(blocked: tl.tensor, K: tl.constexpr) -> tl.tensor:
    amax = tl.max(tl.where(tl.abs(blocked) < _INFINITY, tl.abs(blocked), 0.0), 2)
    if K.quantization.amax_bound is not None:
        amax = tl.minimum(amax, K.quantization.amax_bound)
    scale = tl.maximum(tl.div_rn(amax, K.format.max), _MIN_SCALE)
    if K.quantization.power_of_two:
        scale = ((scale.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
    return scale
