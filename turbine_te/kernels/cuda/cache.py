"""Attention to a key-value cache, which is read where it lies and only as far as it is filled.

The position is read from memory, so a token's launches are the same at every length and the host need not know it.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import triton
import triton.language as tl

from turbine_te.kernels.cuda.binary import Buffer, Launch, size
from turbine_te.kernels.cuda.functions import load
from turbine_te.kernels.cuda.kernel import CudaKernel
from turbine_te.kernels.cuda.softmax import RunningSoftmax, attend, padded
from turbine_te.kernels.kernel import ceil_div

POSITION = Buffer("i64", written=False, aligned=False)
_MAX_SPLITS = 128  # `Merge` holds them all in registers
_MERGED_CHANNELS = tl.constexpr(32)
_INFINITY = tl.constexpr(float("inf"))


@dataclass(frozen=True)
class CachedAttention(RunningSoftmax):
    """Operands: the query of `[token, head, depth]`, keys and values of `[capacity, head, depth]`, and the position.

    The heads of a group are stacked, so that their keys are read once: its size, `queries`, is tokens times group.
    With several splits, the results are the operands of `Merge`.
    """

    name: ClassVar[str] = "cached_attention"
    capacity: int

    @property
    def splits(self) -> int:
        """Into how many parts the keys present are cut, so that a few queries give each multiprocessor two of them."""
        if self.queries is None:
            return 1
        wanted = 2 * self.gpu.multiprocessors // (self.key_heads * ceil_div(self.queries, self.blocks.queries))
        most_keys = min(self.capacity, self.window or self.capacity)
        return max(1, min(wanted, ceil_div(most_keys, self.blocks.keys), _MAX_SPLITS))

    def workgroups(self, *sizes: Any) -> Any:
        (queries,) = sizes
        return self.key_heads * self.splits * ceil_div(queries, self.blocks.queries)

    def launch(self) -> Launch:
        floats, parts = self.buffer(self.dtype), self.buffer(torch.float32, written=True)
        results = (parts, parts) if self.splits > 1 else (self.buffer(self.dtype, written=True), None)
        arguments = (floats, floats, floats, POSITION, *results, size(self.queries), self)
        return Launch(_cached_attention, arguments, self.blocks.warps, self.blocks.stages)


@dataclass(frozen=True)
class Merge(CudaKernel):
    """Operands: float32 means of `[rows, splits, depth]`, and the binary logarithms of their weights."""

    name: ClassVar[str] = "merge"
    rows: int
    splits: int
    depth: int
    dtype: torch.dtype

    @property
    def padded_splits(self) -> int:
        return padded(self.splits)

    @property
    def pieces(self) -> int:
        """Of a row."""
        return ceil_div(self.depth, int(_MERGED_CHANNELS.value))

    def workgroups(self, *sizes: Any) -> Any:
        return self.rows * self.pieces

    def launch(self) -> Launch:
        parts = self.buffer(torch.float32)
        return Launch(_merge_splits, (parts, parts, self.buffer(self.dtype, written=True), self), warps=4)


@triton.jit
def read_position(position: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """A call that the cache has no room for still runs, and only then fails. It must stay inside the cache."""
    return tl.minimum(tl.maximum(tl.load(position), 0), K.capacity).to(tl.int32)


@triton.jit
def _cached_attention(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    position: tl.tensor,
    means: tl.tensor,
    log_weights: tl.tensor,
    queries: tl.tensor,
    K: tl.constexpr,
) -> None:
    # The last block of queries sees the most keys, so it goes first.
    count = tl.cdiv(queries, K.blocks.queries)
    key_head, rest = tl.program_id(0) % K.key_heads, tl.program_id(0) // K.key_heads
    split, first = rest % K.splits, (count - 1 - rest // K.splits) * K.blocks.queries
    row = (first + tl.arange(0, K.blocks.queries))[:, None]
    read_row = tl.minimum(row, queries - 1)
    place = (read_row // K.group).to(tl.int64) * K.heads + key_head * K.group + read_row % K.group
    channel, value_channel = tl.arange(0, K.padded_depth)[None, :], tl.arange(0, K.padded_value_depth)[None, :]
    q = load(query + place * K.depth + channel, channel < K.depth, K.depth < K.padded_depth)

    own = read_position(position, K) + 1  # the keys up to the first token's own
    seen, seen_by_all = own + read_row // K.group, own + first // K.group
    start = tl.maximum(seen_by_all - K.window, 0) if K.window else 0
    stop = tl.minimum(own + (tl.minimum(first + K.blocks.queries, queries) - 1) // K.group, K.capacity)
    if K.splits > 1:
        # Shares are whole blocks, so a short text leaves the later splits with no keys and no weight.
        share = tl.cdiv(stop - start, K.splits * K.blocks.keys) * K.blocks.keys
        start += split * share
        stop = tl.minimum(stop, start + share)

    slot = (start + tl.arange(0, K.blocks.keys)).to(tl.int64)[:, None] * K.key_heads + key_head
    key = (keys + slot * K.depth + channel, tl.cast(K.key_heads * K.depth, tl.int64))
    value = (values + slot * K.value_depth + value_channel, tl.cast(K.key_heads * K.value_depth, tl.int64))
    mean, log_weight = attend(q, (key, value), seen - start, seen_by_all - start, stop - start, K)

    part, inside = place * K.splits + split, (row < queries) & (value_channel < K.value_depth)
    tl.store(means + part * K.value_depth + value_channel, mean.to(means.dtype.element_ty), inside)
    if K.splits > 1:
        tl.store(log_weights + part, log_weight[:, None], row < queries)


@triton.jit
def _merge_splits(means: tl.tensor, log_weights: tl.tensor, result: tl.tensor, K: tl.constexpr) -> None:
    row = (tl.program_id(0) // K.pieces).to(tl.int64)
    channel = tl.program_id(0) % K.pieces * _MERGED_CHANNELS + tl.arange(0, _MERGED_CHANNELS)
    split = tl.arange(0, K.padded_splits)
    part, exists = row * K.splits + split, split < K.splits
    log_weight = tl.load(log_weights + part, exists, -_INFINITY)
    weight = tl.exp2(log_weight - tl.max(log_weight, 0))
    mean = tl.load(means + part[:, None] * K.depth + channel[None, :], exists[:, None] & (channel < K.depth), 0.0)
    merged = tl.sum(mean * weight[:, None], 0) / tl.sum(weight, 0)
    tl.store(result + row * K.depth + channel, merged.to(result.dtype.element_ty), channel < K.depth)
