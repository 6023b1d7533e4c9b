"""Where a product finds the rows of its left operand: in a matrix, in a convolution's windows, or by making one."""

from collections.abc import Callable
from typing import NamedTuple

from turbine_te.kernels.cpu.builder import Builder, Index, IndexTable, Value
from turbine_te.kernels.cpu.panels import Panels
from turbine_te.kernels.cpu.rows import RowPasses, Rows
from turbine_te.kernels.cpu.windows import Walker, Windows


class Run(NamedTuple):
    """A stretch of a row that is consecutive in memory."""

    base: Index  # step i of the row is at base + i
    exists: Value | bool = True  # it does not in a convolution's padding


class Matrix:
    def __init__(self, b: Builder, panels: Panels, rows: Index, scale_blocks: int) -> None:
        self.row_steps = panels.steps  # from one row to the next, as a rule
        self.values = b.buffer(panels.operand, rows * panels.steps)
        self.scales = b.buffer("f32", rows * scale_blocks) if scale_blocks else None

    def begin(self, first_row: Index, rows: Index, group: Index) -> None:
        """Called once, with a workgroup's share."""
        self._first_row = first_row

    def runs(self, number: Value) -> Callable[[Index], Run]:
        """That run of each row, counted from the workgroup's first."""
        return lambda row: Run((self._first_row + row) * self.row_steps)


class Prepared(Matrix):
    """A single row, which each workgroup normalizes and quantizes for itself. That costs less than a dispatch."""

    def __init__(self, b: Builder, panels: Panels, scale_blocks: int, preparation: Rows) -> None:
        self._b, self.row_steps = b, panels.steps
        self._passes = RowPasses(preparation, b, 1, b.scratch)
        self.values = b.scratch("i32", panels.steps) if panels.paired else self._passes.values
        if preparation.quantization and preparation.quantization.dynamic:
            self.scales = self._passes.scales
        else:
            self.scales = b.buffer("f32", scale_blocks) if scale_blocks else None

    def begin(self, first_row: Index, rows: Index, group: Index) -> None:
        super().begin(0, rows, group)
        b, made = self._b, self._passes.values
        self._passes.run(b.index(0))
        for step in b.range(0, self.row_steps, b.isa.lanes) if made is not self.values else ():
            left = self.row_steps - step if self.row_steps % b.isa.lanes else None
            pairs = made.load(step * 2, 2 * b.isa.lanes, None if left is None else left * 2)
            self.values.store(step, pairs.bitcast("i32"), left)


class Windowed(Matrix):
    """A row is a window of the input, read where it lies, and a run is one tap's channels."""

    def __init__(self, b: Builder, panels: Panels, rows: Index, windows: Windows, most_rows: int) -> None:
        self._b, self._walker = b, Walker(windows, b, rows)
        self._pixel_steps, self._run_steps = windows.channels // panels.per_step, panels.steps // windows.taps
        self.values, self.scales = b.buffer(panels.operand, self._walker.pixels * self._pixel_steps), None
        self.row_steps = self._pixel_steps * windows.axes[-1].stride
        self._origins = [IndexTable(b, most_rows) for _ in range(1 + len(windows.axes))]

    def begin(self, first_row: Index, rows: Index, group: Index) -> None:
        self._group = group
        for row in self._b.range(0, rows):
            for table, value in zip(self._origins, self._walker.origin(row + first_row), strict=True):
                table.store(row, value)

    def runs(self, number: Value) -> Callable[[Index], Run]:
        offset, shift = self._walker.offset(number), (self._group - number) * self._run_steps

        def run(row: Index) -> Run:
            pixel, inside = self._walker.locate([table.load(row) for table in self._origins], offset)
            return Run(pixel * self._pixel_steps + shift, inside)

        return run
