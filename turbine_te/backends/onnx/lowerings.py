"""Rewrites that bring a graph to the ops that the translator spells."""

import math
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from turbine_te.backends.onnx import elementwise, reductions
from turbine_te.backends.rules import pooling, powers, promotion, search, sorting, sums
from turbine_te.dynamo.decompositions import KEPT_WHOLE, Decompositions
from turbine_te.dynamo.indexing import axis_indices
from turbine_te.dynamo.rewrite import as_is
from turbine_te.dynamo.sizes import same_shape

aten = torch.ops.aten
TENSOR_SCATTER_OPSET, ATTENTION_OPSET = 24, 23


@cache
def lowerings(opset: int, *, for_tensorrt: bool) -> Decompositions:
    has_tensor_scatter = opset >= TENSOR_SCATTER_OPSET
    rules: dict[Any, Any] = {
        **{op: partial(_pool, op) for op in pooling.RULES},
        aten.topk.default: partial(
            sorting.top, lambda keys, k, largest: as_is(aten.topk.default, keys, k, -1, largest)[1]
        ),
        aten.index_put.default: partial(_index_put, has_tensor_scatter),
        aten.slice_scatter.default: partial(_slice_scatter, has_tensor_scatter),
    }
    keep = [op for op in KEPT_WHOLE if op is not aten.rms_norm.default or opset >= ATTENTION_OPSET]
    tables = (
        promotion.rules(widen_halves=False),
        powers.RULES,
        search.RULES,
        elementwise.RULES,
        {} if for_tensorrt else sums.RULES,  # TensorRT has no float64
        reductions.RULES,
        rules,
    )
    return Decompositions(*tables, keep=[aten.nonzero.default, *(op for op in keep if op not in rules)])


def _pool(op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    given = dict(zip((argument.name for argument in op._schema.arguments[1:]), args, strict=False)) | kwargs
    is_float32 = x.is_floating_point() and x.dtype != torch.float64
    if not is_float32 or given.get("ceil_mode") or given.get("divisor_override") is not None:
        return pooling.RULES[op](x, *args, **kwargs)
    if "max" not in op.name():
        return NotImplemented
    # onnxruntime's MaxPool skips NaN, and never goes below the least finite number.
    kinds = as_is(op, torch.where(x.isnan(), 2, (x > -math.inf).float()), *args)
    return torch.where(kinds == 1, as_is(op, x, *args), torch.where(kinds == 2, math.nan, -math.inf).to(x.dtype))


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
