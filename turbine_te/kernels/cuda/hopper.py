"""The large FP8 product on Hopper, in Gluon, Triton's lower-level dialect.

Accurate sums stop the tensor cores after every step, while the step's sum is added in float32. So a workgroup has two
groups of warps that never wait for each other, and one multiplies while the other adds. A ninth warp copies operands
into a ring of buffers, and runs ahead into the next tile while a result is written.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_wait

from turbine_te.kernels.cuda.binary import ALIGNMENT, Launch
from turbine_te.kernels.cuda.matmul import Matmul, Tile
from turbine_te.kernels.cuda.tiles import block_scale, epilogue, scaled, store, tile_corner

TILE = Tile(rows=256, columns=128, depth=128, warps=4, stages=4)
_DESCRIPTOR_BYTES = 128
_start_copy = getattr(tma, "async_load", tma.async_copy_global_to_shared)  # renamed in Triton 3.8
_PART = gl.constexpr(64)  # the rows of one instruction. Each group of warps has two such parts of the tile.
_IN_SHARED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=8))
_IN_REGISTERS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TILE.columns, 32]))
_FOR_STORES = gl.constexpr(gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0]))


@dataclass(frozen=True)
class HopperMatmul(Matmul):
    def plain(self) -> Matmul:
        """The same product for the same rows, by the kernel that needs no aligned operands."""
        return replace(Matmul(**vars(self)), tile=replace(self.tile, rows=128, warps=8))

    def tiles(self, rows: Any) -> Any:
        """A workgroup stays on its multiprocessor and takes one tile after another."""
        return torch.sym_min(super().tiles(rows), self.gpu.multiprocessors)

    def scratch_bytes(self) -> int:
        return 2 * _DESCRIPTOR_BYTES * self.gpu.multiprocessors

    def launch(self) -> Launch:
        return Launch(_matmul, self.arguments(), self.tile.warps)


def specialized(product: Matmul) -> HopperMatmul | None:
    """Scales along the sum must be few enough for the registers that two sums leave."""
    kernel = replace(HopperMatmul(**vars(product)), tile=TILE)
    has_few_scales = kernel.scale_block is None or (kernel.scale_block == TILE.depth and kernel.tile_shares_scale)
    is_copyable = kernel.depth % ALIGNMENT == 0 and kernel.depth >= TILE.depth
    return kernel if kernel.gpu.is_hopper and kernel.is_fp8 and has_few_scales and is_copyable else None


@gluon.jit
def _matmul(
    x: gl.tensor, weight: gl.tensor, scales: gl.tuple, ends: gl.tuple, rows: gl.tensor, K: gl.constexpr
) -> None:
    x_source = tma.make_tensor_descriptor(x, [rows, K.depth], [K.depth, 1], [K.tile.rows, K.tile.depth], _IN_SHARED)
    weight_source = tma.make_tensor_descriptor(
        weight, [K.columns, K.depth], [K.depth, 1], [K.tile.columns, K.tile.depth], _IN_SHARED
    )
    xs = gl.allocate_shared_memory(x.dtype.element_ty, [K.tile.stages, K.tile.rows, K.tile.depth], _IN_SHARED)
    weights = gl.allocate_shared_memory(
        weight.dtype.element_ty, [K.tile.stages, K.tile.columns, K.tile.depth], _IN_SHARED
    )
    filled = gl.allocate_shared_memory(gl.int64, [K.tile.stages, 1], mbarrier.MBarrierLayout())
    emptied = gl.allocate_shared_memory(gl.int64, [K.tile.stages, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(gl.constexpr(K.tile.stages)):
        mbarrier.init(filled.index(stage), count=1)
        mbarrier.init(emptied.index(stage), count=2)
    ring = (xs, weights, filled, emptied)
    gl.warp_specialize(
        [
            (_multiply, (ring, scales, ends, rows, 0, K)),
            (_multiply, (ring, scales, ends, rows, 2 * _PART, K)),
            (_copy, (ring, x_source, weight_source, rows, K)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[232, 40],
    )


@gluon.jit
def _my_tiles(rows: gl.tensor, K: gl.constexpr) -> gl.tuple:
    """Their range. On a chip with fewer multiprocessors, the workgroups that would have to wait for one get none."""
    present = gl.inline_asm_elementwise("mov.u32 $0, %nsmid;", "=r", [], gl.int32, is_pure=True, pack=1)
    workers, count = gl.minimum(gl.num_programs(0), present), gl.cdiv(rows, K.tile.rows) * K.column_tiles
    return gl.where(gl.program_id(0) < workers, gl.program_id(0), count), count, workers


@gluon.jit
def _copy(ring: gl.tuple, x_source: gl.tensor, weight_source: gl.tensor, rows: gl.tensor, K: gl.constexpr) -> None:
    """What lies outside an operand arrives as zeros."""
    xs, weights, filled, emptied = ring
    first, count, workers = _my_tiles(rows, K)
    step = 0
    for index in range(first, count, workers):
        top, left = tile_corner(index, rows, K)
        for start in range(0, K.depth, K.tile.depth):
            stage = step % K.tile.stages
            mbarrier.wait(emptied.index(stage), (step // K.tile.stages + 1) % 2)
            mbarrier.expect(filled.index(stage), (K.tile.rows + K.tile.columns) * K.tile.depth)
            _start_copy(x_source, [top, start], filled.index(stage), xs.index(stage))
            _start_copy(weight_source, [left, start], filled.index(stage), weights.index(stage))
            step += 1


@gluon.jit
def _multiply(
    ring: gl.tuple, scales: gl.tuple, ends: gl.tuple, rows: gl.tensor, OFFSET: gl.constexpr, K: gl.constexpr
) -> None:
    xs, weights, filled, emptied = ring
    first, count, workers = _my_tiles(rows, K)
    step = 0
    for index in range(first, count, workers):
        top, left = tile_corner(index, rows, K)
        row, _ = _places(top + OFFSET, left, _IN_REGISTERS, K)
        upper = gl.full([_PART, K.tile.columns], 0, gl.float32, _IN_REGISTERS)
        lower, part = upper, upper
        for block in range(gl.cdiv(K.depth, K.tile.depth)):
            stage = step % K.tile.stages
            if K.scale_block is not None:
                upper_scale = block_scale(scales, gl.minimum(row, rows - 1), left, block, K)
                lower_scale = block_scale(scales, gl.minimum(row + _PART, rows - 1), left, block, K)
            mbarrier.wait(filled.index(stage), step // K.tile.stages % 2)
            x, weight = xs.index(stage), weights.index(stage).permute((1, 0))
            part = _product(x.slice(OFFSET, _PART), weight, part)
            upper += part if K.scale_block is None else part * upper_scale
            part = _product(x.slice(OFFSET + _PART, _PART), weight, part)
            mbarrier.arrive(emptied.index(stage))
            lower += part if K.scale_block is None else part * lower_scale
            step += 1
        _finish(upper, scales, ends, top + OFFSET, left, rows, K)
        _finish(lower, scales, ends, top + OFFSET + _PART, left, rows, K)


@gluon.jit
def _product(x: gl.tensor, weight: gl.tensor, registers: gl.tensor) -> gl.tensor:
    return warpgroup_mma_wait(0, [warpgroup_mma(x, weight, registers, use_acc=False, is_async=True)])


@gluon.jit
def _finish(
    total: gl.tensor,
    scales: gl.tuple,
    ends: gl.tuple,
    top: gl.tensor,
    left: gl.tensor,
    rows: gl.tensor,
    K: gl.constexpr,
) -> None:
    row, column = _places(top, left, _IN_REGISTERS, K)
    if K.scale_block is None:
        total = scaled(total, scales, gl.minimum(row, rows - 1), gl.minimum(column, K.columns - 1), K)
    values = gl.convert_layout(epilogue(total, ends, row, column, rows, K), _FOR_STORES)
    stored_row, stored_column = _places(top, left, _FOR_STORES, K)
    store(values, ends, stored_row, stored_column, rows, K)


@gluon.jit
def _places(top: gl.tensor, left: gl.tensor, LAYOUT: gl.constexpr, K: gl.constexpr) -> gl.tuple:
    row = top + gl.arange(0, _PART, gl.SliceLayout(1, LAYOUT))
    column = left + gl.arange(0, K.tile.columns, gl.SliceLayout(0, LAYOUT))
    return row[:, None], column[None, :]
