"""Scaled dot-product attention in one pass over the keys, with a running softmax.

Operands are read where they lie, through strides. `_attend` knows nothing of where its counts of keys come from.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import triton
import triton.language as tl

from turbine_te.kernels.cuda.binary import Launch, size
from turbine_te.kernels.cuda.functions import load
from turbine_te.kernels.cuda.kernel import CudaKernel
from turbine_te.kernels.kernel import ceil_div

_LOG2_E = tl.constexpr(math.log2(math.e))
_INFINITY = tl.constexpr(math.inf)


@dataclass(frozen=True)
class Stride:
    """A number of elements: `unit`, times a size if it is dynamic. The unit tells how wide a load may be."""

    unit: int
    is_dynamic: bool = False


# The offset of the first element, then the strides of `[batch, head, position, depth]`.
Layout = tuple[Stride, ...]


@dataclass(frozen=True)
class Blocks:
    queries: int
    keys: int
    warps: int
    stages: int


@dataclass(frozen=True)
class Attention(CudaKernel):
    """Operands: query, key, value, and the mask if there is one, whose last axis runs over the keys.

    Sizes: batch, queries and keys, then the dynamic strides. A query that sees no key yields zeros, as in torch.
    """

    name: ClassVar[str] = "attention"
    batch: int | None
    queries: int | None
    keys: int | None
    heads: int
    key_heads: int
    depth: int
    value_depth: int
    dtype: torch.dtype
    scale: float
    causal: bool
    mask: torch.dtype | None  # bytes let a query see a key; floats are added to the scores
    layouts: tuple[Layout, ...]  # of the operands, then of the result

    @property
    def padded_depth(self) -> int:
        return _padded(self.depth)

    @property
    def padded_value_depth(self) -> int:
        return _padded(self.value_depth)

    @property
    def blocks(self) -> Blocks:
        depth = max(self.padded_depth, self.padded_value_depth)
        if self.dtype == torch.float32:
            blocks = Blocks(32, 32 if depth <= 64 else 16, 4, 2)
        elif self.gpu.is_hopper:
            # Two or more workgroups share a multiprocessor, so that one multiplies while another takes exponentials.
            blocks = Blocks(64, 64, 4, 3 if self.mask is None else 2) if depth <= 128 else Blocks(128, 64, 8, 2)
        else:
            blocks = Blocks(64, 64 if depth <= 64 else 32, 4, 2)
        if self.queries is not None and self.queries <= 16:
            return Blocks(16, blocks.keys, 4, 2)
        return blocks

    @property
    def has_ragged_keys(self) -> bool:
        return self.keys is None or self.keys % self.blocks.keys != 0

    @property
    def scales_late(self) -> bool:
        """Whether the scale can wait for the exponential, where it costs nothing."""
        return self.scale > 0 and self.mask in (None, torch.uint8)

    def workgroups(self, *sizes: Any) -> Any:
        batch, queries, *_ = sizes
        return batch * self.heads * ceil_div(queries, self.blocks.queries)

    def launch(self) -> Launch:
        floats, result = self.buffer(self.dtype), self.buffer(self.dtype, written=True)
        buffers = [floats, floats, floats, *([self.buffer(self.mask)] if self.mask else []), result]
        views: list[Any] = [
            (buffer, *((size(None if stride.is_dynamic else 1), stride.unit) for stride in layout))
            for buffer, layout in zip(buffers, self.layouts, strict=True)
        ]
        if not self.mask:
            views.insert(3, None)
        sizes = map(size, (self.batch, self.queries, self.keys))
        return Launch(_attention, (*sizes, *views, self), self.blocks.warps, self.blocks.stages)


def _padded(depth: int) -> int:
    return max(16, 1 << (depth - 1).bit_length())


@triton.jit
def _attention(
    batches: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    query: tl.tuple,
    key: tl.tuple,
    value: tl.tuple,
    mask: tl.tuple,
    result: tl.tuple,
    K: tl.constexpr,
) -> None:
    # A head's blocks run together and share its keys in the cache. The last goes first: if causal, it is the longest.
    count = tl.cdiv(queries, K.blocks.queries)
    first, pair = (count - 1 - tl.program_id(0) % count) * K.blocks.queries, tl.program_id(0) // count
    batch, head = pair // K.heads, pair % K.heads
    key_head = head // (K.heads // K.key_heads)
    position, step = (first + tl.arange(0, K.blocks.queries))[:, None], tl.arange(0, K.blocks.keys)
    read_position = tl.minimum(position, queries - 1)
    channel, value_channel = tl.arange(0, K.padded_depth)[None, :], tl.arange(0, K.padded_value_depth)[None, :]

    q = load(_pointers(query, batch, head, read_position, channel), channel < K.depth, K.depth < K.padded_depth)
    # Each of the others becomes the pointers to its first block of keys and the stride from one key to the next.
    key = (_pointers(key, batch, key_head, step[:, None], channel), _stride(key[4]))
    value = (_pointers(value, batch, key_head, step[:, None], value_channel), _stride(value[4]))
    if K.mask is not None:
        mask = (_pointers(mask, batch, head, read_position, step[None, :]), _stride(mask[5]))
    stop = tl.minimum(keys, first + K.blocks.queries) if K.causal else keys
    seen_by_all = tl.minimum(keys, first + 1) if K.causal else keys
    seen = tl.minimum(keys, position + 1) if K.causal else keys
    total = _attend(q, (key, value, mask), seen, seen_by_all, stop, K)
    inside = (position < queries) & (value_channel < K.value_depth)
    tl.store(_pointers(result, batch, head, position, value_channel), total.to(q.dtype), inside)


@triton.jit
def _attend(
    q: tl.tensor, sources: tl.tuple, seen: tl.tensor, seen_by_all: tl.tensor, stop: tl.tensor, K: tl.constexpr
) -> tl.tensor:
    """Each query sees a count of keys, `seen`, that lies between `seen_by_all` and `stop`."""
    peak = tl.full((K.blocks.queries,), -_INFINITY, tl.float32)
    weight = tl.full((K.blocks.queries,), 0, tl.float32)
    total = tl.full((K.blocks.queries, K.padded_value_depth), 0, tl.float32)
    factor: tl.constexpr = K.scale * _LOG2_E if K.scales_late else _LOG2_E
    step = tl.arange(0, K.blocks.keys)
    # One loop serves the edge too: with a second one, ptxas makes Hopper's products wait for each other.
    for first in range(0, stop, K.blocks.keys):
        exists = step < stop - first
        k = _load_block(sources[0], first, exists, K.depth, K)
        scores = tl.dot(q, k.T, input_precision="ieee")
        if not K.scales_late:
            scores *= K.scale
        if K.mask is not None:
            given = load(sources[2][0] + first * sources[2][1], exists[None, :], K.has_ragged_keys)
            scores = (
                tl.where(given != 0, scores, -_INFINITY) if given.dtype == tl.uint8 else scores + given.to(tl.float32)
            )
        if (K.causal or K.has_ragged_keys) and first + K.blocks.keys > seen_by_all:
            scores = tl.where(step[None, :] < seen - first, scores, -_INFINITY)

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        shift = tl.where(new_peak == -_INFINITY, 0.0, new_peak)
        if K.scales_late:
            weights = tl.exp2(scores * factor - (shift * factor)[:, None])
        else:  # a mask's huge numbers would overflow if they were scaled first
            weights = tl.exp2((scores - shift[:, None]) * factor)
        decay = tl.exp2((peak - shift) * factor)
        v = _load_block(sources[1], first, exists, K.value_depth, K)
        total = tl.dot(weights.to(v.dtype), v, total * decay[:, None], input_precision="ieee")
        peak, weight = new_peak, weight * decay + tl.sum(weights, 1)
    return total * tl.where(weight == 0, 0.0, 1 / weight)[:, None]


@triton.jit
def _load_block(
    source: tl.tuple, first: tl.tensor, exists: tl.tensor, DEPTH: tl.constexpr, K: tl.constexpr
) -> tl.tensor:
    pointers, stride = source
    inside = tl.arange(0, pointers.shape[1])[None, :] < DEPTH
    if K.has_ragged_keys:
        inside &= exists[:, None]
    return load(pointers + first * stride, inside, K.has_ragged_keys or pointers.shape[1] > DEPTH)


@triton.jit
def _pointers(view: tl.tuple, batch: tl.tensor, head: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    start = view[0] + _stride(view[1]) + batch * _stride(view[2]) + head * _stride(view[3])
    return start + row * _stride(view[4]) + column * _stride(view[5])


@triton.jit
def _stride(factors: tl.tuple) -> tl.tensor:
    return tl.cast(factors[0], tl.int64) * factors[1]
