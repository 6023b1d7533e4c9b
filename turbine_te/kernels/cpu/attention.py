"""Scaled dot-product attention in one pass, with memory that does not grow with the sequence.

A workgroup owns a block of one head's queries and holds them across the lanes of its registers. Both products are
then ordinary tiles whose scalars come straight from the keys and values, and the softmax needs no work across lanes.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from turbine_te.kernels.cpu.builder import Buffer, Builder, Index, Value, minimum
from turbine_te.kernels.cpu.functions import capped, exp_of_negative
from turbine_te.kernels.cpu.kernel import CpuKernel
from turbine_te.kernels.cpu.tile import multiply_tile, transpose
from turbine_te.kernels.kernel import ceil_div, round_up

_VECTORS = 2
_KEY_BLOCK = 128


@dataclass(frozen=True)
class Mask:
    """A tensor of `[batch, heads, keys, queries]`, in which each axis but the keys' may have size 1."""

    boolean: bool  # True lets a query see a key; otherwise it is float32 and added to the scores
    per_batch: bool
    per_head: bool
    per_query: bool


@dataclass(frozen=True)
class Attention(CpuKernel):
    """Operands: query, key and value as float32 `[batch, position, head, depth]`, then the mask if there is one.

    The result has the same layout. A query that sees no key yields zeros, as in torch.
    """

    name: ClassVar[str] = "attention"
    batch: int | None
    queries: int | None
    keys: int | None
    heads: int
    key_heads: int
    depth: int
    value_depth: int
    scale: float
    causal: bool
    mask: Mask | None
    follows_cache: bool = False  # the queries stand at the last keys, not at the first
    window: int = 0  # if causal, a query sees only so many keys
    soft_cap: float = 0.0

    @property
    def query_block(self) -> int:
        return _VECTORS * self.isa.lanes

    def workgroups(self, *sizes: Any) -> Any:
        batch, queries, _ = sizes
        return batch * self.heads * ceil_div(queries, self.query_block)

    def emit(self, b: Builder) -> None:
        _Workgroup(self, b).emit()


class _Workgroup:
    def __init__(self, kernel: Attention, b: Builder) -> None:
        self.kernel, self.b = kernel, b
        batch, self.queries, self.keys = b.size(kernel.batch), b.size(kernel.queries), b.size(kernel.keys)
        self.query = b.buffer("f32", batch * self.queries * (kernel.heads * kernel.depth))
        self.key = b.buffer("f32", batch * self.keys * (kernel.key_heads * kernel.depth))
        self.value = b.buffer("f32", batch * self.keys * (kernel.key_heads * kernel.value_depth))
        if mask := kernel.mask:
            self.mask_heads = kernel.heads if mask.per_head else 1
            self.mask_queries = self.queries if mask.per_query else 1
            length = (batch if mask.per_batch else 1) * self.mask_heads * self.keys * self.mask_queries
            self.mask = b.buffer("i8" if mask.boolean else "f32", length)
        self.result = b.buffer("f32", batch * self.queries * (kernel.heads * kernel.value_depth))

        self.width = kernel.query_block
        self.columns = range(0, self.width, b.isa.lanes)
        blocks = ceil_div(self.queries, self.width)
        self.first_query = b.workgroup() % blocks * self.width
        self.offset = self.keys - self.queries if kernel.follows_cache else 0
        self.head = b.workgroup() // blocks % kernel.heads
        self.batch = b.workgroup() // blocks // kernel.heads

        self.height = 8 if b.isa.tile_rows * b.isa.tile_vectors >= 16 else 4
        self.padded_depth = round_up(kernel.value_depth, max(b.isa.lanes, self.height))
        self.held_queries = b.scratch("f32", round_up(kernel.depth, b.isa.lanes) * self.width)
        self.scores = b.scratch("f32", _KEY_BLOCK * self.width)
        self.sums = b.scratch("f32", self.padded_depth * self.width)

    def emit(self) -> None:
        b, kernel = self.b, self.kernel
        zero = b.constant(0, b.floats)
        for queries, first, held, count in self._squares(kernel.depth):
            # Queries past the end repeat the last one, and their results are dropped.
            rows = [self._row(minimum(query, self.queries - 1)) * kernel.depth + first for query in queries]
            square = transpose([self.query.load(row, b.isa.lanes, count) for row in rows])
            for place, vector in zip(held, square, strict=True):
                self.held_queries.store(place, vector)
        for place in b.range(0, self.padded_depth * self.width, b.isa.lanes):
            self.sums.store(place, zero)

        visible = minimum(self.keys, self.first_query + self.offset + self.width) if kernel.causal else self.keys
        seen = self.first_query + self.offset + 1
        start = seen - minimum(seen, kernel.window) if kernel.window else 0
        initial = [zero.like(-math.inf)] * _VECTORS + [zero] * _VECTORS
        totals = b.fold(start, visible, _KEY_BLOCK, initial, partial(self._attend, visible))[_VECTORS:]

        factors = [total.equals(0).select(zero, 1.0 / total) for total in totals]
        for row in b.range(0, kernel.value_depth):
            for column, factor in zip(self.columns, factors, strict=True):
                self.sums.store(row * self.width + column, self._load(self.sums, row, column) * factor)
        for queries, first, held, count in self._squares(kernel.value_depth):
            square = transpose([self.sums.load(place, b.isa.lanes) for place in held])
            for query, vector in zip(queries, square, strict=True):
                for _ in b.when(query < self.queries):
                    self.result.store(self._row(query) * kernel.value_depth + first, vector, count)

    def _row(self, query: Index) -> Index:
        return (self.batch * self.queries + query) * self.kernel.heads + self.head

    def _squares(self, depth: int) -> Iterator[tuple[list[Value], Value, list[Value], Index | None]]:
        """Each square's queries, first channel, transposed places in scratch memory and, if partial, channel count."""
        b, lanes = self.b, self.b.isa.lanes
        for column in b.range(0, self.width, lanes):
            queries = [self.first_query + column + lane for lane in range(lanes)]
            for first in b.range(0, depth, lanes):
                held = [(first + lane) * self.width + column for lane in range(lanes)]
                yield queries, first, held, depth - first if depth % lanes else None

    def _attend(self, visible: Index, first: Value, running: list[Value]) -> list[Value]:
        """Takes in one block of keys, and returns each query's new highest score and softmax denominator."""
        b, kernel = self.b, self.kernel
        count = minimum(visible - first, _KEY_BLOCK)
        key_head = self.head // (kernel.heads // kernel.key_heads)

        def element(source: Buffer, depth: int, key: Index, channel: Index) -> Value:
            row = (self.batch * self.keys + first + key) * kernel.key_heads + key_head
            return source.load(row * depth + channel)

        key_element = partial(element, self.key, kernel.depth)
        for row, index, vector in self._product(count, kernel.depth, key_element, self.held_queries):
            self.scores.store(row * self.width + self.columns[index], vector)

        def adjust(key: Value, peaks: list[Value]) -> list[Value]:
            scores = [
                self._hide(capped(self._load(self.scores, key, at) * kernel.scale, kernel.soft_cap), first + key, at)
                for at in self.columns
            ]
            self._store_row(self.scores, key, scores)
            return [peak.at_least(score) for peak, score in zip(peaks, scores, strict=True)]

        old_peaks, old_totals = running[:_VECTORS], running[_VECTORS:]
        peaks = b.fold(0, count, 1, old_peaks, adjust)
        shifts = [(peak > -math.inf).select(peak, 0.0) for peak in peaks]
        decays = [exp_of_negative(old - shift) for old, shift in zip(old_peaks, shifts, strict=True)]

        def weigh(key: Value, totals: list[Value]) -> list[Value]:
            pairs = zip(self.columns, shifts, strict=True)
            weights = [exp_of_negative(self._load(self.scores, key, at) - shift) for at, shift in pairs]
            self._store_row(self.scores, key, weights)
            return [total + weight for total, weight in zip(totals, weights, strict=True)]

        totals = b.fold(0, count, 1, [old * decay for old, decay in zip(old_totals, decays, strict=True)], weigh)

        def value_element(channel: Index, key: Index) -> Value:
            return element(self.value, kernel.value_depth, key, channel)

        for row, index, vector in self._product(kernel.value_depth, count, value_element, self.scores):
            column = self.columns[index]
            self.sums.store(row * self.width + column, self._load(self.sums, row, column).fma(decays[index], vector))
        return peaks + totals

    def _product(
        self, rows: Index, steps: Index, scalar: Callable[[Index, Index], Value], held: Buffer
    ) -> Iterator[tuple[Value, int, Value]]:
        """Multiplies a matrix of scalars by one in scratch memory, and yields each register with its place."""
        ragged = not isinstance(rows, int) or rows % self.height
        for top in self.b.range(0, rows, self.height):
            sources = [minimum(top + row, rows - 1) if ragged else top + row for row in range(self.height)]
            tile = multiply_tile(
                self.b,
                self.height,
                _VECTORS,
                steps,
                lambda step, sources=sources: (  # type: ignore[misc]
                    [partial(scalar, row, step) for row in sources],
                    [self._load(held, step, column) for column in self.columns],
                ),
            )
            for row, vectors in enumerate(tile):
                for index, vector in enumerate(vectors):
                    yield top + row, index, vector

    def _hide(self, score: Value, key: Value, column: int) -> Value:
        b, mask, lanes = self.b, self.kernel.mask, self.b.isa.lanes
        query = self.first_query + column
        if mask:
            plane = (self.batch * self.mask_heads if mask.per_batch else 0) + (self.head if mask.per_head else 0)
            row = (plane * self.keys + key) * self.mask_queries
            if mask.per_query:
                whole = isinstance(self.queries, int) and self.queries % self.width == 0
                term = self.mask.load(row + query, lanes, None if whole else self.queries - query)
            else:
                term = self.mask.load(row).broadcast(lanes)
            score = score + (term.equals(0).select(score.like(-math.inf), 0.0) if mask.boolean else term)
        if self.kernel.causal:
            ahead = (key - query - self.offset).convert("index_cast", "i32").convert("sitofp", "f32")
            behind = b.constant(list(range(lanes)), b.floats) - ahead
            score = (behind >= 0).select(score, -math.inf)
            if self.kernel.window:
                score = (behind < self.kernel.window).select(score, -math.inf)
        return score

    def _load(self, scratch: Buffer, row: Index, column: int) -> Value:
        return scratch.load(row * self.width + column, self.b.isa.lanes)

    def _store_row(self, scratch: Buffer, row: Index, vectors: list[Value]) -> None:
        for column, vector in zip(self.columns, vectors, strict=True):
            scratch.store(row * self.width + column, vector)
