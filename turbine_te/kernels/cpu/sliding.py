"""Work on windows in which each channel stays apart: depthwise convolution and pooling."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch

from turbine_te.dynamo.fusion import Step
from turbine_te.kernels.cpu import formats
from turbine_te.kernels.cpu.builder import Builder, Index, IndexTable, Value, minimum, registers
from turbine_te.kernels.cpu.formula import Evaluator
from turbine_te.kernels.cpu.kernel import CpuKernel
from turbine_te.kernels.cpu.windows import Walker, Windows
from turbine_te.kernels.kernel import ceil_div

MAX_TAPS = 2048  # a window's taps are listed on the stack
_WORKGROUP_PRODUCTS = 2**18
_VECTORS = 8  # of channels at a time, so that no sum waits for the one before


@dataclass(frozen=True)
class Sliding(CpuKernel):
    """Operands: x of `[batch, *axes, channels]`; to `weigh`, float32 weights of `[tap, channel]` and a bias if there
    is one; those of the formula. A `mean` is over the taps that lie in the input.
    """

    name: ClassVar[str] = "sliding"
    rows: int | None
    windows: Windows
    dtype: torch.dtype
    operation: Literal["weigh", "max", "sum", "mean"]
    formula: tuple[Step, ...]
    bias: bool = False
    divisor: int = 1  # of a sum

    @property
    def block_rows(self) -> int:
        return max(1, _WORKGROUP_PRODUCTS // (self.windows.taps * max(self.windows.channels, 64)))

    def workgroups(self, *sizes: Any) -> Any:
        return ceil_div(sizes[0], self.block_rows)

    def emit(self, b: Builder) -> None:
        rows, lanes, channels, taps = b.size(self.rows), b.isa.lanes, self.windows.channels, self.windows.taps
        walker, element = Walker(self.windows, b, rows), formats.STORAGE[self.dtype]
        x = b.buffer(element, walker.pixels * channels)
        weights = b.buffer("f32", taps * channels) if self.operation == "weigh" else None
        bias = b.buffer("f32", channels) if self.bias else None
        formula = Evaluator(b, self.formula, self.dtype, rows, channels)
        result = b.buffer(element, rows * channels)
        pixels, tap_numbers = IndexTable(b, taps + 1), IndexTable(b, taps + 1)

        def list_taps(row: Value) -> Value:
            """Only those in the input, so that the loops over channels test nothing."""
            origin = walker.origin(row)

            def note(tap: Value, found: list[Value]) -> list[Value]:
                pixel, inside = walker.locate(origin, walker.offset(tap))
                pixels.store(found[0], pixel * channels)
                tap_numbers.store(found[0], tap * channels)
                return [inside.select(found[0] + 1, found[0]) if isinstance(inside, Value) else found[0] + 1]

            if taps > 9:
                return b.fold(0, taps, 1, [b.index(0)], note)[0]
            found = [b.index(0)]
            for tap in range(taps):
                found = note(b.index(tap), found)
            return found[0]

        def combine(row: Value, found: Value, first: Index, width: int) -> None:
            parts = [(first + column, count) for column, count in registers(width, lanes)]

            def take_in(place: Value, totals: list[Value]) -> list[Value]:
                pixel, tap = pixels.load(place), tap_numbers.load(place)
                values = [formats.load_floats(x, pixel + column, count) for column, count in parts]
                if weights:
                    factors = [formats.load_floats(weights, tap + column, count) for column, count in parts]
                    return list(map(Value.fma, values, factors, totals))
                return list(map(_larger if self.operation == "max" else Value.__add__, totals, values))

            start = b.constant(-math.inf if self.operation == "max" else 0, b.floats)
            for (column, count), total in zip(parts, b.fold(0, found, 1, [start] * len(parts), take_in), strict=True):
                sums.store(column - first, total + formats.load_floats(bias, column, count) if bias else total)
            for offset in b.range(0, width, lanes):
                left = width - offset if width % lanes else None
                value = sums.load(offset, lanes)
                if self.operation == "mean":
                    value = value / found.convert("index_cast", "i32").convert("sitofp", "f32")
                value = formula(value / self.divisor if self.divisor != 1 else value, row, first + offset, left)
                formats.store_floats(result, row * channels + first + offset, value, left)

        run, top = _VECTORS * lanes, b.workgroup() * self.block_rows
        sums, rest = b.scratch("f32", run), channels % run
        for row in b.range(top, minimum(top + self.block_rows, rows)):
            found = list_taps(row)
            for first in b.range(0, channels - rest, run) if channels >= run else ():
                combine(row, found, first, run)
            if rest:
                combine(row, found, channels - rest, rest)


def _larger(peak: Value, value: Value) -> Value:
    """NaN if either is."""
    return value.equals(value).select(peak.at_least(value), value)
