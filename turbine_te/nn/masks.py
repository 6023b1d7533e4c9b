"""Which keys each query sees, under Transformer Engine's mask types."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from turbine_te.errors import UsageError

MASK_TYPES = (
    "no_mask",
    "padding",
    "causal",
    "padding_causal",
    "causal_bottom_right",
    "padding_causal_bottom_right",
    "arbitrary",
)
Window = tuple[int, int] | None
Masks = Tensor | tuple[Tensor, Tensor] | None


class Tokens(NamedTuple):
    """Facts about the queries or the keys, each of which broadcasts to `[batch, tokens]`."""

    position: Tensor
    length: Tensor | int  # of the token's own sequence
    is_real: Tensor | None = None
    sequence: Tensor | None = None  # only where several are packed in a row


def describe_tokens(
    count: int, padding: Tensor | None, boundaries: Tensor | None, *, packed: bool, device: torch.device
) -> Tokens:
    """`padding` is True at padded tokens; `boundaries` are the running totals of the sequences' lengths."""
    position = torch.arange(count, device=device)[None]
    if packed:
        if boundaries is None:
            raise UsageError("the thd format needs cu_seqlens_q and cu_seqlens_kv")
        boundaries = boundaries.long()
        sequence = ((position[..., None] >= boundaries) & (boundaries < boundaries[-1])).sum(-1).clamp(min=1) - 1
        start = boundaries[sequence]
        return Tokens(position - start, boundaries[sequence + 1] - start, position < boundaries[-1], sequence)
    if padding is not None:
        if (
            padding.dtype != torch.bool
            or padding.ndim != 4
            or padding.shape[1:3] != (1, 1)
            or padding.shape[3] != count
        ):
            got = f"{padding.dtype} of shape {list(padding.shape)}"
            raise UsageError(f"a padding mask must be boolean [batch, 1, 1, {count}], True at padding, but got {got}")
        is_real = ~padding[:, 0, 0]
        return Tokens(is_real.cumsum(-1) - 1, is_real.sum(-1, keepdim=True), is_real)  # padding may be on either side
    if boundaries is not None:
        length = (boundaries[1:] - boundaries[:-1])[:, None]
        return Tokens(position, length, position < length)
    return Tokens(position, count)


def distances(queries: Tokens, keys: Tokens, mask_type: str) -> Tensor:
    """How far each key lies after its query, as `[batch, 1, queries, keys]`."""
    distance = _across(keys.position) - _down(queries.position)
    if mask_type in ("causal", "padding_causal"):
        return distance  # type: ignore[no-any-return]
    return distance - _across(keys.length) + _down(queries.length)  # type: ignore[no-any-return]


def visibility(queries: Tokens, keys: Tokens, mask_type: str, window: Window, hidden: Tensor | None) -> Tensor | None:
    """True where a query sees a key, or None if each sees all."""
    left, right = window or (-1, -1)
    right = 0 if "causal" in mask_type else right
    conditions = [] if hidden is None else [~hidden]
    if left >= 0:
        conditions.append(distances(queries, keys, mask_type) >= -left)
    if right >= 0:
        conditions.append(distances(queries, keys, mask_type) <= right)
    if queries.is_real is not None:
        conditions.append(_down(queries.is_real))
    if keys.is_real is not None:
        conditions.append(_across(keys.is_real))
    if queries.sequence is not None:
        conditions.append(_down(queries.sequence) == _across(keys.sequence))
    visible = None
    for condition in conditions:
        visible = condition if visible is None else visible & condition
    return visible


def check_window(window: Window) -> None:
    if window is not None and (len(window) != 2 or min(window) < -1):
        raise UsageError(f"window_size must be (left, right), with -1 for no bound, but got {window!r}")


def alibi_slopes(heads: int, device: torch.device) -> Tensor:
    """A geometric series; past a power of two, it goes on with every other term of the next one."""
    whole = 1 << (heads.bit_length() - 1)
    steps = torch.arange(heads, dtype=torch.float32, device=device)
    return 2 ** (torch.where(steps < whole, steps + 1, steps - whole + 0.5) * (-8 / whole))


def _down(fact: Any) -> Any:
    return fact[:, None, :, None] if isinstance(fact, Tensor) else fact


def _across(fact: Any) -> Any:
    return fact[:, None, None, :] if isinstance(fact, Tensor) else fact
