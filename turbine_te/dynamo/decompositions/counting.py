"""Distinct values, repeats and histograms."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from turbine_te.dynamo.decompositions.masks import first_true, where_true
from turbine_te.dynamo.decompositions.tools import check, own_indices, positions, read_size
from turbine_te.dynamo.rewrite import Rules
from turbine_te.dynamo.sizes import static

aten = torch.ops.aten
_MOST_SORTS = 16
_Three = tuple[Tensor, Tensor, Tensor]


def _as_rows(x: Tensor, dim: int) -> Tensor:
    return x.movedim(dim, 0).reshape(x.shape[dim], math.prod(x.movedim(dim, 0).shape[1:]))


@own_indices
def _runs(x: Tensor, dim: int) -> _Three:
    """The first slice of each run of equal ones, the run of each slice, and the runs' lengths."""
    rows, places = _as_rows(x, dim), torch.arange(x.shape[dim])
    is_first = (rows != rows.index_select(0, (places - 1).clamp(min=0))).any(1) | (places == 0)
    starts = where_true(is_first)
    ends = torch.cat([starts, torch.full((1,), x.shape[dim])]).index_select(0, torch.arange(starts.shape[0]) + 1)
    return x.index_select(dim, starts), is_first.long().cumsum(0) - 1, ends - starts


def _unique_consecutive(
    x: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> _Three:
    if dim is not None:
        return _runs(x, dim)
    values, inverse, counts = _runs(x.reshape(-1), 0)
    return values, inverse.reshape(x.shape), counts


@own_indices
def _distinct(x: Tensor, dim: int, order: Tensor) -> _Three:
    values, inverse, counts = _runs(x.index_select(dim, order), dim)
    return values, torch.zeros_like(order).scatter(0, order, inverse), counts


def _unique(x: Tensor, *_wanted: bool, **_named: bool) -> _Three:
    values, inverse, counts = _distinct(x.reshape(-1), 0, x.reshape(-1).argsort(stable=True))
    return values, inverse.reshape(x.shape), counts


@own_indices
def _unique_slices(x: Tensor, dim: int, *_wanted: bool, **_named: bool) -> _Three:
    rows = _as_rows(x, dim)
    if (width := static(rows.shape[1])) is not None and width <= _MOST_SORTS:
        order = torch.arange(rows.shape[0])
        for column in reversed(range(width)):
            order = order.index_select(0, rows[:, column].index_select(0, order).argsort(stable=True))
        return _distinct(x, dim, order)
    # A slice's place is the number of slices that are less at the first element where the two differ.
    left, right, columns = rows[None], rows[:, None], positions(rows, 1)
    less, greater = (torch.where(each, columns, rows.shape[1]).amin(-1) for each in (left < right, left > right))
    return _distinct(x, dim, (less < greater).sum(1).argsort(stable=True))


@own_indices
def _repeated_positions(repeats: Tensor, *, output_size: int | None = None) -> Tensor:
    check(repeats >= 0, "a number of repeats is negative")
    counts = repeats.long().clamp(min=0)
    if output_size is None:
        output_size = read_size(counts.sum())
    else:
        check(counts.sum() == output_size, "output_size is not the sum of the repeats")
    ends = counts.cumsum(0).clamp(0, output_size)
    marks = ends.new_zeros(output_size + 1).scatter_add(0, ends, torch.ones_like(ends))
    return marks.cumsum(0)[:output_size].to(repeats.dtype)


@own_indices
def _tally(bins: Tensor, count: int, weights: Tensor) -> Tensor:
    """What falls outside the bins goes to a spare one."""
    slots = torch.where((bins >= 0) & (bins < count), bins, count).reshape(-1)
    return weights.new_zeros(count + 1).scatter_add(0, slots, weights.reshape(-1))[:count]


def _bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    check(x >= 0, "bincount takes no negative value")
    count = read_size(pad(x.long() + 1, (0, 1), value=minlength).amax())
    if weights is not None and weights.dtype != torch.float32:
        weights = weights.double()
    return _tally(x.long(), count, torch.ones_like(x, dtype=torch.int64) if weights is None else weights)


def _outer_edges(x: Tensor, given: Sequence[float] | None, margin: float) -> tuple[Tensor, Tensor]:
    given = given or ((0, 1) if static(x.numel()) == 0 else None)
    low, high = (x.new_full((), each) for each in given) if given else x.aminmax()
    check(low.isfinite() & high.isfinite(), "a histogram's range is not finite")
    return torch.where(low == high, low - margin, low), torch.where(low == high, high + margin, high)


def _histc(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:  # named as in the op's schema
    low, high = _outer_edges(x, None if min == max else (min, max), 1)
    # Eager rounds each step to the tensor's type, which in half precision decides between bins.
    wide = torch.promote_types(x.dtype, torch.float32)
    offsets, width = ((each.to(wide) - low.to(wide)).to(x.dtype).to(wide) for each in (x, high))
    quotients = ((offsets * bins).to(x.dtype).to(wide) / width).to(x.dtype)
    places = torch.where((x >= low) & (x <= high), quotients, -1).long().clamp(max=bins - 1)
    return _tally(places, bins, torch.ones_like(places)).to(x.dtype)


def _histogram(
    x: Tensor,
    bins: int | Tensor = 100,
    *,
    range: Sequence[float] | None = None,  # named as in the op's schema
    weight: Tensor | None = None,
    density: bool = False,
) -> tuple[Tensor, Tensor]:
    if not isinstance(bins, Tensor):
        low, high = _outer_edges(x, range, 0.5)
        steps, width = torch.arange(bins + 1), (high - low) / bins
        bins = torch.where(steps < (bins + 1) // 2, low + steps * width, high - (bins - steps) * width)
    count = bins.shape[0] - 1
    places = torch.where(x == bins[-1], count, torch.bucketize(x, bins, right=True)) - 1
    totals = _tally(places, count, torch.ones_like(x) if weight is None else weight)
    return totals / totals.sum() / bins.diff() if density else totals, bins


def _triangle_positions(is_upper: bool, rows: int, columns: int, offset: int = 0, **options: torch.dtype) -> Tensor:
    if not all(isinstance(each, int) for each in (rows, columns, offset)):
        raise NotImplementedError("the matrix's size must be fixed")
    below = sum(min(max(row + offset + (not is_upper), 0), columns) for row in range(rows))
    distances = torch.arange(columns) - torch.arange(rows)[:, None]
    inside = distances >= offset if is_upper else distances <= offset
    flat = first_true(inside.reshape(-1), rows * columns - below if is_upper else below)
    return torch.stack([flat // columns, flat % columns]).to(options.get("dtype") or torch.int64)


RULES: Rules = {
    aten.unique_consecutive.default: _unique_consecutive,
    aten.unique_dim_consecutive.default: lambda x, dim, *_wanted, **_named: _runs(x, dim),
    aten._unique.default: _unique,
    aten._unique2.default: _unique,
    aten.unique_dim.default: _unique_slices,
    aten.repeat_interleave.Tensor: _repeated_positions,
    aten.bincount.default: _bincount,
    aten.histc.default: _histc,
    aten.histogram.bin_ct: _histogram,
    aten.histogram.bins_tensor: _histogram,
    aten.tril_indices.default: lambda *args, **options: _triangle_positions(False, *args, **options),
    aten.triu_indices.default: lambda *args, **options: _triangle_positions(True, *args, **options),
}
