"""One pass of a block of queries over the keys, with a running softmax. It is the loop of each attention kernel."""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from turbine_te.kernels.attention import AttentionKernel
from turbine_te.kernels.cuda.functions import activate, load
from turbine_te.kernels.cuda.kernel import CudaKernel

_LOG2_E = tl.constexpr(math.log2(math.e))
_INFINITY = tl.constexpr(math.inf)


@dataclass(frozen=True)
class Blocks:
    queries: int
    keys: int
    warps: int
    stages: int


@dataclass(frozen=True, kw_only=True)
class RunningSoftmax(AttentionKernel, CudaKernel):
    queries: int | None
    dtype: torch.dtype
    keys: int | None = None
    causal: bool = True
    mask: torch.dtype | None = None  # bytes let a query see a key; floats are added to the scores

    @property
    def padded_depth(self) -> int:
        return padded(self.depth)

    @property
    def padded_value_depth(self) -> int:
        return padded(self.value_depth)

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
        return self.scale > 0 and not self.soft_cap and self.mask in (None, torch.uint8)


def padded(count: int) -> int:
    return max(16, 1 << (count - 1).bit_length())


@triton.jit
def attend(
    q: tl.tensor, sources: tl.tuple, seen: tl.tensor, seen_by_all: tl.tensor, stop: tl.tensor, K: tl.constexpr
) -> tl.tuple:
    """The weighted mean of the values before `stop`, and the binary logarithm of the sum of the weights.

    A query sees the keys before `seen`, which is at least `seen_by_all`. `sources` has, for the key, the value and the
    mask, the pointers to its first block of keys and the stride from one key to the next.
    """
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
        if K.soft_cap != 0:
            scores = activate(scores * (1 / K.soft_cap), "tanh") * K.soft_cap
        if K.mask is not None:
            given = load(sources[2][0] + first * sources[2][1], exists[None, :], K.has_ragged_keys)
            scores = (
                tl.where(given != 0, scores, -_INFINITY) if given.dtype == tl.uint8 else scores + given.to(tl.float32)
            )
        if (K.causal or K.has_ragged_keys) and first + K.blocks.keys > seen_by_all:
            scores = tl.where(step[None, :] < seen - first, scores, -_INFINITY)
        if K.window:
            scores = tl.where(step[None, :] >= seen - first - K.window, scores, -_INFINITY)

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
    return total * tl.where(weight == 0, 0.0, 1 / weight)[:, None], peak * factor + tl.log2(weight)


@triton.jit
def _load_block(
    source: tl.tuple, first: tl.tensor, exists: tl.tensor, DEPTH: tl.constexpr, K: tl.constexpr
) -> tl.tensor:
    pointers, stride = source
    inside = tl.arange(0, pointers.shape[1])[None, :] < DEPTH
    if K.has_ragged_keys:
        inside &= exists[:, None]
    return load(pointers + first * stride, inside, K.has_ragged_keys or pointers.shape[1] > DEPTH)
