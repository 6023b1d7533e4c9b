"""Advanced indexing."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from turbine_te.dynamo.decompositions.masks import first_true
from turbine_te.dynamo.decompositions.tools import positions, read_size
from turbine_te.dynamo.indexing import axis_indices
from turbine_te.dynamo.rewrite import Rules, as_is
from turbine_te.dynamo.sizes import same_shape, static

aten = torch.ops.aten


def _addressed_rows(x: Tensor, indices: Sequence[Tensor | None]) -> tuple[Tensor, Tensor, list[int]]:
    """Advanced indexing as a choice of rows: x as a matrix, the row numbers, and the shape of what they select.

    Working on a reshape of x, never on a transpose, lets a write happen in place.
    """
    terms = axis_indices(x, indices)
    rank = len(terms)
    rows = functools.reduce(torch.add, (term * math.prod(x.shape[axis + 1 : rank]) for axis, term in enumerate(terms)))
    matrix = x.reshape(math.prod(x.shape[:rank]), math.prod(x.shape[rank:]))
    return matrix, rows.reshape(rows.numel()), [*rows.shape, *x.shape[rank:]]


def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    matrix, rows, shape = _addressed_rows(x, indices)
    return matrix.index_select(0, rows).reshape(shape)


def _index_put(x: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool = False) -> Any:
    is_row_write = x.ndim == values.ndim == 2 and len(indices) == 1 and indices[0].dtype == torch.int64
    if is_row_write and same_shape(values.shape, (*indices[0].shape, x.shape[1])):
        return NotImplemented
    matrix, rows, shape = _addressed_rows(x, indices)
    values = aten.copy.default(x.new_empty(shape), values).reshape(rows.shape[0], matrix.shape[1])
    return matrix.index_put([rows], values, accumulate).reshape(x.shape)


def _scatter(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str | None = None, **options: bool) -> Any:
    """IREE's own fails on dynamic sizes unless there is one axis."""
    if not same_shape(index.shape, source.shape) or not options.get("include_self", True) or reduce == "mean":
        return NotImplemented
    terms = (index if axis == dim % x.ndim else positions(index, axis) for axis in range(x.ndim))
    flat = functools.reduce(
        torch.add, (term * math.prod(x.shape[axis + 1 :]) for axis, term in enumerate(terms))
    ).reshape(-1)
    if reduce in (None, "sum"):
        return x.reshape(-1).index_put([flat], source.reshape(-1), reduce == "sum").reshape(x.shape)
    return as_is(aten.scatter_reduce.two, x.reshape(-1), 0, flat, source.reshape(-1), reduce).reshape(x.shape)


def _nonzero(x: Tensor) -> Any:
    if x.ndim != 1 or x.dtype != torch.bool:
        return NotImplemented
    return first_true(x, read_size(x.sum())).unsqueeze(1)


def _concatenate(parts: Sequence[Tensor], dim: int = 0) -> Any:
    """IREE fails where dynamic parts add up to a fixed size, so a spare part keeps the sum dynamic."""
    total, dynamic = static(sum(each.shape[dim] for each in parts)), [x for x in parts if static(x.shape[dim]) is None]
    if total is None or not dynamic:
        return NotImplemented
    return aten.slice.Tensor(torch.cat([*parts, dynamic[0]], dim), dim, 0, total)


RULES: Rules = {
    aten.cat.default: _concatenate,
    aten.index.Tensor: _index,
    aten.index_put.default: _index_put,
    aten.scatter.src: _scatter,
    aten.scatter_reduce.two: _scatter,
    aten.nonzero.default: _nonzero,
}
