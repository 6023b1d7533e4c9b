"""The attention of one query to a cache. Each key is used once, so its channels lie across the lanes, as stored."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from turbine_te.kernels.attention import AttentionKernel
from turbine_te.kernels.cpu import formats
from turbine_te.kernels.cpu.builder import Builder, Index, Value, minimum, registers
from turbine_te.kernels.cpu.functions import capped, exp_of_negative
from turbine_te.kernels.cpu.kernel import CpuKernel
from turbine_te.kernels.cpu.rotary import rotated

_AHEAD = 2  # blocks of keys


@dataclass(frozen=True)
class Decoding(AttentionKernel, CpuKernel):
    """Operands: the int64 position; the query of `[head, depth]`; if it `writes`, that position's key and value; if it
    `rotates`, float32 cosines and sines for the query and that key; keys and values of `[position, head, depth]`.

    A workgroup owns one head of the query. At a position outside the cache nothing is written, and the call must fail.
    """

    name: ClassVar[str] = "decoding"
    capacity: int
    query_dtype: torch.dtype
    dtype: torch.dtype
    writes: bool
    rotates: bool

    @property
    def overwritten_operands(self) -> int:
        return 2 * self.writes

    def workgroups(self, *sizes: Any) -> Any:
        return self.heads

    def emit(self, b: Builder) -> None:
        lanes, head, own = b.isa.lanes, b.workgroup(), b.buffer("i64", 1).load(0).convert("index_cast", "index")
        length = own.at_least(0).at_most(self.capacity - 1) + 1
        element, depths = formats.STORAGE[self.dtype], (self.depth, self.value_depth)
        given = b.buffer(formats.STORAGE[self.query_dtype], self.heads * self.depth)
        fresh = [b.buffer(element, self.key_heads * depth) for depth in depths if self.writes]
        tables = [b.buffer("f32", self.depth) for _ in range(2 * self.rotates)]
        keys, values = (b.buffer(element, self.capacity * self.key_heads * depth) for depth in depths)
        result = b.buffer(given.element, self.heads * self.value_depth)
        query, weights = b.scratch("f32", self.depth), b.scratch("f32", lanes)
        key_head, zero = head // self.group, b.constant(0, b.floats)
        columns = registers(self.value_depth, lanes)

        def row(position: Index, depth: int) -> Index:
            return (position * self.key_heads + key_head) * depth

        def take_in(first: Value, running: list[Value]) -> list[Value]:
            """One key for each lane. Keys past the end repeat the last one, and get no weight."""
            old_peak, total, *sums = running
            count = minimum(length - first, lanes)
            rows = [row(minimum(first + lane, length - 1), self.depth) for lane in range(lanes)]

            def multiply(column: Value, products: list[Value]) -> list[Value]:
                part = self.depth - column if self.depth % lanes else None
                held = formats.load_floats(query, column, part)
                for each in rows:
                    keys.prefetch(each + column + _AHEAD * lanes * self.key_heads * self.depth)
                pairs = zip(rows, products, strict=True)
                return [formats.load_floats(keys, each + column, part).fma(held, product) for each, product in pairs]

            scores = capped(_totals(b.fold(0, self.depth, lanes, [zero] * lanes, multiply)) * self.scale, self.soft_cap)
            scores = b.mask(count, lanes).select(scores, -math.inf)
            peak = scores.at_least(old_peak).reduce(Value.at_least)
            decay, weight = exp_of_negative(old_peak - peak), exp_of_negative(scores - peak)
            weights.store(0, weight)

            def weigh(lane: Value, sums: list[Value]) -> list[Value]:
                factor, place = weights.load(lane), row(first + lane, self.value_depth)
                for column, _ in columns:
                    values.prefetch(place + column + _AHEAD * lanes * self.key_heads * self.value_depth)
                loaded = (formats.load_floats(values, place + column, part) for column, part in columns)
                return [value.fma(factor, each) for value, each in zip(loaded, sums, strict=True)]

            return [peak, total.fma(decay, weight), *b.fold(0, count, 1, [each * decay for each in sums], weigh)]

        start = length - minimum(length, self.window) if self.window else 0
        for position in b.range(start, minimum(start + _AHEAD * lanes, length)):
            for cache, depth in zip((keys, values), depths, strict=True):
                for column in range(0, depth, lanes):
                    cache.prefetch(row(position, depth) + column)
        for column, part, value in rotated(given, head * self.depth, self.depth, tables, 0):
            query.store(column, value, part)
        # Heads that share a key all write it, with the same bits, so that none waits for another.
        for new, cache, depth, angles in zip(fresh, (keys, values), depths, (tables, []), strict=False):
            for _ in b.when(own.equals(length - 1)):
                for column, part, value in rotated(new, key_head * depth, depth, angles, 0):
                    formats.store_floats(cache, row(own, depth) + column, value, part)
        _, total, *sums = b.fold(start, length, lanes, [zero.like(-math.inf), *[zero] * (1 + len(columns))], take_in)
        factor = 1.0 / total.reduce(Value.__add__)
        for (column, part), each in zip(columns, sums, strict=True):
            formats.store_floats(result, head * self.value_depth + column, each * factor, part)


def _totals(vectors: Sequence[Value]) -> Value:
    """Lane i is the sum of the lanes of vector i."""
    halves = [list(range(first, 2 * len(vectors), 2)) for first in (0, 1)]
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [left.shuffle(right, halves[0]) + left.shuffle(right, halves[1]) for left, right in pairs]
    return vectors[0]
