"""The matrix product, with its scales, bias and formula. A convolution is one whose rows are windows.

A workgroup owns one block of rows and one panel of columns. With many rows it decodes a chunk of the panel into
the first-level cache and passes every tile of rows over it. With a few it decodes in registers, since each weight
is then used once and memory sets the pace.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch

from turbine_te.dynamo.fusion import Step
from turbine_te.kernels.cpu import formats
from turbine_te.kernels.cpu.activations import Matrix, Prepared, Windowed
from turbine_te.kernels.cpu.builder import Buffer, Builder, Index, Value, minimum
from turbine_te.kernels.cpu.formula import PARTNER, UNCHANGED, Evaluator
from turbine_te.kernels.cpu.kernel import CpuKernel
from turbine_te.kernels.cpu.panels import Panels
from turbine_te.kernels.cpu.rows import Rows
from turbine_te.kernels.cpu.tile import Operands, multiply_tile
from turbine_te.kernels.cpu.windows import Windows
from turbine_te.kernels.kernel import ceil_div, round_up

_CHUNK_BYTES = 16 * 1024
_BLOCK_ROWS = 144
_FEW_ROWS = 4
_CACHE_LINE = 64
_STREAM_AHEAD_BYTES = 4096
_STREAM_BYTES = 256 * 1024  # the most that a workgroup with few rows takes, if that is several panels
_LEAST_WORKGROUPS = 12


@dataclass(frozen=True)
class Matmul(CpuKernel):
    """`formula(x * x_scale @ weight.T * weight_scale + bias)`, summed in float32.

    Operands, each only if used: x as float32, or as bfloat16 of even depth if the panels are paired; `x_scale` of
    `[rows, blocks]`; the packed weight, `weight_scale` and bias; those of the formula. With a `preparation`, its
    operands stand for those of the first two that it makes.

    Each result, and each group within one, begins a panel. If the formula has a partner, its columns fill the second
    half of each panel.
    """

    name: ClassVar[str] = "matmul"
    rows: int | None
    panels: Panels
    dtype: torch.dtype
    widths: tuple[int, ...]  # of the results
    x_scale: bool = False
    weight_scale: bool = False
    scale_block: int | None = None  # the depth that one scale covers, if not all of it
    bias: bool = False
    formula: tuple[Step, ...] = UNCHANGED
    preparation: Rows | None = None

    @property
    def streams(self) -> bool:
        """Whether the rows are known to be few."""
        return type(self) is Matmul and self.rows is not None and self.rows <= _FEW_ROWS

    @property
    def reach(self) -> int:
        """The columns of a result that one panel yields."""
        return self.panels.width // (1 + any(step.op == PARTNER for step in self.formula))

    @property
    def span(self) -> int:
        """The panels of one workgroup."""
        size = self.panels.steps * self.panels.step_length * self.panels.dtype.itemsize
        return max(1, min(self.panels.count // _LEAST_WORKGROUPS, _STREAM_BYTES // size)) if self.streams else 1

    def workgroups(self, *sizes: Any) -> Any:
        if self.streams:
            return ceil_div(self.panels.count, self.span)
        return ceil_div(sizes[0], _BLOCK_ROWS) * self.panels.count + 1

    def emit(self, b: Builder) -> None:
        _Workgroup(self, b).emit()


@dataclass(frozen=True, kw_only=True)
class Convolution(Matmul):
    """x is `[batch, *axes, channels]`, and a row of the weights is `[tap, channel of the group]`."""

    name: ClassVar[str] = "convolution"
    windows: Windows
    groups: int


@dataclass(frozen=True, kw_only=True)
class Batched(Matmul):
    """So many products, one after the other in x, the weights and the result. Its sizes are rows and batches."""

    name: ClassVar[str] = "batched"
    batches: int | None

    def workgroups(self, *sizes: Any) -> Any:
        return ceil_div(sizes[0], _BLOCK_ROWS) * self.panels.count * sizes[1] + 1


class _Workgroup:
    batch: Index = 0
    panel: Value
    first_row: Index
    rows: Index

    def __init__(self, kernel: Matmul, b: Builder) -> None:
        self.kernel, self.b, self.panels = kernel, b, kernel.panels
        panels, columns = kernel.panels, kernel.panels.count * kernel.panels.width
        self.all_rows = b.size(kernel.rows)
        self.batches = b.size(kernel.batches) if isinstance(kernel, Batched) else 1
        rows = self.all_rows * self.batches
        self.blocks = ceil_div(panels.depth, kernel.scale_block or panels.depth)
        # The sum is cut into runs wherever its scales change, or its rows are not consecutive.
        self.run_steps = kernel.scale_block // panels.per_step if kernel.scale_block else panels.steps
        self.groups, scale_blocks = 1, self.blocks * kernel.x_scale
        if isinstance(kernel, Convolution):
            self.x: Matrix = Windowed(b, panels, rows, kernel.windows, _BLOCK_ROWS)
            self.groups, self.run_steps = kernel.groups, panels.steps // kernel.windows.taps
        elif kernel.preparation:
            self.x = Prepared(b, panels, scale_blocks, kernel.preparation)
        else:
            self.x = Matrix(b, panels, rows, scale_blocks)
        self.weights = b.buffer(
            formats.STORAGE[panels.dtype], self.batches * (panels.count * panels.steps * panels.step_length)
        )
        self.weight_scale = b.buffer("f32", columns * self.blocks) if kernel.weight_scale else None
        self.bias = b.buffer("f32", columns) if kernel.bias else None
        self.formula = Evaluator(b, kernel.formula, kernel.dtype, rows, kernel.widths[0])
        self.results = [b.buffer(formats.STORAGE[kernel.dtype], rows * width) for width in kernel.widths]
        self.sums = b.scratch("f32", ((0 if kernel.streams else _BLOCK_ROWS) + _FEW_ROWS) * panels.width)

    def emit(self) -> None:
        b, kernel = self.b, self.kernel
        if kernel.streams:
            self.first_row, self.rows, first = 0, self.all_rows, b.workgroup() * kernel.span
            self._prefetch_start(first)
            self.x.begin(0, self.rows, 0)
            for panel in b.range(first, minimum(first + kernel.span, self.panels.count)):
                self.panel = panel
                self._stream(kernel.rows or 1)
                self._finish(0, self.rows)
            return
        for _ in b.when(self.all_rows * self.batches > 0):
            self._take_share()
            for _ in b.when(self.rows > 0):
                self.x.begin(self.first_row, self.rows, self.panel // (self.panels.count // self.groups))
                may_be_few = kernel.rows is None and type(kernel) is Matmul
                for _ in b.when(may_be_few and self.all_rows <= _FEW_ROWS):
                    for _ in b.when(self.all_rows <= 1):
                        self._stream(1)
                    for _ in b.when(self.all_rows > 1):
                        self._stream(_FEW_ROWS)
                    self._finish(0, self.rows)
                for _ in b.when(not may_be_few or self.all_rows > _FEW_ROWS):
                    self._reuse()

    def _take_share(self) -> None:
        """The last share is split between two workgroups, so that workers end together when the count is odd."""
        b, rows, height = self.b, self.all_rows, self.b.isa.tile_rows
        blocks = ceil_div(rows, _BLOCK_ROWS)
        last = blocks * self.panels.count * self.batches - 1
        share = b.workgroup().at_most(last)
        # Blocks are made equal, so that none is left with a row or two.
        block_rows = round_up(ceil_div(rows, blocks), height)
        block = share // self.panels.count
        if isinstance(self.kernel, Batched):
            self.batch, block = block // blocks, block % blocks
        top = block * block_rows + self.batch * rows
        bottom = (top + block_rows).at_most((self.batch + 1) * rows)
        middle = (top + round_up(ceil_div(block_rows, 2), height)).at_most(bottom)
        self.panel, self.first_row = share % self.panels.count, (b.workgroup() > last).select(middle, top)
        self.rows = b.workgroup().equals(last).select(middle, bottom) - self.first_row

    def _prefetch_start(self, panel: Value) -> None:
        panels, itemsize = self.panels, self.panels.dtype.itemsize
        for offset in self.b.range(0, _STREAM_AHEAD_BYTES // itemsize, _CACHE_LINE // itemsize):
            self.weights.prefetch(panel * (panels.steps * panels.step_length) + offset)

    def _stream(self, height: int) -> None:
        panels, itemsize = self.panels, self.panels.dtype.itemsize

        def load(step: Value) -> list[Value]:
            step = self.panel * panels.steps + step
            for line in range(0, panels.step_length * itemsize, _CACHE_LINE):
                self.weights.prefetch(step * panels.step_length + (_STREAM_AHEAD_BYTES + line) // itemsize)
            return panels.load_step(self.weights, step)

        self._clear(height)
        self._add_tile(0, height, 0, panels.steps, load)

    def _reuse(self) -> None:
        b, panels, height, lanes = self.b, self.panels, self.b.isa.tile_rows, self.b.isa.lanes
        chunk = _CHUNK_BYTES // (4 * panels.width)
        whole_runs = self.run_steps if self.run_steps <= chunk < panels.steps else 4
        chunk = round_up(ceil_div(panels.steps, ceil_div(panels.steps, chunk)), whole_runs)
        decoded = b.scratch(panels.operand, chunk * panels.width) if panels.needs_decoding else None
        # While it computes, each tile fetches its share of the next chunk from memory.
        stride = minimum(
            ceil_div(panels.step_length, ceil_div(self.rows, height)), _CACHE_LINE // panels.dtype.itemsize
        )
        self._clear(self.rows + _FEW_ROWS)

        for first in b.range(0, panels.steps, chunk):
            steps = minimum(panels.steps - first, chunk)
            start = (self.panel + self.batch * panels.count) * panels.steps + first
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

            for top in b.range(0, self.rows, height):
                bottom = (top + height).at_most(self.rows)
                for _ in b.when(first + chunk >= panels.steps):
                    self._prefetch_results(top, bottom)
                for _ in b.when(bottom - top >= height - 1):
                    self._add_tile(top, height, first, steps, partial(load, top))
                # A tile that would be partly past the end gives way to lower ones.
                for row in b.range((bottom - top >= height - 1).select(bottom, top), bottom, 2):
                    self._add_tile(row, 2, first, steps, partial(load, top))
                for _ in b.when(first + chunk >= panels.steps):
                    self._finish(top, bottom)

    def _clear(self, rows: Index) -> None:
        for offset in self.b.range(0, rows * self.panels.width, self.b.isa.lanes):
            self.sums.store(offset, self.b.constant(0, self.b.floats))

    def _add_tile(
        self, top: Index, height: int, first: Index, steps: Index, load: Callable[[Value], list[Value]]
    ) -> None:
        """Adds `steps` steps of the rows from `top` on to their sums. Rows past the end repeat the last one."""
        b, panels, length = self.b, self.panels, self.run_steps
        rows = [minimum(top + row, self.rows - 1) for row in range(height)]
        numbers = (first // length, ceil_div(first + steps, length)) if length < panels.steps else (0, 1)

        for number in b.range(*numbers):
            start = (number * length).at_least(first)
            # It is never zero. Unless LLVM knows that, it may keep two sets of sums, and spill them.
            count = ((number * length + length).at_most(first + steps) - start).at_least(1)
            runs = list(map(self.x.runs(number), rows))

            if height == b.isa.tile_rows and not self.kernel.streams:
                # The next tile's rows are too far apart for the processor to foresee, and often in another's cache.
                for step in b.range(
                    start + height * self.x.row_steps, start + height * self.x.row_steps + count, _CACHE_LINE // 4
                ):
                    for run in runs:
                        self.x.values.prefetch(run.base + step)

            def operands(offset: Value, start: Value = start, runs: list[Any] = runs) -> Operands:
                step = start + offset
                return [partial(self.x.values.load, run.base + step) for run in runs], load(step)

            tile = multiply_tile(b, height, panels.vectors, count, operands, unroll=math.gcd(panels.steps, length, 2))
            for row, vectors in enumerate(tile):
                for _ in b.when(runs[row].exists):
                    for column, vector in zip(range(0, panels.width, b.isa.lanes), vectors, strict=True):
                        place = (top + row) * panels.width + column
                        if self.kernel.scale_block:
                            vector = self._scale(vector, rows[row], column, number)
                        self.sums.store(place, self.sums.load(place, b.isa.lanes) + vector)

    def _scale(self, value: Value, row: Index, column: Index, block: Index) -> Value:
        if self.x.scales:
            value = value * self.x.scales.load((self.first_row + row) * self.blocks + block)
        if self.weight_scale:
            place = (self.panel * self.blocks + block) * self.panels.width + column
            value = value * formats.load_floats(self.weight_scale, place)
        return value

    def _prefetch_results(self, top: Index, bottom: Index) -> None:
        b, line = self.b, _CACHE_LINE // self.kernel.dtype.itemsize
        for result, width, left, filled in self._columns():
            for row in b.range(self.first_row + top, self.first_row + bottom):
                for column in b.range(left, left + filled, line):
                    result.prefetch(row * width + column, write=True)
                    self.formula.prefetch(row, column)

    def _finish(self, top: Index, bottom: Index) -> None:
        b, lanes, reach = self.b, self.b.isa.lanes, self.kernel.reach
        for result, width, left, filled in self._columns():
            for row in b.range(top, bottom):
                for column in b.range(0, filled, lanes):
                    count = filled - column if width // self.groups % lanes else None
                    partner = self._total(row, column + reach) if reach < self.panels.width else None
                    at = self.first_row + row, left + column
                    value = self.formula(self._total(row, column), *at, count, partner)
                    formats.store_floats(result, at[0] * width + at[1], value, count)

    def _columns(self) -> Iterator[tuple[Buffer, int, Value, Index]]:
        """The result that this panel belongs to, its width, and the panel's first column and count of them."""
        reach, first_panel = self.kernel.reach, 0
        for result, width in zip(self.results, self.kernel.widths, strict=True):
            group_width = width // self.groups
            group_panels, panel = ceil_div(group_width, reach), self.panel - first_panel
            first_panel += group_panels * self.groups
            for _ in self.b.when(len(self.results) == 1 or (panel >= 0) & (self.panel < first_panel)):
                within = panel % group_panels * reach
                filled = minimum(group_width - within, reach) if group_width % reach else reach
                yield result, width, panel // group_panels * group_width + within, filled

    def _total(self, row: Value, column: Value) -> Value:
        value = formats.load_floats(self.sums, row * self.panels.width + column)
        if not self.kernel.scale_block:
            value = self._scale(value, row, column, 0)
        return value + formats.load_floats(self.bias, self.panel * self.panels.width + column) if self.bias else value
