"""Scaled dot-product attention. Operands are read where they lie, through strides."""

from dataclasses import dataclass
from typing import Any, ClassVar

import triton
import triton.language as tl

from turbine_te.kernels.cuda.binary import Launch, size
from turbine_te.kernels.cuda.functions import load
from turbine_te.kernels.cuda.softmax import RunningSoftmax, attend
from turbine_te.kernels.kernel import ceil_div


@dataclass(frozen=True)
class Stride:
    """A number of elements: `unit`, times a size if it is dynamic. The unit tells how wide a load may be."""

    unit: int
    is_dynamic: bool = False


# The offset of the first element, then the strides of `[batch, head, position, depth]`.
Layout = tuple[Stride, ...]


@dataclass(frozen=True)
class Attention(RunningSoftmax):
    """Operands: query, key, value, and the mask if there is one, whose last axis runs over the keys.

    Sizes: batch, queries and keys, then the dynamic strides. A query that sees no key yields zeros, as in torch.
    """

    name: ClassVar[str] = "attention"
    batch: int | None
    layouts: tuple[Layout, ...]  # of the operands, then of the result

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
    key_head = head // K.group
    position, step = (first + tl.arange(0, K.blocks.queries))[:, None], tl.arange(0, K.blocks.keys)
    read_position = tl.minimum(position, queries - 1)
    channel, value_channel = tl.arange(0, K.padded_depth)[None, :], tl.arange(0, K.padded_value_depth)[None, :]

    q = load(_pointers(query, batch, head, read_position, channel), channel < K.depth, K.depth < K.padded_depth)
    key = (_pointers(key, batch, key_head, step[:, None], channel), _stride(key[4]))
    value = (_pointers(value, batch, key_head, step[:, None], value_channel), _stride(value[4]))
    if K.mask is not None:
        mask = (_pointers(mask, batch, head, read_position, step[None, :]), _stride(mask[5]))
    stop = tl.minimum(keys, first + K.blocks.queries) if K.causal else keys
    seen_by_all = tl.minimum(keys, first + 1) if K.causal else keys
    seen = tl.minimum(keys, position + 1) if K.causal else keys
    total, _ = attend(q, (key, value, mask), seen, seen_by_all, stop, K)
    inside = (position < queries) & (value_channel < K.value_depth)
    tl.store(_pointers(result, batch, head, position, value_channel), total.to(q.dtype), inside)


@triton.jit
def _pointers(view: tl.tuple, batch: tl.tensor, head: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    start = view[0] + _stride(view[1]) + batch * _stride(view[2]) + head * _stride(view[3])
    return start + row * _stride(view[4]) + column * _stride(view[5])


@triton.jit
def _stride(factors: tl.tuple) -> tl.tensor:
    return tl.cast(factors[0], tl.int64) * factors[1]
