"""Reductions, and the norms and softmaxes that are made of them."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions

from turbine_te.backends.iree.lowerings.casts import in_float32
from turbine_te.dynamo.rewrite import Rules
from turbine_te.dynamo.sizes import static

aten = torch.ops.aten
_SUMS = (aten.sum.dim_IntList, aten.mean.dim)


def _reduction(op: Any, x: Tensor, dim: Sequence[int] | None = None, keepdim: bool = False, **options: Any) -> Any:
    """IREE cannot tile a reduction over several axes if one is dynamic, so they are merged first."""
    is_whole = dim is None or (not dim and op is not aten.any.dims)
    axes = sorted(range(x.ndim) if is_whole else {axis % max(x.ndim, 1) for axis in dim or ()})
    if len(axes) < 2 or all(static(x.shape[axis]) is not None for axis in axes):
        return in_float32(op, x, dim, keepdim=keepdim, **options) if op in _SUMS else NotImplemented
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    shape = [*(x.shape[axis] for axis in kept), math.prod(x.shape[axis] for axis in axes)]
    result = op(x.permute(kept + axes).reshape(shape), [-1], **options)
    return result.reshape([1 if axis in axes else size for axis, size in enumerate(x.shape)]) if keepdim else result


RULES: Rules = {
    **get_decompositions([aten._softmax, aten._log_softmax]),
    aten.cumsum.default: partial(in_float32, aten.cumsum.default),
    **{op: partial(_reduction, op) for op in (*_SUMS, aten.amax.default, aten.amin.default, aten.any.dims)},
}
