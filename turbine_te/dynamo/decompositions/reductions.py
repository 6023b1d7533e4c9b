"""Reductions and norms. Back ends get sums, means, products, extremes and `any`, each over a list of real axes."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from turbine_te.dynamo.decompositions.tools import axes_of, in_float, trailing, with_an_axis
from turbine_te.dynamo.rewrite import Rules

aten = torch.ops.aten
_Axes = list[int] | None


def _over_axes(
    op: Any, x: Tensor, dim: _Axes = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Any:
    """Names the axes, and converts the operand to the result's type."""
    is_count = op is aten.sum.dim_IntList and not (x.is_floating_point() or x.is_complex())
    wanted = torch.bool if op is aten.any.dims else dtype or (torch.int64 if is_count else x.dtype)
    axes = [] if op is aten.any.dims and dim is not None and not dim else axes_of(x, dim)
    if not axes:
        return x.to(wanted)
    if wanted == torch.bool and op is not aten.any.dims:
        return x.bool().all(axes, keepdim) if op is aten.amin.default else x.bool().any(axes, keepdim)
    if x.dtype == wanted and axes == list(dim or ()) and dtype is None:
        return NotImplemented
    return op(x.to(wanted), axes, keepdim)


def _product(x: Tensor, dim: int, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Any:
    wanted = dtype or (x.dtype if x.is_floating_point() else torch.int64)
    if not x.ndim:
        return x.to(wanted)
    if wanted == torch.bool:
        return x.bool().all(dim, keepdim)
    wide = torch.promote_types(wanted, torch.float32) if wanted.is_floating_point else torch.int64
    return NotImplemented if x.dtype == wide and dtype is None else x.to(wanted).to(wide).prod(dim, keepdim).to(wanted)


def _variance_and_mean(
    x: Tensor, dim: _Axes = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    axes = axes_of(x, dim)
    count = torch.full((), math.prod(x.shape[axis] for axis in axes), dtype=x.dtype)
    centred = x - x.mean(axes, keepdim=True)
    degrees = (count - (1 if correction is None else correction)).clamp(min=0)
    return (centred * centred).sum(axes, keepdim) / degrees, x.mean(axes, keepdim)


def _vector_norm(x: Tensor, ord: float = 2, dim: _Axes = None, keepdim: bool = False) -> Tensor:
    if math.isinf(ord):
        return x.abs().amax(dim or (), keepdim) if ord > 0 else x.abs().amin(dim or (), keepdim)
    if ord == 2:
        return (x * x).sum(dim, keepdim).sqrt()
    if ord in (0, 1):
        return (x.abs() if ord else (x != 0).to(x.dtype)).sum(dim, keepdim)
    return (x.abs() ** ord).sum(dim, keepdim) ** (1 / ord)


def _group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, batch: int, channels: int, area: int, groups: int, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    grouped = x.reshape(batch, groups, channels // groups * area)
    variance, mean = _variance_and_mean(grouped, [2], correction=0)
    scale = (variance + eps).rsqrt()
    result = ((grouped - trailing(mean, 1)) * trailing(scale, 1)).reshape(x.shape)
    result = result if weight is None else result * trailing(weight, x.ndim - 2)
    return result if bias is None else result + trailing(bias, x.ndim - 2), mean, scale


def _batch_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, _momentum: float, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """One factor and one term, as in torch's own kernel. Both engines fuse that into a convolution."""
    wide = torch.promote_types(x.dtype, torch.float32)
    factor = 1 / (variance.to(wide) + eps).sqrt()
    factor = factor if weight is None else factor * weight
    term = -mean * factor if bias is None else bias - mean * factor
    result = x.to(wide) * trailing(factor, x.ndim - 2) + trailing(term, x.ndim - 2)
    return result.to(x.dtype), mean.new_zeros(0), mean.new_zeros(0)


def _softmax(op: Any, x: Tensor, dim: int, half_to_float: bool) -> Any:
    return op(x.float(), dim, False) if half_to_float else with_an_axis(op)(x, dim, half_to_float)


_PRIMITIVE = (aten.sum.dim_IntList, aten.mean.dim, aten.amax.default, aten.amin.default, aten.any.dims)
RULES: Rules = {
    **{op: partial(_over_axes, op) for op in _PRIMITIVE},
    **{op: partial(_softmax, op) for op in (aten._softmax.default, aten._log_softmax.default)},
    aten.mean.default: lambda x, dtype=None: aten.mean.dim(x, None, dtype=dtype),
    aten.any.default: lambda x: aten.any.dims(x, None),
    aten.any.dim: lambda x, dim, keepdim=False: aten.any.dims(x, [dim], keepdim),
    aten.prod.default: lambda x, dtype=None: x.reshape(-1).prod(0, dtype=dtype),
    aten.prod.dim_int: _product,
    aten.var_mean.correction: in_float(_variance_and_mean),
    aten.var.correction: lambda *args, **options: aten.var_mean.correction(*args, **options)[0],
    aten.linalg_vector_norm.default: lambda x, *args, dtype=None, **options: in_float(_vector_norm)(
        x.to(dtype or x.dtype), *args, **options
    ),
    aten._native_batch_norm_legit_no_training.default: _batch_norm,
    aten.native_group_norm.default: in_float(_group_norm),
}
