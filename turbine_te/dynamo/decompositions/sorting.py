"""Sorting and searching. All sorting comes down to `topk`, which back ends make stable, with NaN as the greatest."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from turbine_te.dynamo.decompositions.tools import (
    check,
    example_of,
    halvings,
    is_one,
    own_indices,
    positions,
    with_an_axis,
)
from turbine_te.dynamo.rewrite import Rules
from turbine_te.dynamo.sizes import static

aten = torch.ops.aten
_Pair = tuple[Tensor, Tensor]


def _sort(x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> _Pair:
    return x.topk(x.shape[dim], dim, largest=descending)


@own_indices
def _ranked(x: Tensor, dim: int, keepdim: bool, choose: Callable[[Tensor], Tensor]) -> _Pair:
    """An element and its position. `choose` gets the sorted values, and says which along the last axis."""
    values, order = x.movedim(dim, -1).sort()
    rank = choose(values).expand(*values.shape[:-1], 1)
    value, position = (each.gather(-1, rank).squeeze(-1) for each in (values, order))
    return (value.unsqueeze(dim), position.unsqueeze(dim)) if keepdim else (value, position)


def _kth_value(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> _Pair:
    value, position = (each.narrow(dim, k - 1, 1) for each in x.topk(k, dim, largest=False))
    return (value, position) if keepdim else (value.squeeze(dim), position.squeeze(dim))


def _middle(values: Tensor, *, skips_nan: bool) -> Tensor:
    count = (values == values).sum(-1, keepdim=True)
    middle = (count - 1).clamp(min=0) // 2
    return middle if skips_nan else torch.where(count < values.shape[-1], count, middle)


def _median(x: Tensor, dim: int, keepdim: bool = False, *, skips_nan: bool) -> _Pair:
    return _ranked(x, dim, keepdim, partial(_middle, skips_nan=skips_nan))


def _median_of_all(x: Tensor, *, skips_nan: bool) -> Tensor:
    if not x.is_floating_point():
        return x.reshape(-1).median(0)[0]
    median = pad(x.reshape(-1), (0, 1), value=math.nan).nanmedian(0)[0]  # NaN is the median of nothing
    return median if skips_nan else torch.where(x.isnan().any(), math.nan, median)


def _most_frequent(values: Tensor) -> Tensor:
    """The end of the first of the longest runs."""
    values = values.int() if values.dtype == torch.bool else values
    numbers = torch.where(values == values, values, values.new_full((), math.inf if values.is_floating_point() else 0))
    lengths = positions(values, -1) - torch.searchsorted(numbers, numbers)
    return torch.where(values == values, lengths, 0).argmax(-1, keepdim=True)


def _quantile(
    skips_nan: bool, x: Tensor, q: Any, dim: int | None = None, keepdim: bool = False, *, interpolation: str = "linear"
) -> Tensor:
    q = q if isinstance(q, Tensor) else x.new_full((), q)
    check((q >= 0) & (q <= 1), "a quantile must be from 0 to 1")
    values = (x.reshape(-1) if dim is None or not x.ndim else x.movedim(dim, -1)).sort()[0]
    last, numbers = values.shape[-1] - 1, (values == values).sum(-1, keepdim=True)
    ranks = q.reshape(-1) * (numbers - 1).clamp(min=0)
    ranks = ranks if skips_nan else torch.where(numbers <= last, last, ranks)
    pick = {"higher": torch.ceil, "nearest": torch.round}.get(interpolation, torch.floor)
    result = values.gather(-1, pick(ranks).long())
    if interpolation in ("linear", "midpoint"):
        weight = ranks - ranks.floor() if interpolation == "linear" else 0.5
        result = result.lerp(values.gather(-1, ranks.ceil().long()), weight)
    return result.movedim(-1, 0).reshape((*q.shape, *example_of(torch.sum, x, dim, keepdim).shape))


def _search(
    sequence: Tensor,
    values: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    sequence = sequence if sorter is None else sequence.gather(-1, sorter)
    dtype = torch.result_type(sequence, values)
    values = values.to(dtype) if isinstance(values, Tensor) else torch.full((), values, dtype=dtype)
    flat = values.reshape(-1) if sequence.ndim == 1 else values
    found = _bisect(sequence.to(dtype), flat, torch.gt if right or side == "right" else torch.ge)
    return found.reshape(values.shape).to(torch.int32 if out_int32 else torch.int64)


def _bucketize(x: Any, boundaries: Tensor, **options: Any) -> Tensor:
    return _search(boundaries, x, **options)


@own_indices
def _bisect(sequence: Tensor, values: Tensor, is_past: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    if is_one(values.numel()):  # IREE takes exponential time to compile the search for a single value
        length = sequence.shape[-1]
        places = torch.where(is_past(sequence, values), torch.arange(length), length)
        return torch.cat([places, torch.full(values.shape, length)], -1).amin(-1, keepdim=True)
    low, high = (torch.full(values.shape, each) for each in (0, sequence.shape[-1]))
    padded = pad(sequence, (0, 1))  # a search that has ended may stand one past the end
    for _ in range(halvings(sequence.shape[-1])):
        middle = (low + high).div(2, rounding_mode="trunc")
        goes_down = is_past(padded.gather(-1, middle), values) | (low == high)
        low, high = torch.where(goes_down, low, middle + 1), torch.where(goes_down, middle, high)
    return low


def _is_in(x: Any, choices: Any, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    if not isinstance(x, Tensor) or not isinstance(choices, Tensor):
        found = (choices == x).any() if isinstance(choices, Tensor) else x == choices
    elif static(choices.numel()) == 0:
        found = torch.zeros_like(x, dtype=torch.bool)
    else:
        found = (x.unsqueeze(-1) == choices.reshape(-1)).any(-1)
    return ~found if invert else found  # type: ignore[no-any-return]


_ALONG_AN_AXIS: Rules = {
    aten.topk.default: aten.topk.default,
    aten.sort.default: _sort,
    aten.sort.stable: _sort,
    aten.kthvalue.default: _kth_value,
    aten.median.dim: partial(_median, skips_nan=False),
    aten.nanmedian.dim: partial(_median, skips_nan=True),
    aten.mode.default: lambda x, dim=-1, keepdim=False: _ranked(x, dim, keepdim, _most_frequent),
}
RULES: Rules = {
    **{op: with_an_axis(rule) for op, rule in _ALONG_AN_AXIS.items()},
    aten.searchsorted.Tensor: _search,
    aten.searchsorted.Scalar: _search,
    aten.bucketize.Tensor: _bucketize,
    aten.bucketize.Scalar: _bucketize,
    aten.isin.Tensor_Tensor: _is_in,
    aten.isin.Tensor_Scalar: _is_in,
    aten.isin.Scalar_Tensor: _is_in,
    **{op: partial(_quantile, False) for op in (aten.quantile.default, aten.quantile.scalar)},
    **{op: partial(_quantile, True) for op in (aten.nanquantile.default, aten.nanquantile.scalar)},
    aten.median.default: partial(_median_of_all, skips_nan=False),
    aten.nanmedian.default: partial(_median_of_all, skips_nan=True),
}
