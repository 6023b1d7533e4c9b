"""Running products and extremes. Each step joins an element with one twice as far back as in the step before."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from turbine_te.dynamo.decompositions.tools import halvings, in_float, own_indices, positions, with_an_axis
from turbine_te.dynamo.rewrite import Rules

aten = torch.ops.aten
_Join = Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]]


@own_indices
def _scan(parts: Sequence[Tensor], dim: int, join: _Join) -> Sequence[Tensor]:
    places = positions(parts[0], dim)
    for step in range(halvings(parts[0].shape[dim] - 1)):
        earlier = (places.reshape(-1) - 2**step).clamp(min=0)
        joined = join([part.index_select(dim, earlier) for part in parts], parts)
        parts = [torch.where(places >= 2**step, new, old) for new, old in zip(joined, parts, strict=True)]
    return parts


def _product(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    dtype = dtype or (x.dtype if x.is_floating_point() else torch.int64)
    # Eager keeps the running product in float64, where the order of the factors cannot make it overflow.
    wide = x.to(dtype).to(torch.float64 if dtype.is_floating_point else torch.int64)
    return _scan([wide], dim, lambda left, right: [left[0] * right[0]])[0].to(dtype)


def _extreme(replaces: Callable[[Tensor, Tensor], Tensor], x: Tensor, dim: int) -> Sequence[Tensor]:
    def join(left: Sequence[Tensor], right: Sequence[Tensor]) -> Sequence[Tensor]:
        is_later = replaces(right[0], left[0]) | (right[0] != right[0])
        return [torch.where(is_later, new, old) for new, old in zip(right, left, strict=True)]

    return _scan([x, positions(x, dim).expand(x.shape)], dim, join)


def _log_sum(x: Tensor, dim: int) -> Tensor:
    return _scan([x], dim, lambda left, right: [torch.logaddexp(left[0], right[0])])[0]


_ALONG_AN_AXIS: Rules = {
    aten.cumsum.default: aten.cumsum.default,
    aten.cumprod.default: _product,
    aten.cummax.default: partial(_extreme, torch.ge),
    aten.cummin.default: partial(_extreme, torch.le),
    aten.logcumsumexp.default: in_float(_log_sum),
}
RULES: Rules = {op: with_an_axis(rule) for op, rule in _ALONG_AN_AXIS.items()}
