"""A key-value cache of `[1, capacity, heads, depth]`, whose first `position` slots are filled."""

import math

import torch
from torch import Tensor

from turbine_te.errors import UsageError
from turbine_te.ops.lowering import register_lowering
from turbine_te.ops.registry import NAMESPACE, pure_op


@torch.library.custom_op(f"{NAMESPACE}::position_for", mutates_args=())
def position_for(filled: Tensor, tokens: int, capacity: int) -> Tensor:
    """`filled`, once it is known that the tokens fit. A check in plain sight would be traced for two tokens or more."""
    position = filled.item()
    message = f"the cache is full: these tokens would take it past max_length={capacity}"
    torch.ops.aten._assert_scalar.default(position + tokens <= capacity, message)
    return torch.full((), position, dtype=filled.dtype)


position_for.register_fake(lambda filled, tokens, capacity: torch.empty_like(filled))
register_lowering(position_for)


def _like_cache(cache: Tensor, update: Tensor, position: int) -> Tensor:
    if cache.ndim != 4 or (update.dtype, update.shape[::2], update.shape[3:]) != (
        cache.dtype,
        cache.shape[::2],
        cache.shape[3:],
    ):
        raise UsageError(
            f"a cache of {cache.dtype} {list(cache.shape)} cannot take {update.dtype} {list(update.shape)}"
        )
    return cache.new_empty(cache.shape)


@pure_op(_like_cache)
def write_cache(cache: Tensor, update: Tensor, position: int) -> Tensor:
    """`position` is from `position_for`. Slots from there on mean nothing yet, so a failed call may fill them."""
    return cache.slice_scatter(update, 1, position, position + update.shape[1])


def _like_query(
    query: Tensor, keys: Tensor, values: Tensor, position: int, scale: float, window: int = 0, soft_cap: float = 0.0
) -> Tensor:
    if not query.ndim == keys.ndim == values.ndim == 4 or query.shape[2] % keys.shape[2]:
        raise UsageError(f"queries of {list(query.shape)} cannot attend to keys of {list(keys.shape)}")
    return query.new_empty((*query.shape[:3], values.shape[3]))


@pure_op(_like_query)
def attend_to_cache(
    query: Tensor, keys: Tensor, values: Tensor, position: int, scale: float, window: int = 0, soft_cap: float = 0.0
) -> Tensor:
    """Causal attention of queries of `[1, tokens, heads, depth]`, whose own keys were just written at `position`.

    With a `window`, a query sees that many keys, its own included. With a `soft_cap`, scores are squashed to within it.
    """
    _, tokens, heads, depth = query.shape
    length, key_heads = position + tokens, keys.shape[2]
    keys, values = (filled(each, length)[0].transpose(0, 1).float() for each in (keys, values))
    # The queries that share a key head are stacked, so that no key is repeated.
    stacked = query[0].transpose(0, 1).reshape(key_heads, heads // key_heads * tokens, depth).float()
    scores = torch.bmm(stacked, keys.transpose(1, 2)) * scale
    if soft_cap:
        scores = (scores / soft_cap).tanh() * soft_cap
    own = (torch.arange(tokens, device=query.device) + position).repeat(heads // key_heads)
    behind = own[:, None] - torch.arange(length, device=query.device)
    hidden = (behind < 0) | (behind >= window) if window else behind < 0
    weighted = torch.bmm(scores.masked_fill(hidden, -math.inf).softmax(-1), values)
    return weighted.reshape(1, heads, tokens, values.shape[2]).transpose(1, 2).to(query.dtype)


@pure_op(lambda cache, *_: cache.new_empty(cache.shape))
def move_cache(cache: Tensor, move: Tensor, angles: Tensor | None = None, interleaved: bool = False) -> Tensor:
    """Moves slots towards the start, and turns them by `angles`. `move` holds their target, source and count."""
    (target, source, count), slots = move.unbind(), torch.arange(cache.shape[1], device=cache.device)
    moved = cache.index_select(1, (slots + (source - target)).clamp(0, cache.shape[1] - 1))
    is_target = (slots >= target) & (slots < target + count)
    return torch.where(is_target[:, None, None], turned(moved, angles, interleaved), cache)


def turned(keys: Tensor, angles: Tensor | None, interleaved: bool) -> Tensor:
    """Each angle turns one of the leading pairs of channels: two neighbours, or one channel from each half."""
    if angles is None:
        return keys
    count = len(angles)
    cos, sin, leading = angles.cos(), angles.sin(), keys[..., : 2 * count].float()
    first, second = leading.unflatten(-1, (count, 2)).unbind(-1) if interleaved else leading.chunk(2, -1)
    pairs = torch.stack([first * cos - second * sin, second * cos + first * sin], -1 if interleaved else -2)
    return torch.cat([pairs.flatten(-2).to(keys.dtype), keys[..., 2 * count :]], -1)


def filled(cache: Tensor, length: int) -> Tensor:
    return torch.ops.aten.slice.Tensor(cache, 1, 0, length)  # type: ignore[no-any-return]


WRITE_CACHE, ATTEND_TO_CACHE = torch.ops.turbine_te.write_cache.default, torch.ops.turbine_te.attend_to_cache.default
MOVE_CACHE = torch.ops.turbine_te.move_cache.default
