"""Appends keys and values to a cache, in place, and gives queries and keys their rotary positions on the way."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import triton
import triton.language as tl

from turbine_te.kernels.cuda.binary import Launch, size
from turbine_te.kernels.cuda.cache import POSITION, read_position
from turbine_te.kernels.cuda.kernel import CudaKernel
from turbine_te.kernels.cuda.softmax import padded
from turbine_te.kernels.kernel import ceil_div


@dataclass(frozen=True)
class CacheWrite(CudaKernel):
    """Operands: if it turns, the query and the cosines and sines of `[token, depth]`; key, value, position, caches.

    Results: the two caches, and the turned query. A workgroup owns one token of one key head and its group.
    """

    name: ClassVar[str] = "cache_write"
    tokens: int | None
    key_heads: int
    group: int
    depth: int
    value_depth: int
    capacity: int
    dtype: torch.dtype
    turns: bool

    @property
    def overwritten_operands(self) -> int:
        return 2

    @property
    def padded_depth(self) -> int:
        return padded(max(self.depth, self.value_depth))

    @property
    def padded_group(self) -> int:
        return 1 << (self.group - 1).bit_length()

    def workgroups(self, *sizes: Any) -> Any:
        (tokens,) = sizes
        return tokens * self.key_heads

    def launch(self) -> Launch:
        read, written = self.buffer(self.dtype), self.buffer(self.dtype, written=True)
        rotary, turned = ((read, read, read), written) if self.turns else (None, None)
        arguments = (rotary, read, read, POSITION, written, written, turned, size(self.tokens), self)
        return Launch(_write_cache, arguments, warps=min(ceil_div(self.padded_group * self.padded_depth, 512), 8))


@triton.jit
def _write_cache(
    rotary: tl.tuple,
    key: tl.tensor,
    value: tl.tensor,
    position: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    turned: tl.tensor,
    _tokens: tl.tensor,
    K: tl.constexpr,
) -> None:
    row, channel = tl.program_id(0).to(tl.int64), tl.arange(0, K.padded_depth)[None, :]
    token, in_key, in_value = row // K.key_heads, channel < K.depth, channel < K.value_depth
    if K.turns:
        query, cos, sin = rotary
        angle = (tl.load(cos + token * K.depth + channel, in_key), tl.load(sin + token * K.depth + channel, in_key))
        member = tl.arange(0, K.padded_group)[:, None]
        start, inside = (row * K.group + member) * K.depth, (member < K.group) & in_key
        tl.store(turned + start + channel, _turned(query + start, channel, inside, angle, K), inside)
        new_key = _turned(key + row * K.depth, channel, in_key, angle, K)
    else:
        new_key = tl.load(key + row * K.depth + channel, in_key)
    new_value = tl.load(value + row * K.value_depth + channel, in_value)

    slot = read_position(position, K).to(tl.int64) * K.key_heads + row
    fits = slot < K.capacity * K.key_heads
    tl.store(keys + slot * K.depth + channel, new_key, in_key & fits)
    tl.store(values + slot * K.value_depth + channel, new_value, in_value & fits)


@triton.jit
def _turned(head: tl.tensor, channel: tl.tensor, inside: tl.tensor, angle: tl.tuple, K: tl.constexpr) -> tl.tensor:
    """A channel's partner is in the other half. Each product is rounded, as in eager."""
    x, is_first = tl.load(head + channel, inside), channel < K.depth // 2
    partner = tl.load(head + tl.where(is_first, channel + K.depth // 2, channel - K.depth // 2), inside).to(tl.float32)
    along = (x.to(tl.float32) * angle[0].to(tl.float32)).to(x.dtype)
    across = (tl.where(is_first, -partner, partner) * angle[1].to(tl.float32)).to(x.dtype)
    return (along.to(tl.float32) + across.to(tl.float32)).to(x.dtype)
