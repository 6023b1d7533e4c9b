"""The matrix product, with its scales, bias and epilogue."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import triton
import triton.language as tl

from turbine_te.kernels.cuda.binary import Launch, size
from turbine_te.kernels.cuda.functions import TYPES, load, widen
from turbine_te.kernels.cuda.kernel import CudaKernel
from turbine_te.kernels.cuda.tiles import block_scale, epilogue, scaled, store, tile_corner
from turbine_te.kernels.kernel import ceil_div
from turbine_te.recipe import FP8_DTYPES

COMBINATIONS = ("add", "mul")
MAX_COMBINATIONS = 8  # a dispatch has at most 16 buffers


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


@dataclass(frozen=True)
class Matmul(CudaKernel):
    """`epilogue(x @ weight.T * x_scale * weight_scale + bias)`, summed in float32.

    Operands, each only if used: x; the weight; `x_scale`; `weight_scale` of `[blocks, columns]`; the float32 bias;
    one tensor shaped like the result for each combination in the epilogue; the result of the kernel for fewer rows.
    """

    name: ClassVar[str] = "matmul"
    rows: int | None
    columns: int
    depth: int
    x_dtype: torch.dtype
    weight_dtype: torch.dtype
    dtype: torch.dtype
    x_scale: tuple[int, int] | None = None  # its strides along the rows and along the blocks
    weight_scale: bool = False
    scale_block: int | None = None  # the depth that one scale covers, if not all of it
    scale_columns: int = 1  # in runs of this many columns, the weight's scales are equal
    bias: bool = False
    epilogue: tuple[str, ...] = ()
    tile: Tile = Tile(16, 16, 32, 4, 1)
    # With dynamic rows there is a kernel for each range of them, and a call launches only the one whose range it is in.
    above: int = 0
    up_to: int | None = None

    @property
    def overwritten_operands(self) -> int:
        return int(self.above > 0)

    @property
    def column_tiles(self) -> int:
        return ceil_div(self.columns, self.tile.columns)

    @property
    def tile_shares_scale(self) -> bool:
        return not self.weight_scale or self.scale_columns % self.tile.columns == 0

    @property
    def is_fp8(self) -> bool:
        """Whether FP8 tensor cores can multiply the operands."""
        has_codes = self.x_dtype in FP8_DTYPES and self.weight_dtype in FP8_DTYPES
        return self.gpu.has_fp8 and has_codes and (self.scale_block or 32) >= 32

    @property
    def common_dtype(self) -> torch.dtype:
        """The narrowest type above FP8 that holds both operands exactly."""
        wide = {self.x_dtype, self.weight_dtype} - set(FP8_DTYPES) or {torch.float16}
        return wide.pop() if len(wide) == 1 else torch.float32

    @property
    def widens_to(self) -> tl.dtype | None:
        # Hopper's FP8 products need 64 rows. With fewer, memory sets the pace anyway.
        return None if self.is_fp8 and self.tile.rows >= 64 else TYPES[self.common_dtype]

    def tiles(self, rows: Any) -> Any:
        return ceil_div(rows, self.tile.rows) * self.column_tiles

    def workgroups(self, *sizes: Any) -> Any:
        (rows,) = sizes
        count = self.tiles(rows) * (_is_positive(rows - self.above) if self.above else 1)
        return count if self.up_to is None else count * _is_positive(self.up_to + 1 - rows)

    def launch(self) -> Launch:
        return Launch(_matmul, self.arguments(), self.tile.warps, self.tile.stages)

    def arguments(self) -> tuple[Any, ...]:
        floats = self.buffer(torch.float32)
        scales = (floats if self.x_scale else None, floats if self.weight_scale else None)
        others = tuple(self.buffer(self.dtype) if step in COMBINATIONS else None for step in self.epilogue)
        ends = (floats if self.bias else None, others, self.buffer(self.dtype, written=True))
        return self.buffer(self.x_dtype), self.buffer(self.weight_dtype), scales, ends, size(self.rows), self


def _is_positive(number: Any) -> Any:
    return torch.sym_max(0, torch.sym_min(1, number))


@triton.jit
def _matmul(
    x: tl.tensor, weight: tl.tensor, scales: tl.tuple, ends: tl.tuple, rows: tl.tensor, K: tl.constexpr
) -> None:
    multiply_tile(tl.program_id(0), x, weight, scales, ends, rows, K)


@triton.jit
def multiply_tile(
    index: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tuple,
    ends: tl.tuple,
    rows: tl.tensor,
    K: tl.constexpr,
) -> None:
    top, left = tile_corner(index, rows, K)
    row, column = (top + tl.arange(0, K.tile.rows))[:, None], (left + tl.arange(0, K.tile.columns))[None, :]
    # Past the end, rows and columns repeat the last one.
    read_row, read_column = tl.minimum(row, rows - 1), tl.minimum(column, K.columns - 1)
    along = tl.arange(0, K.tile.depth)
    x += read_row.to(tl.int64) * K.depth + along[None, :]
    weight += read_column.to(tl.int64) * K.depth + along[:, None]

    total = tl.full((K.tile.rows, K.tile.columns), 0, tl.float32)
    for start in range(0, K.depth, K.tile.depth):
        a = load(x + start, along[None, :] < K.depth - start, K.depth % K.tile.depth != 0)
        b = load(weight + start, along[:, None] < K.depth - start, K.depth % K.tile.depth != 0)
        if K.widens_to is not None:
            a, b = widen(a, K.widens_to), widen(b, K.widens_to)
        if K.scale_block is not None:
            scale = block_scale(
                scales, read_row, left if K.tile_shares_scale else read_column, start // K.scale_block, K
            )
            total += tl.dot(a, b, input_precision="ieee") * scale
        elif K.widens_to is not None:
            total = tl.dot(a, b, total, input_precision="ieee")
        else:
            # FP8 tensor cores keep only about 14 bits of a running sum, so each step's sum is added in float32.
            total += tl.dot(a, b, max_num_imprecise_acc=K.tile.depth)
    if K.scale_block is None:
        total = scaled(total, scales, read_row, read_column, K)
    store(epilogue(total, ends, row, column, rows, K), ends, row, column, rows, K)
