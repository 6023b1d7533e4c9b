"""Advanced indexing."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from turbine_te.dynamo.indexing import axis_indices
from turbine_te.dynamo.rewrite import Rules
from turbine_te.dynamo.sizes import same_shape

aten = torch.ops.aten


def _addressed_rows(x: Tensor, indices: Sequence[Tensor | None]) -> tuple[Tensor, Tensor, list[int]]:
    """Advanced indexing as a choice of rows: x as a matrix, the row numbers, and the shape of what they select.

    Working on a reshape of x, never on a transpose, lets a write happen in place.
    """
    terms = axis_indices(x, indices)
    rank = len(terms)
    rows = reduce(torch.add, (term * math.prod(x.shape[axis + 1 : rank]) for axis, term in enumerate(terms)))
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


RULES: Rules = {aten.index.Tensor: _index, aten.index_put.default: _index_put}
