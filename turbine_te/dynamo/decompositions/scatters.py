"""Writes by index. All come down to `index_put`, `scatter` and `scatter_reduce`, whose indices are checked."""

import math
from typing import Any

import torch
from torch import Tensor

from turbine_te.dynamo.decompositions.tools import check, has_half_precision, limits, trailing, with_an_axis
from turbine_te.dynamo.rewrite import Rules, as_is
from turbine_te.dynamo.sizes import same_shape

aten = torch.ops.aten
_OLD_NAMES = {"add": "sum", "multiply": "prod"}


def _fitted(index: Tensor, source: Tensor) -> Tensor:
    """The source may be larger than the index."""
    for axis, size in enumerate(index.shape):
        if not same_shape([size], [source.shape[axis]]):
            source = aten.slice.Tensor(source, axis, 0, size)
    return source


def _scatter(x: Tensor, dim: int, index: Tensor, source: Any, *, reduce: str | None = None) -> Any:
    index = torch.atleast_1d(index)
    source = _fitted(index, torch.atleast_1d(source)) if isinstance(source, Tensor) else x.new_full(index.shape, source)
    if reduce:
        return x.scatter_reduce(dim, index, source, _OLD_NAMES[reduce])
    return as_is(aten.scatter.src, x, dim, index, source)


def _scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Any:
    """Back ends get sums, products and extremes of full-width numbers, which include what was there."""
    index = torch.atleast_1d(index)
    source = _fitted(index, torch.atleast_1d(source))
    if x.dtype == torch.bool or has_half_precision(x):
        wide = torch.int32 if x.dtype == torch.bool else torch.float32
        return _scatter_reduce(x.to(wide), dim, index, source.to(wide), reduce, include_self=include_self).to(x.dtype)
    start = x
    if not include_self:
        lowest, highest = limits(x.dtype)
        start = x.scatter(dim, index, {"prod": 1, "amax": lowest, "amin": highest}.get(reduce, 0))
    result = as_is(aten.scatter_reduce.two, start, dim, index, source, "sum" if reduce == "mean" else reduce)
    if reduce == "mean":
        hits = torch.zeros_like(x, dtype=torch.int64).scatter_add(dim, index, torch.ones_like(index, dtype=torch.int64))
        count = hits + 1 if include_self else hits.clamp(min=1)
        return result / count if x.is_floating_point() else (result // count).to(x.dtype)
    return result


def reduce_rows(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    spread = trailing(index.reshape(-1), x.ndim - 1 - dim % x.ndim).expand(source.shape)
    return x.scatter_reduce(dim, spread, source, reduce, include_self=include_self)


def _write_rows(x: Tensor, dim: int, index: Tensor, source: Tensor, *, accumulate: bool) -> Tensor:
    """These ops refuse a negative index, which `index_put` would count from the end."""
    index = torch.where(index < 0, x.shape[dim], index).reshape(-1)
    return aten.index_put(x, [*[None] * (dim % x.ndim), index], source, accumulate)  # type: ignore[no-any-return]


def _index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1) -> Tensor:
    alpha = alpha if x.is_floating_point() else bool(alpha) if x.dtype == torch.bool else int(alpha)
    return _write_rows(x, dim, index, source if alpha == 1 else source * alpha, accumulate=True)


def _index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _write_rows(x, dim, index, source, accumulate=False)


def _index_fill(x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    value = value.to(x.dtype) if isinstance(value, Tensor) else x.new_full((), value)
    return aten.index_put(x, [*[None] * (dim % x.ndim), index.reshape(-1)], value)  # type: ignore[no-any-return]


def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return x.reshape(-1).index_put([index.reshape(-1)], source.reshape(-1), accumulate).reshape(x.shape)


def _unpool(x: Tensor, indices: Tensor, output_size: list[int], *_window: Any) -> Any:
    leading = x.shape[: -len(output_size)]
    planes = x.new_zeros(*leading, math.prod(output_size))
    return planes.scatter(-1, indices.flatten(len(leading)), x.flatten(len(leading))).unflatten(-1, output_size)


def _segment_reduce(
    x: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    indices: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: float | None = None,
) -> Tensor:
    bounds = offsets.long() if offsets is not None else torch.nn.functional.pad(lengths.cumsum(-1), (1, 0))  # type: ignore[union-attr]
    sizes, axis = bounds.diff(), bounds.ndim - 1
    check(sizes >= 0, "a segment's length is negative")
    marks = bounds.new_zeros(*x.shape[:axis], x.shape[axis] + 1).scatter_add(-1, bounds, torch.ones_like(bounds))
    # The first and the last slot take what lies before and after all segments.
    slots = trailing(marks.cumsum(-1)[..., :-1], x.ndim - 1 - axis).expand(x.shape)
    how, neutral = {"max": ("amax", -math.inf), "min": ("amin", math.inf), "prod": ("prod", 1)}.get(reduce, ("sum", 0))
    shape = (*x.shape[:axis], sizes.shape[-1] + 2, *x.shape[axis + 1 :])
    result = x.new_full(shape, neutral if initial is None else initial).scatter_reduce(axis, slots, x, how)
    result, sizes = result.narrow(axis, 1, sizes.shape[-1]), trailing(sizes, x.ndim - 1 - axis)
    return result / (sizes if initial is None else sizes.clamp(min=1)) if reduce == "mean" else result


_ALONG_AN_AXIS: Rules = {
    **dict.fromkeys((aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce), _scatter),
    **dict.fromkeys((aten.index_fill.int_Scalar, aten.index_fill.int_Tensor), _index_fill),
    aten.scatter_add.default: lambda x, dim, index, source: _scatter_reduce(x, dim, index, source, "sum"),
    aten.scatter_reduce.two: _scatter_reduce,
    aten.index_reduce.default: reduce_rows,
    aten.index_add.default: _index_add,
    aten.index_copy.default: _index_copy,
}
RULES: Rules = {
    **{op: with_an_axis(rule) for op, rule in _ALONG_AN_AXIS.items()},
    aten.put.default: _put,
    aten.max_unpool2d.default: _unpool,
    aten.max_unpool3d.default: _unpool,
    aten.segment_reduce.default: _segment_reduce,
}
