"""The parts of a matrix product that do not depend on how its tiles are multiplied."""

import triton
import triton.language as tl

from turbine_te.kernels.cuda.functions import activate

_BAND_ROWS = tl.constexpr(2048)


@triton.jit
def tile_corner(index: tl.tensor, rows: tl.tensor, K: tl.constexpr) -> tl.tuple:
    """Tiles are numbered down bands of rows, so that those which run together share operands in the L2 cache."""
    height: tl.constexpr = _BAND_ROWS // K.tile.rows
    first, within = index // (height * K.column_tiles) * height, index % (height * K.column_tiles)
    band = tl.minimum(tl.cdiv(rows, K.tile.rows) - first, height)
    return (first + within % band) * K.tile.rows, within // band * K.tile.columns


@triton.jit
def scaled(total: tl.tensor, scales: tl.tuple, row: tl.tensor, column: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """A whole sum times its scales. Here and in `block_scale`, row and column must lie inside the result."""
    x_scale, weight_scale = scales
    if x_scale is not None:
        total *= tl.load(x_scale + row * K.x_scale[0])
    if weight_scale is not None:
        total *= tl.load(weight_scale + column)
    return total


@triton.jit
def block_scale(scales: tl.tuple, row: tl.tensor, column: tl.tensor, block: tl.tensor, K: tl.constexpr) -> tl.tensor:
    x_scale, weight_scale = scales
    scale = 1.0
    if x_scale is not None:
        scale = tl.load(x_scale + row.to(tl.int64) * K.x_scale[0] + block * K.x_scale[1])
    if weight_scale is not None:
        scale *= tl.load(weight_scale + block * K.columns + column)
    return scale


@triton.jit
def epilogue(
    total: tl.tensor, ends: tl.tuple, row: tl.tensor, column: tl.tensor, rows: tl.tensor, K: tl.constexpr
) -> tl.tensor:
    """Adds the bias, takes the epilogue's steps and rounds to the result's type."""
    bias, others, result = ends
    place, inside = _place(row, column, rows, K)
    if bias is not None:
        total += tl.load(bias + column, column < K.columns)
    for step in tl.static_range(len(others)):
        if K.epilogue[step] == "add":
            total += tl.load(others[step] + place, inside).to(tl.float32)
        elif K.epilogue[step] == "mul":
            total *= tl.load(others[step] + place, inside).to(tl.float32)
        else:
            total = activate(total, K.epilogue[step])
    return total.to(result.dtype.element_ty)


@triton.jit
def store(
    values: tl.tensor, ends: tl.tuple, row: tl.tensor, column: tl.tensor, rows: tl.tensor, K: tl.constexpr
) -> None:
    place, inside = _place(row, column, rows, K)
    tl.store(ends[2] + place, values, inside)


@triton.jit
def _place(row: tl.tensor, column: tl.tensor, rows: tl.tensor, K: tl.constexpr) -> tl.tuple:
    return row.to(tl.int64) * K.columns + column, (row < rows) & (column < K.columns)
