"""Norms and quantization, in passes over a row that stays in cache."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from turbine_te.kernels.cpu import formats
from turbine_te.kernels.cpu.builder import Buffer, Builder, Index, Value, minimum
from turbine_te.kernels.cpu.kernel import CpuKernel
from turbine_te.kernels.kernel import ceil_div
from turbine_te.kernels.rows import Norm, Quantization, RowKernel
from turbine_te.recipe import MIN_SCALE

_WORKGROUP_ELEMENTS = 8192
_STACK_WIDTH = 16384
_CHAINS = 4  # independent running totals, to hide the latency of each


@dataclass(frozen=True)
class Rows(RowKernel, CpuKernel):
    @property
    def can_hold_a_row(self) -> bool:
        return self.width <= _STACK_WIDTH

    @property
    def block_rows(self) -> int:
        return max(1, _WORKGROUP_ELEMENTS // self.width)

    def workgroups(self, *sizes: Any) -> Any:
        (rows,) = sizes
        return ceil_div(rows, self.block_rows)

    def emit(self, b: Builder) -> None:
        rows = b.size(self.rows)
        passes, first = RowPasses(self, b, rows, b.buffer), b.workgroup() * self.block_rows
        for row in b.range(first, minimum(first + self.block_rows, rows)):
            passes.run(row)


class RowPasses:
    """Declares a row kernel's operands, and gets the memory for its results from `allocate`."""

    def __init__(self, kernel: Rows, b: Builder, rows: Index, allocate: Callable[[str, Any], Buffer]) -> None:
        self._kernel, self._b = kernel, b
        norm, quantization, element = kernel.norm, kernel.quantization, formats.STORAGE[kernel.dtype]
        self._x = b.buffer(element, rows * kernel.width)
        self._weight = b.buffer("f32", kernel.width) if norm and norm.weight else None
        self._bias = b.buffer("f32", kernel.width) if norm and norm.bias else None
        given = b.buffer("f32", rows * kernel.blocks) if quantization and not quantization.dynamic else None
        self._normalized = self._x
        if norm:
            length = kernel.width
            self._normalized = allocate(element, rows * length) if kernel.stores_norm else b.scratch(element, length)
        self.values = self._normalized
        if quantization:
            self.values = allocate(formats.STORAGE[quantization.dtype], rows * quantization.width)
            self.scales = given or allocate("f32", rows * kernel.blocks)

    def run(self, row: Value) -> None:
        b, width, blocks, quantization = self._b, self._kernel.width, self._kernel.blocks, self._kernel.quantization
        start = row * width if self._kernel.stores_norm else b.index(0)
        if norm := self._kernel.norm:
            _normalize(_Span(self._x, row * width, width), norm, self._weight, self._bias, self._normalized, start)
        if not quantization:
            return
        whole, rest = divmod(width, quantization.block)
        for first, stop, length in ((0, whole, quantization.block), (whole, blocks, rest)):
            for block in b.range(first, stop) if stop > first else ():
                column = block * quantization.block
                span = _Span(self._normalized, start + column, length)
                scale = _scale(span, quantization, self.scales, row * blocks + block)
                _quantize(span, quantization, scale, self.values, row * quantization.width + column)
        if quantization.width > width:
            zero = formats.narrow(b.constant(0, b.floats), self.values.element, exact=True)
            self.values.store(row * quantization.width + width, zero, quantization.width - width)


@dataclass(frozen=True)
class _Span:
    """Consecutive elements, read as float32 registers."""

    source: Buffer
    start: Value
    length: int

    def vectors(self) -> Iterator[tuple[Index, int | None, Value]]:
        """Each register with its column and, for a partial one, its count of lanes."""
        b = self.source.builder
        rest = self.length % b.isa.lanes
        for column in b.range(0, self.length - rest, b.isa.lanes):
            yield column, None, self._load(column)
        if rest:
            yield self.length - rest, rest, self._load(self.length - rest, rest)

    def reduce(self, term: Callable[[Value], Value], combine: Callable[[Value, Value], Value]) -> Value:
        """Combines every element's term, starting from zero."""
        b = self.source.builder
        lanes = b.isa.lanes
        looped = self.length - self.length % (_CHAINS * lanes)

        def advance(column: Value, totals: list[Value]) -> list[Value]:
            return [combine(total, term(self._load(column + index * lanes))) for index, total in enumerate(totals)]

        zero = b.constant(0, b.floats)
        total, *others = b.fold(0, looped, _CHAINS * lanes, [zero] * _CHAINS, advance) if looped else [zero]
        for column in range(looped, self.length, lanes):
            count = min(self.length - column, lanes)
            others.append(b.mask(count, lanes).select(term(self._load(column, count)), 0.0))
        for other in others:
            total = combine(total, other)
        return total.reduce(combine)

    def _load(self, column: Index, count: int | None = None) -> Value:
        return formats.load_floats(self.source, self.start + column, count)


def _normalize(
    span: _Span, norm: Norm, weight: Buffer | None, bias: Buffer | None, result: Buffer, start: Value
) -> None:
    def average(term: Callable[[Value], Value]) -> Value:
        return span.reduce(term, Value.__add__) / span.length

    mean = average(lambda x: x) if norm.centered else 0.0
    factor = 1.0 / (average(lambda x: (x - mean) * (x - mean)) + norm.eps).math("sqrt")
    for column, count, x in span.vectors():
        value = (x - mean) * factor
        if weight:
            value = value * formats.load_floats(weight, column, count)
        if bias:
            value = value + formats.load_floats(bias, column, count)
        formats.store_floats(result, start + column, value, count)


def _scale(span: _Span, quantization: Quantization, scales: Buffer, place: Value) -> Value:
    if not quantization.dynamic:
        return scales.load(place)
    amax = span.reduce(lambda x: (x.math("absf") < math.inf).select(x.math("absf"), 0.0), Value.at_least)
    amax = amax if quantization.amax_bound is None else amax.at_most(quantization.amax_bound)
    scale = (amax / torch.finfo(quantization.format).max).at_least(MIN_SCALE)
    if quantization.power_of_two:
        scale = ((scale.bitcast("i32") + 0x7FFFFF) & 0x7F800000).bitcast("f32")
    scales.store(place, scale, 1)
    return scale


def _quantize(span: _Span, quantization: Quantization, scale: Value, result: Buffer, start: Value) -> None:
    for column, count, x in span.vectors():
        value = formats.round_to_fp8(x / scale, quantization.format)
        result.store(start + column, formats.narrow(value, result.element, exact=True), count)
