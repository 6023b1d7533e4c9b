"""A stable `topk` with NaN as the greatest value, from an engine's stable order of plain numbers."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from turbine_te.dynamo.decompositions.tools import with_an_axis

# Given keys, a count and whether the largest come first, it gives that many positions along the last axis.
Order = Callable[[Tensor, int, bool], Tensor]
_ABOVE_FLOAT32 = 1e300


def top(
    order: Order, x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Tensor, ...]:
    def along_last_axis(x: Tensor) -> tuple[Tensor, ...]:
        rows = x.movedim(dim, -1)
        found = _positions(order, rows, k, largest)
        return rows.gather(-1, found).movedim(-1, dim), found.movedim(-1, dim)

    return with_an_axis(along_last_axis)(x)  # type: ignore[no-any-return]


def _positions(order: Order, x: Tensor, k: int, largest: bool) -> Tensor:
    if not x.is_floating_point():
        return order(x.long(), k, largest)
    if x.dtype != torch.float64:
        return order(torch.where(x != x, math.inf, x.double().clamp(max=_ABOVE_FLOAT32)), k, largest)
    by_number = order(torch.where(x != x, 0, x), x.shape[-1], largest)
    return by_number.gather(-1, order((x != x).long().gather(-1, by_number), k, largest))
