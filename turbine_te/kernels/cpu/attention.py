"""Scaled dot-product attention in one pass, with memory that does not grow with the sequence.

A workgroup owns a block of one head's queries and holds them across the lanes of its registers. Both products are
then ordinary tiles whose scalars come straight from the keys and values, and the softmax needs no work across lanes.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch

from turbine_te.kernels.attention import AttentionKernel
from turbine_te.kernels.cpu import formats
from turbine_te.kernels.cpu.builder import Buffer, Builder, Index, Value, minimum, registers
from turbine_te.kernels.cpu.functions import capped, exp_of_negative
from turbine_te.kernels.cpu.isa import Isa
from turbine_te.kernels.cpu.kernel import CpuKernel
from turbine_te.kernels.cpu.tile import multiply_tile, transpose
from turbine_te.kernels.kernel import ceil_div, round_up

_VECTORS = 2
_KEY_BLOCK = 128
_PAIRED_DEPTH = 128  # a block of values is rearranged on the stack


def operand_type(isa: Isa, *operands: torch.Tensor) -> torch.dtype:
    """bfloat16 is multiplied in pairs where the processor can. The weights are then rounded to it, as in torch."""
    fit = (
        each.dtype == torch.bfloat16 and each.shape[-1] % 2 == 0 and each.shape[-1] <= _PAIRED_DEPTH
        for each in operands
    )
    return torch.bfloat16 if isa.bf16_dot and all(fit) else torch.float32


@dataclass(frozen=True)
class Mask:
    """A tensor of `[batch, heads, keys, queries]`, in which each axis but the keys' may have size 1."""

    boolean: bool  # True lets a query see a key; otherwise it is float32 and added to the scores
    per_batch: bool
    per_head: bool
    per_query: bool


@dataclass(frozen=True)
class Attention(AttentionKernel, CpuKernel):
    """Operands: query, key and value as `[batch, position, head, depth]`, then the mask if there is one.

    The result has the same type and layout. A query that sees no key yields zeros, as in torch.
    """

    name: ClassVar[str] = "attention"
    dtype: torch.dtype  # from `operand_type`
    batch: int | None
    queries: int | None
    keys: int | None
    causal: bool
    mask: Mask | None
    follows_cache: bool = False  # the queries stand at the last keys, not at the first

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
        self.paired, element = kernel.dtype == torch.bfloat16, formats.STORAGE[kernel.dtype]
        operand, self.steps = ("i32", kernel.depth // 2) if self.paired else ("f32", kernel.depth)
        self.query = b.buffer(operand, batch * self.queries * (kernel.heads * self.steps))
        self.key = b.buffer(operand, batch * self.keys * (kernel.key_heads * self.steps))
        self.value = b.buffer(element, batch * self.keys * (kernel.key_heads * kernel.value_depth))
        if mask := kernel.mask:
            self.mask_heads = kernel.heads if mask.per_head else 1
            self.mask_queries = self.queries if mask.per_query else 1
            length = (batch if mask.per_batch else 1) * self.mask_heads * self.keys * self.mask_queries
            self.mask = b.buffer("i8" if mask.boolean else "f32", length)
        self.result = b.buffer(element, batch * self.queries * (kernel.heads * kernel.value_depth))

        self.width = kernel.query_block
        self.columns = range(0, self.width, b.isa.lanes)
        blocks = ceil_div(self.queries, self.width)
        self.first_query = b.workgroup() % blocks * self.width
        self.offset = self.keys - self.queries if kernel.follows_cache else 0
        self.head = b.workgroup() // blocks % kernel.heads
        self.batch = b.workgroup() // blocks // kernel.heads

        self.height = 8 if b.isa.tile_rows * b.isa.tile_vectors >= 16 else 4
        self.padded_depth = round_up(kernel.value_depth, max(b.isa.lanes, self.height))
        self.held_queries = b.scratch(operand, round_up(self.steps, b.isa.lanes) * self.width)
        self.weights = self.scores = b.scratch("f32", _KEY_BLOCK * self.width)
        if self.paired:
            self.weights = b.scratch("i32", _KEY_BLOCK // 2 * self.width)
            self.value_pairs = b.scratch("i32", _KEY_BLOCK // 2 * self.padded_depth)
        self.sums = b.scratch("f32", self.padded_depth * self.width)

    def emit(self) -> None:
        b, kernel = self.b, self.kernel
        zero = b.constant(0, b.floats)
        for queries, first, held, count in self._squares(self.steps):
            # Queries past the end repeat the last one, and their results are dropped.
            rows = [self._row(minimum(query, self.queries - 1)) * self.steps + first for query in queries]
            square = transpose([self.query.load(row, b.isa.lanes, count) for row in rows])
            for place, vector in zip(held, square, strict=True):
                self.held_queries.store(place, vector)
        for place in b.range(0, self.padded_depth * self.width, b.isa.lanes):
            self.sums.store(place, zero)

        visible = minimum(self.keys, self.first_query + self.offset + self.width) if kernel.causal else self.keys
        seen = self.first_query + self.offset + 1
        start = seen - minimum(seen, kernel.window) if kernel.window else 0
        if kernel.mask and kernel.mask.boolean:
            visible = self._last_seen(start, visible)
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
                    formats.store_floats(self.result, self._row(query) * kernel.value_depth + first, vector, count)

    def _row(self, query: Index) -> Index:
        return (self.batch * self.queries + query) * self.kernel.heads + self.head

    def _key_row(self, key: Index) -> Index:
        key_head = self.head // self.kernel.group
        return (self.batch * self.keys + key) * self.kernel.key_heads + key_head

    def _last_seen(self, start: Index, stop: Index) -> Value:
        """The end of the keys that the mask shows to any of these queries. All count if one that is hidden is not
        finite, since torch would let it spread.
        """
        b, kernel = self.b, self.kernel

        def look(key: Value, end: list[Value]) -> list[Value]:
            shown = self._mask_terms(key, 0, self.width)
            return [(shown.equals(0).all()).select(end[0], key + 1)]

        (end,) = b.fold(start, stop, 1, [b.index(start)], look)

        def probe(key: Value, totals: list[Value]) -> list[Value]:
            row, lanes = self._key_row(key), b.isa.lanes
            keys = [self.key.load(row * self.steps + at, lanes, count) for at, count in registers(self.steps, lanes)]
            if self.paired:
                keys = [half.bitcast("f32") for pairs in keys for half in (pairs << 16, pairs & -0x10000)]
            places = registers(kernel.value_depth, lanes)
            values = [formats.load_floats(self.value, row * kernel.value_depth + at, count) for at, count in places]
            first, *rest = keys + values
            return [sum(rest, first).fma(0.0, totals[0])]

        (total,) = b.fold(end, stop, 1, [b.constant(0, b.floats)], probe)
        return total.equals(0).all().select(end, stop)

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

        def key_element(key: Index, step: Index) -> Value:
            return self.key.load(self._key_row(first + key) * self.steps + step)

        for row, index, vector in self._product(count, self.steps, key_element, self.held_queries):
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

        def weights_of(key: Index) -> list[Value]:
            pairs = zip(self.columns, shifts, strict=True)
            return [exp_of_negative(self._load(self.scores, key, at) - shift) for at, shift in pairs]

        def weigh(step: Value, totals: list[Value]) -> list[Value]:
            if self.paired:
                even, odd = weights_of(step * 2), weights_of(step * 2 + 1)
                self._store_row(self.weights, step, list(map(formats.paired_weights, even, odd)))
                return [total + (left + right) for total, left, right in zip(totals, even, odd, strict=True)]
            self._store_row(self.weights, step, weights := weights_of(step))
            return [total + weight for total, weight in zip(totals, weights, strict=True)]

        def value_element(channel: Index, step: Index) -> Value:
            if self.paired:
                return self.value_pairs.load(step * self.padded_depth + channel)
            return self.value.load(self._key_row(first + step) * kernel.value_depth + channel)

        steps = self._pair_values(first, count) if self.paired else count
        totals = b.fold(0, steps, 1, [old * decay for old, decay in zip(old_totals, decays, strict=True)], weigh)
        for row, index, vector in self._product(kernel.value_depth, steps, value_element, self.weights):
            column = self.columns[index]
            self.sums.store(row * self.width + column, self._load(self.sums, row, column).fma(decays[index], vector))
        return peaks + totals

    def _pair_values(self, first: Value, count: Index) -> Index:
        """Interleaves the values of each two keys, and counts the pairs. An odd key's partner has no weight."""
        b, depth, lanes = self.b, self.kernel.value_depth, self.b.isa.lanes
        for _ in b.when(b.index(count % 2) > 0):
            self._store_row(self.scores, count, [b.constant(-math.inf, b.floats)] * _VECTORS)
        for step in b.range(0, ceil_div(count, 2)):
            rows = [self._key_row(first + minimum(step * 2 + odd, count - 1)) * depth for odd in (0, 1)]
            for at, part in registers(depth, lanes):
                even, odd = (self.value.load(row + at, lanes, part) for row in rows)
                odd = (step * 2 + 1 < count).select(odd, 0)
                pairs = even.shuffle(odd, [lane + side for lane in range(lanes) for side in (0, lanes)])
                self.value_pairs.store(step * self.padded_depth + at, pairs.bitcast("i32"))
        return ceil_div(count, 2)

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
            term = self._mask_terms(key, column, lanes)
            score = score + (term.equals(0).select(score.like(-math.inf), 0.0) if mask.boolean else term)
        if self.kernel.causal:
            ahead = (key - query - self.offset).convert("index_cast", "i32").convert("sitofp", "f32")
            behind = b.constant(list(range(lanes)), b.floats) - ahead
            score = (behind >= 0).select(score, -math.inf)
            if self.kernel.window:
                score = (behind < self.kernel.window).select(score, -math.inf)
        return score

    def _mask_terms(self, key: Value, column: int, lanes: int) -> Value:
        mask, query = self.kernel.mask, self.first_query + column
        assert mask
        plane = (self.batch * self.mask_heads if mask.per_batch else 0) + (self.head if mask.per_head else 0)
        row = (plane * self.keys + key) * self.mask_queries
        if not mask.per_query:
            return self.mask.load(row).broadcast(lanes)
        whole = isinstance(self.queries, int) and self.queries % self.width == 0
        return self.mask.load(row + query, lanes, None if whole else self.queries - query)

    def _load(self, scratch: Buffer, row: Index, column: int) -> Value:
        return scratch.load(row * self.width + column, self.b.isa.lanes)

    def _store_row(self, scratch: Buffer, row: Index, vectors: list[Value]) -> None:
        for column, vector in zip(self.columns, vectors, strict=True):
            scratch.store(row * self.width + column, vector)
