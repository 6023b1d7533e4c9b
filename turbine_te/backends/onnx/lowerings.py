"""Rewrites that bring a graph to the ops that the translator spells."""

import math
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from turbine_te.backends.rules import pooling, powers, search, signs
from turbine_te.dynamo.decompositions import KEPT_WHOLE, Decompositions
from turbine_te.dynamo.indexing import axis_indices
from turbine_te.dynamo.rewrite import as_is
from turbine_te.dynamo.sizes import same_shape

aten = torch.ops.aten
TENSOR_SCATTER_OPSET, ATTENTION_OPSET = 24, 23


@cache
def lowerings(opset: int) -> Decompositions:
    has_tensor_scatter = opset >= TENSOR_SCATTER_OPSET
    rules: dict[Any, Any] = {
        **powers.RULES,
        **search.RULES,
        **{op: partial(_pool, op) for op in pooling.RULES},
        **{op: partial(_extreme, op) for op in (aten.amax.default, aten.amin.default)},
        aten.var.correction: _variance,
        aten.atan2.default: signs.atan2,
        aten.clamp.default: _clamp,
        aten.nonzero.default: lambda x: NotImplemented if x.ndim else x.reshape(1).nonzero()[:, :0],
        aten.remainder.Tensor: _remainder,
        aten.remainder.Scalar: _remainder,
        aten.sign.default: lambda x: (
            (x > 0).to(x.dtype) - (x < 0).to(x.dtype) if x.is_floating_point() else NotImplemented
        ),
        aten.var_mean.correction: lambda x, dim=None, *, correction=None, keepdim=False: (
            _variance(x, dim, correction=correction, keepdim=keepdim),
            x.mean(_axes(x, dim), keepdim),
        ),
        aten.index_put.default: partial(_index_put, has_tensor_scatter),
        aten.slice_scatter.default: partial(_slice_scatter, has_tensor_scatter),
    }
    keep = [op for op in KEPT_WHOLE if op is not aten.rms_norm.default or opset >= ATTENTION_OPSET]
    return Decompositions(rules, [op for op in keep if op not in rules])


def _pool(op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    given = dict(zip((argument.name for argument in op._schema.arguments[1:]), args, strict=False)) | kwargs
    is_usual = x.is_floating_point() and not given.get("ceil_mode") and given.get("divisor_override") is None
    return NotImplemented if is_usual else pooling.RULES[op](x, *args, **kwargs)


def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Any:  # named as in the op's schema
    """Clip's missing bound is the largest finite number, which would make infinity finite."""
    if not x.is_floating_point() or (min is not None and max is not None):
        return NotImplemented
    return x.clamp(-math.inf if min is None else min, math.inf if max is None else max)


def _remainder(x: Tensor, divisor: Any) -> Any:
    if not torch.result_type(x, divisor).is_floating_point:
        return NotImplemented
    rest = x.fmod(divisor)
    return torch.where((rest != 0) & ((rest < 0) != (divisor < 0)), rest + divisor, rest)


def _axes(x: Tensor, dim: Sequence[int] | None) -> list[int]:
    return list(dim or range(x.ndim)) if x.ndim else []


def _extreme(op: Any, x: Tensor, dim: Sequence[int] = (), keepdim: bool = False) -> Tensor:
    """onnxruntime skips NaN. A sum of magnitudes is NaN exactly where one is among them."""
    if not (axes := _axes(x, dim)):
        return x
    extreme: Tensor = as_is(op, x.int() if x.dtype == torch.bool else x, axes, keepdim).to(x.dtype)
    return torch.where(x.abs().sum(axes, keepdim).isnan(), math.nan, extreme) if x.is_floating_point() else extreme


def _variance(
    x: Tensor, dim: Sequence[int] | None = None, *, correction: float | None = None, keepdim: bool = False
) -> Tensor:
    axes = _axes(x, dim)
    count = torch.full((), math.prod(x.shape[axis] for axis in axes), dtype=torch.float32)
    squares = (x - x.mean(axes, keepdim=True)).square().sum(axes, keepdim)
    return squares / (count - (1 if correction is None else correction)).clamp(min=0)


def _slice_scatter(
    has_tensor_scatter: bool, x: Tensor, source: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Any:
    """Only TensorScatter's form is kept: a run of positions along any axis but the first."""
    dim %= x.ndim
    if has_tensor_scatter and dim > 0 and step == 1:
        return NotImplemented
    positions = aten.slice.Tensor(torch.arange(x.shape[dim]), 0, start, end, step)
    return _write_at(x, [*[None] * dim, positions], source, accumulate=False)


def _index_put(
    has_tensor_scatter: bool, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Any:
    """Only two forms are kept, both of which write straight into x: one position along an axis, and ScatterND's."""
    *skipped, last = indices
    is_one = last is not None and last.dtype == torch.int64 and statically_known_true(last.numel() == 1)
    if has_tensor_scatter and skipped and is_one and not accumulate and all(each is None for each in skipped):
        shape = [*x.shape[: len(skipped)], *last.shape, *x.shape[len(indices) :]]  # type: ignore[union-attr]
        update = aten.copy.default(x.new_empty(shape), values).reshape(
            *x.shape[: len(skipped)], 1, *x.shape[len(indices) :]
        )
        return as_is(aten.index_put.default, x, [*skipped, last.reshape(1)], update, False)  # type: ignore[union-attr]
    return _write_at(x, indices, values, accumulate=accumulate)


def _write_at(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, *, accumulate: bool) -> Any:
    positions = list(torch.broadcast_tensors(*axis_indices(x, indices)))
    shape = [*positions[0].shape, *x.shape[len(positions) :]]
    values = (
        values
        if same_shape(values.shape, shape) and values.dtype == x.dtype
        else aten.copy.default(x.new_empty(shape), values)
    )
    return as_is(aten.index_put.default, x, positions, values, accumulate)
