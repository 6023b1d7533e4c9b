"""Rotary positions, in the form that pairs each channel with the one half a head away."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from turbine_te.kernels.cpu import formats
from turbine_te.kernels.cpu.builder import Buffer, Builder, Index, Value, minimum, registers
from turbine_te.kernels.cpu.kernel import CpuKernel
from turbine_te.kernels.kernel import ceil_div

_WORKGROUP_ELEMENTS = 8192


@dataclass(frozen=True)
class Rotary(CpuKernel):
    """Operands: x of `[row, head, depth]`, then float32 cosines and sines of `[row, depth]`."""

    name: ClassVar[str] = "rotary"
    rows: int | None
    heads: int
    depth: int
    dtype: torch.dtype

    @property
    def block_rows(self) -> int:
        return max(1, _WORKGROUP_ELEMENTS // (self.heads * self.depth))

    def workgroups(self, *sizes: Any) -> Any:
        return ceil_div(sizes[0], self.block_rows)

    def emit(self, b: Builder) -> None:
        rows, element, width = b.size(self.rows), formats.STORAGE[self.dtype], self.heads * self.depth
        x, tables = b.buffer(element, rows * width), [b.buffer("f32", rows * self.depth) for _ in range(2)]
        result, first = b.buffer(element, rows * width), b.workgroup() * self.block_rows
        for row in b.range(first, minimum(first + self.block_rows, rows)):
            for start in b.range(row * width, (row + 1) * width, self.depth):
                for column, count, value in rotated(x, start, self.depth, tables, row * self.depth):
                    formats.store_floats(result, start + column, value, count)


def rotated(
    x: Buffer, start: Index, depth: int, tables: list[Buffer], table_start: Index
) -> Iterator[tuple[int, int | None, Value]]:
    """The registers of one head, each with its column and its count of lanes. With no tables, they are as stored."""
    lanes, half = x.builder.isa.lanes, depth // 2
    if not tables:
        yield from ((at, count, formats.load_floats(x, start + at, count)) for at, count in registers(depth, lanes))
        return
    for column, count in registers(half, lanes):
        low, high = (formats.load_floats(x, start + at, count) for at in (column, column + half))
        for at, own, partner in ((column, low, high * -1.0), (column + half, high, low)):
            cosine, sine = (formats.load_floats(table, table_start + at, count) for table in tables)
            yield at, count, own * cosine + partner * sine
