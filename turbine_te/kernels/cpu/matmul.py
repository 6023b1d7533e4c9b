"""The matrix product, with its scales, bias and epilogue.

A workgroup owns one block of rows and one panel of columns. With many rows it decodes a chunk of the panel into
the first-level cache and passes every tile of rows over it. With a few it decodes in registers, since each weight
is then used once and memory sets the pace.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch

from turbine_te.kernels.cpu import formats
from turbine_te.kernels.cpu.builder import Builder, Index, Value, minimum
from turbine_te.kernels.cpu.functions import ACTIVATIONS, COMBINATIONS
from turbine_te.kernels.cpu.kernel import CpuKernel
from turbine_te.kernels.cpu.panels import Panels
from turbine_te.kernels.cpu.tile import Step, multiply_tile
from turbine_te.kernels.kernel import ceil_div, round_up

_CHUNK_BYTES = 16 * 1024
_BLOCK_ROWS = 144
_FEW_ROWS = 4
_CACHE_LINE = 64
_STREAM_AHEAD_BYTES = 8192


@dataclass(frozen=True)
class Matmul(CpuKernel):
    """`epilogue(x @ weight.T * x_scale * weight_scale + bias)`, summed in float32.

    Operands, each only if used: x as float32, or as bfloat16 of even depth if the panels are paired; the packed
    weight; `x_scale` of `[rows, blocks]`; the packed `weight_scale` and bias; one tensor shaped like the result for
    each combination in the epilogue.
    """

    name: ClassVar[str] = "matmul"
    rows: int | None
    panels: Panels
    dtype: torch.dtype
    x_scale: bool = False
    weight_scale: bool = False
    scale_block: int | None = None  # the depth that one scale covers, if not all of it
    bias: bool = False
    epilogue: tuple[str, ...] = ()

    def workgroups(self, *sizes: Any) -> Any:
        (rows,) = sizes
        return ceil_div(rows, _BLOCK_ROWS) * self.panels.count

    def emit(self, b: Builder) -> None:
        _Workgroup(self, b).emit()


class _Workgroup:
    def __init__(self, kernel: Matmul, b: Builder) -> None:
        self.kernel, self.b, self.panels = kernel, b, kernel.panels
        panels, columns = kernel.panels, kernel.panels.count * kernel.panels.width
        rows = b.size(kernel.rows)
        self.blocks = ceil_div(panels.depth, kernel.scale_block or panels.depth)
        self.block_steps = kernel.scale_block // panels.per_step if kernel.scale_block else None
        self.operand = "i32" if panels.paired else "f32"
        self.x = b.buffer(self.operand, rows * panels.steps)
        self.weights = b.buffer(formats.STORAGE[panels.dtype], panels.count * panels.steps * panels.step_length)
        self.x_scale = b.buffer("f32", rows * self.blocks) if kernel.x_scale else None
        self.weight_scale = b.buffer("f32", columns * self.blocks) if kernel.weight_scale else None
        self.bias = b.buffer("f32", columns) if kernel.bias else None
        result = partial(b.buffer, formats.STORAGE[kernel.dtype], rows * panels.columns)
        self.others = [result() for step in kernel.epilogue if step in COMBINATIONS]
        self.result = result()

        self.all_rows = rows
        self.panel = b.workgroup() % panels.count
        # Blocks are made equal, so that none is left with a row or two.
        block_rows = round_up(ceil_div(rows, ceil_div(rows, _BLOCK_ROWS)), b.isa.tile_rows)
        self.first_row = b.workgroup() // panels.count * block_rows
        self.rows = minimum(rows - self.first_row, block_rows)
        self.sums = b.scratch("f32", (_BLOCK_ROWS + _FEW_ROWS) * panels.width)

    def emit(self) -> None:
        b, rows = self.b, self.all_rows
        for offset in b.range(0, (self.rows + _FEW_ROWS) * self.panels.width, b.isa.lanes):
            self.sums.store(offset, b.constant(0, b.floats))
        for _ in b.when(rows <= 1):
            self._stream(1)
        for _ in b.when(rows > 1):
            for _ in b.when(rows <= _FEW_ROWS):
                self._stream(rows if isinstance(rows, int) else _FEW_ROWS)
        for _ in b.when(rows > _FEW_ROWS):
            self._reuse()
        self._finish()

    def _stream(self, height: int) -> None:
        panels = self.panels
        itemsize = panels.dtype.itemsize

        def load(step: Value) -> list[Value]:
            step = self.panel * panels.steps + step
            for line in range(0, panels.step_length * itemsize, _CACHE_LINE):
                self.weights.prefetch(step * panels.step_length + (_STREAM_AHEAD_BYTES + line) // itemsize)
            return panels.load_step(self.weights, step)

        self._add_tile(0, height, 0, panels.steps, load)

    def _reuse(self) -> None:
        b, panels, height = self.b, self.panels, self.b.isa.tile_rows
        lanes = b.isa.lanes
        chunk = _CHUNK_BYTES // (4 * panels.width)
        chunk = round_up(ceil_div(panels.steps, ceil_div(panels.steps, chunk)), self.block_steps or 4)
        decoded = b.scratch(self.operand, chunk * panels.width) if panels.needs_decoding else None
        # While it computes, each tile fetches its share of the next chunk from memory.
        stride = minimum(
            ceil_div(panels.step_length, ceil_div(self.rows, height)), _CACHE_LINE // panels.dtype.itemsize
        )

        for first in b.range(0, panels.steps, chunk):
            steps = minimum(panels.steps - first, chunk)
            start = self.panel * panels.steps + first
            if decoded:
                for step in b.range(0, steps):
                    for column, vector in enumerate(panels.load_step(self.weights, start + step)):
                        decoded.store(step * panels.width + column * lanes, vector)

            def load(
                row: Value, step: Value, first: Value = first, start: Value = start, steps: Index = steps
            ) -> list[Value]:
                step = step - first
                self.weights.prefetch((start + steps) * panels.step_length + (row // height * steps + step) * stride, 2)
                if not decoded:
                    return panels.load_step(self.weights, start + step)
                return [decoded.load(step * panels.width + column, lanes) for column in range(0, panels.width, lanes)]

            # A tile that would be mostly past the end gives way to a lower one.
            whole = (self.rows + (height - 3)) // height * height
            for row in b.range(0, whole, height):
                self._add_tile(row, height, first, steps, partial(load, row))
            for row in b.range(whole, self.rows, 2):
                self._add_tile(row, 2, first, steps, partial(load, row))

    def _add_tile(
        self, top: Index, height: int, first: Index, steps: Index, load: Callable[[Value], list[Value]]
    ) -> None:
        """Adds `steps` steps of the rows from `top` on to their sums. Rows past the end repeat the last one."""
        b, panels = self.b, self.panels
        rows = [self.first_row + minimum(top + row, self.rows - 1) for row in range(height)]
        unroll = math.gcd(panels.steps, 2)

        for start in b.range(first, first + steps, self.block_steps or steps):

            def operands(offset: Value, start: Value = start) -> Step:
                step = start + offset
                return [partial(self.x.load, row * panels.steps + step) for row in rows], load(step)

            count = minimum(panels.steps - start, self.block_steps) if self.block_steps else steps
            tile = multiply_tile(b, height, panels.vectors, count, operands, unroll=unroll)
            for row, vectors in enumerate(tile):
                for column, vector in zip(range(0, panels.width, b.isa.lanes), vectors, strict=True):
                    place = (top + row) * panels.width + column
                    if self.block_steps:
                        vector = self._scale(vector, rows[row], column, start // self.block_steps)
                    self.sums.store(place, self.sums.load(place, b.isa.lanes) + vector)

    def _scale(self, value: Value, row: Index, column: Index, block: Index) -> Value:
        if self.x_scale:
            value = value * self.x_scale.load(row * self.blocks + block)
        if self.weight_scale:
            place = (self.panel * self.blocks + block) * self.panels.width + column
            value = value * formats.load_floats(self.weight_scale, place)
        return value

    def _finish(self) -> None:
        b, panels = self.b, self.panels
        left = self.panel * panels.width
        width = minimum(panels.columns - left, panels.width)
        for row in b.range(0, self.rows):
            for column in b.range(0, width, b.isa.lanes):
                count = width - column if panels.columns % b.isa.lanes else None
                place = (self.first_row + row) * panels.columns + left + column
                value = formats.load_floats(self.sums, row * panels.width + column)
                if not self.block_steps:
                    value = self._scale(value, self.first_row + row, column, 0)
                if self.bias:
                    value = value + formats.load_floats(self.bias, left + column)
                others = iter(self.others)
                for step in self.kernel.epilogue:
                    if step in COMBINATIONS:
                        value = COMBINATIONS[step](value, formats.load_floats(next(others), place, count))
                    else:
                        value = ACTIVATIONS[step](value)
                formats.store_floats(self.result, place, value, count)
