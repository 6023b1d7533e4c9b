"""Reductions at which onnxruntime differs from eager."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from turbine_te.dynamo.decompositions.tools import axes_of, recorder
from turbine_te.dynamo.rewrite import Rules, as_is
from turbine_te.dynamo.sizes import static

aten = torch.ops.aten


def _any(x: Tensor, dim: list[int] | None = None, keepdim: bool = False) -> Any:
    """The library's is true of an empty tensor."""
    return x.long().sum(dim, keepdim) > 0 if dim and x.ndim and x.dtype == torch.bool else NotImplemented


def _integer_sum(x: Tensor, dim: list[int] | None = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    """onnxruntime reduces integers in float64, but its running sums are exact. Widened integers need no such care."""
    source = recorder().node_of(x)
    if x.dtype != torch.int64 or dtype or source.target is aten._to_copy.default:
        return NotImplemented
    for axis in reversed(axes_of(x, dim)):
        x = _last(torch.cumsum, 0, x, axis, keepdim)
    return x


def _integer_product(x: Tensor, dim: int, keepdim: bool = False, *, dtype: Any = None) -> Any:
    return (
        _last(torch.cumprod, 1, x, dim, keepdim) if x.dtype == torch.int64 and x.ndim and not dtype else NotImplemented
    )


def _last(scan: Any, start: int, x: Tensor, axis: int, keepdim: bool) -> Any:
    last = scan(torch.nn.functional.pad(x.movedim(axis, -1), (1, 0), value=start), -1)[..., -1]
    return last.unsqueeze(axis) if keepdim else last


def _mean(x: Tensor, dim: list[int] | None = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    """onnxruntime's mean of nothing is 0."""
    count = math.prod(x.shape[axis] for axis in axes_of(x, dim))
    return NotImplemented if static(count) is not None or dtype else x.sum(dim, keepdim) / count


def _scatter_extremes(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, **options: bool) -> Any:
    """onnxruntime skips NaN."""
    if reduce not in ("amax", "amin") or not x.is_floating_point():
        return NotImplemented
    has_nan = x.isnan().int().scatter_add(dim, index, source.isnan().int()) > 0
    return torch.where(has_nan, math.nan, as_is(aten.scatter_reduce.two, x, dim, index, source, reduce))


def _extreme(op: Any, x: Tensor, dim: Sequence[int] = (), keepdim: bool = False) -> Any:
    """onnxruntime skips NaN. A sum of magnitudes is NaN exactly where one is among them."""
    if not x.is_floating_point() or not (axes := axes_of(x, dim)):
        return NotImplemented
    return torch.where(x.abs().sum(axes, keepdim).isnan(), math.nan, as_is(op, x, axes, keepdim))


def _log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Any:
    """In float64, onnxruntime's gives finite numbers in a row that has a NaN."""
    if x.dtype != torch.float64:
        return NotImplemented
    shifted = x - x.amax(dim, keepdim=True)
    return shifted - shifted.exp().sum(dim, keepdim=True).log()


RULES: Rules = {
    aten._log_softmax.default: _log_softmax,
    aten.any.dims: _any,
    aten.sum.dim_IntList: _integer_sum,
    aten.prod.dim_int: _integer_product,
    aten.mean.dim: _mean,
    aten.scatter_reduce.two: _scatter_extremes,
    **{op: partial(_extreme, op) for op in (aten.amax.default, aten.amin.default)},
}
