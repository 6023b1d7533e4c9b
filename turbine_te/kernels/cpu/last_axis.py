"""Softmax and running sums along the last axis, which may be dynamic."""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from turbine_te.kernels.cpu import formats
from turbine_te.kernels.cpu.builder import Buffer, Builder, Index, Type, Value, minimum
from turbine_te.kernels.cpu.functions import exp_of_negative
from turbine_te.kernels.cpu.kernel import CpuKernel
from turbine_te.kernels.kernel import ceil_div

_WORKGROUP_ELEMENTS = 8192
_USUAL_WIDTH = 2048


@dataclass(frozen=True)
class _Row:
    x: Buffer
    result: Buffer
    start: Value
    width: Index

    def fold(self, filler: float, initial: float, body: Callable[[Value, Value], Value]) -> Value:
        """`body` takes the running value and each register. Lanes past the end hold `filler`."""
        b = self.x.builder
        return self.walk(filler, b.constant(initial, b.floats), lambda running, value, _: body(running, value))

    def walk(
        self, filler: float, initial: Value, body: Callable[[Value, Value, Callable[[Value], None]], Value]
    ) -> Value:
        """The same, with a function that stores a register of the result at that place."""
        b = self.x.builder
        lanes, rest = b.isa.lanes, self.width % b.isa.lanes

        def step(column: Index, running: Value, count: Index | None = None) -> Value:
            value = formats.load_floats(self.x, self.start + column, count)
            value = value if count is None else b.mask(count, lanes).select(value, filler)
            return body(
                running, value, lambda made: formats.store_floats(self.result, self.start + column, made, count)
            )

        (running,) = b.fold(0, self.width - rest, lanes, [initial], lambda column, carried: [step(column, *carried)])
        return running if isinstance(rest, int) and not rest else step(self.width - rest, running, rest)


@dataclass(frozen=True)
class LastAxis(CpuKernel):
    """Its operand and its result are `[rows, width]`."""

    rows: int | None
    width: int | None
    dtype: torch.dtype

    @property
    def block_rows(self) -> int:
        return max(1, _WORKGROUP_ELEMENTS // (self.width or _USUAL_WIDTH))

    def workgroups(self, *sizes: Any) -> Any:
        return ceil_div(sizes[0], self.block_rows)

    def emit(self, b: Builder) -> None:
        rows, width, first = b.size(self.rows), b.size(self.width), b.workgroup() * self.block_rows
        x, result = (b.buffer(formats.STORAGE[self.dtype], rows * width) for _ in range(2))
        for row in b.range(first, minimum(first + self.block_rows, rows)):
            self.compute(_Row(x, result, row * width, width))

    @abstractmethod
    def compute(self, row: _Row) -> None: ...


@dataclass(frozen=True)
class Softmax(LastAxis):
    name: ClassVar[str] = "softmax"
    logarithm: bool

    def compute(self, row: _Row) -> None:
        # The peak passes over NaN, which reaches the whole row through the total.
        peak = row.fold(-math.inf, -math.inf, Value.at_least).reduce(Value.at_least)
        total = row.fold(-math.inf, 0, lambda total, x: total + exp_of_negative(x - peak)).reduce(Value.__add__)
        scale = total.math("log") if self.logarithm else 1.0 / total

        def finish(unused: Value, x: Value, store: Callable[[Value], None]) -> Value:
            store(x - peak - scale if self.logarithm else exp_of_negative(x - peak) * scale)
            return unused

        row.walk(0, scale, finish)


@dataclass(frozen=True)
class RunningSum(LastAxis):
    """The total is carried in float64, as in torch, since a long row's would drift in float32."""

    name: ClassVar[str] = "running_sum"

    def compute(self, row: _Row) -> None:
        lanes = self.isa.lanes

        def add(before: Value, x: Value, store: Callable[[Value], None]) -> Value:
            for bit in range(lanes.bit_length() - 1):
                x = x + x.shuffle(x.like(0), [lane - 2**bit if lane >= 2**bit else lanes for lane in range(lanes)])
            x = x.convert("extf", "f64")
            store((before + x).convert("truncf", "f32"))
            return before + x.shuffle(x, [lanes - 1] * lanes)

        row.walk(0, row.x.builder.constant(0, Type("f64", lanes)), add)
