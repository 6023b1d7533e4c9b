"""Copies rows of a table, as an embedding does."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from turbine_te.kernels.cpu import formats
from turbine_te.kernels.cpu.builder import Builder, minimum
from turbine_te.kernels.cpu.kernel import CpuKernel
from turbine_te.kernels.kernel import ceil_div

_BLOCK_ROWS = 16


@dataclass(frozen=True)
class Lookup(CpuKernel):
    """Operands: the table of `[entries, width]`, and an int64 index for each row of the result."""

    name: ClassVar[str] = "lookup"
    entries: int
    width: int
    dtype: torch.dtype

    def workgroups(self, *sizes: Any) -> Any:
        return ceil_div(sizes[0], _BLOCK_ROWS)

    def emit(self, b: Builder) -> None:
        rows, element, lanes, width = b.size(None), formats.STORAGE[self.dtype], b.isa.lanes, self.width
        table, indices = b.buffer(element, self.entries * width), b.buffer("i64", rows)
        result, first = b.buffer(element, rows * width), b.workgroup() * _BLOCK_ROWS
        for row in b.range(first, minimum(first + _BLOCK_ROWS, rows)):
            entry = indices.load(row).convert("index_cast", "index").at_least(0).at_most(self.entries - 1)
            for column in b.range(0, width, lanes):
                count = width - column if width % lanes else None
                result.store(row * width + column, table.load(entry * width + column, lanes, count), count)
