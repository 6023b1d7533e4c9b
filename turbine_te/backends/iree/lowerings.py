"""Rules for the ops that no kernel took, where IREE's torch dialect lacks them or differs from eager."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions

from turbine_te.dynamo.decompositions import Decompositions
from turbine_te.dynamo.sizes import static
from turbine_te.ops.registry import BODIES

aten = torch.ops.aten
_HALVES = (torch.bfloat16, torch.float16)


@cache
def lowerings() -> Decompositions:
    in_float32 = {op: partial(_in_float32, op) for op in _SUMMING}
    from_torch = get_decompositions([aten.native_layer_norm, aten._softmax, aten._log_softmax])
    reductions = {op: partial(_reduction, op) for op in _REDUCTIONS}
    return Decompositions({**BODIES, **from_torch, **in_float32, **reductions, **_RULES})


def _reduction(op: Any, x: Tensor, dim: Sequence[int] | None = None, keepdim: bool = False, **options: Any) -> Any:
    """IREE cannot tile a reduction over several axes if one is dynamic, so they are merged first."""
    axes = sorted(
        {axis % max(x.ndim, 1) for axis in dim} if dim or (dim is not None and op is aten.any.dims) else range(x.ndim)
    )
    if len(axes) < 2 or all(static(x.shape[axis]) is not None for axis in axes):
        return _in_float32(op, x, dim, keepdim=keepdim, **options) if op in _SUMMING else NotImplemented
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    merged = x.permute(kept + axes).reshape(
        *(x.shape[axis] for axis in kept), math.prod(x.shape[axis] for axis in axes)
    )
    result = op(merged, [-1], **options)
    return result.reshape([1 if axis in axes else size for axis, size in enumerate(x.shape)]) if keepdim else result


def _in_float32(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Eager sums half-precision values in float32; IREE would sum them in their own type."""
    dtype = kwargs.get("dtype") or args[0].dtype
    if dtype not in _HALVES:
        return NotImplemented
    widened = [arg.float() if isinstance(arg, Tensor) and arg.is_floating_point() else arg for arg in args]
    return op(*widened, **{name: value for name, value in kwargs.items() if name != "dtype"}).to(dtype)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if x.dtype in _HALVES:
        return _in_float32(aten.linear.default, x, weight, bias)
    matrix = weight.reshape(math.prod(weight.shape[:-1]), weight.shape[-1])
    product = torch.mm(x.reshape(math.prod(x.shape[:-1]), x.shape[-1]), matrix.t())
    product = product.reshape((*x.shape[:-1], *weight.shape[:-1]))
    return product if bias is None else product + bias


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    dtype = torch.promote_types(query.dtype, torch.float32)
    if enable_gqa:
        key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (key, value))
    scores = query.to(dtype) @ key.to(dtype).mT * (1 / torch.sym_sqrt(query.shape[-1]) if scale is None else scale)  # type: ignore[attr-defined]
    if attn_mask is not None:
        scores = scores + (torch.where(attn_mask, 0.0, -math.inf) if attn_mask.dtype == torch.bool else attn_mask)
    if is_causal:
        scores = torch.where(torch.arange(query.shape[-2])[:, None] >= torch.arange(key.shape[-2]), scores, -math.inf)
    return (aten._safe_softmax(scores, -1) @ value.to(dtype)).to(query.dtype)  # type: ignore[no-any-return]


def _addressed_rows(x: Tensor, indices: Sequence[Tensor | None]) -> tuple[Tensor, Tensor, list[int]]:
    """Advanced indexing as a choice of rows: x as a matrix, the row numbers, and the shape of what they select.

    Working on a reshape of x, never on a transpose, lets a write happen in place.
    """
    indexed = [axis for axis, index in enumerate(indices) if index is not None]
    if any(indices[axis].dtype in (torch.bool, torch.uint8) for axis in indexed):  # type: ignore[union-attr]
        raise NotImplementedError("indexing by a mask gives a size that depends on the data; use torch.where")
    rank = indexed[-1] + 1
    whole = [axis for axis in range(rank) if axis not in indexed]
    # The index tensors' axes stay where they are if they are adjacent, and otherwise come first.
    before = whole if rank - indexed[0] == len(indexed) else []
    after = whole[len(before) :]
    index_rank = max(indices[axis].ndim for axis in indexed)  # type: ignore[union-attr]
    rows = torch.zeros((), dtype=torch.int64)
    for axis, index in enumerate(indices[:rank]):
        if index is None:
            later = len(whole) - 1 - whole.index(axis) + (index_rank if axis in before else 0)
            term = torch.arange(x.shape[axis])[(..., *[None] * later)]
        else:
            term = index[(..., *[None] * len(after))]
        rows = rows + term * math.prod(x.shape[axis + 1 : rank])
    matrix = x.reshape(math.prod(x.shape[:rank]), math.prod(x.shape[rank:]))
    return matrix, rows.reshape(rows.numel()), [*rows.shape, *x.shape[rank:]]


def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    matrix, rows, shape = _addressed_rows(x, indices)
    return matrix.index_select(0, rows).reshape(shape)


def _index_put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Any:
    matrix, rows, shape = _addressed_rows(x, indices)
    values = aten.copy.default(x.new_empty(shape), values).reshape(rows.shape[0], matrix.shape[1])
    return aten.index_put.hacked_twin(matrix, [rows], values, accumulate).reshape(x.shape)


_REDUCTIONS = (
    aten.sum.dim_IntList,
    aten.mean.dim,
    aten.var.correction,
    aten.amax.default,
    aten.amin.default,
    aten.any.dims,
)
_SUMMING = (
    aten.mm.default,
    aten.bmm.default,
    aten.convolution.default,
    aten.sum.dim_IntList,
    aten.mean.dim,
    aten.var.correction,
    aten.cumsum.default,
    aten.avg_pool2d.default,
    aten._adaptive_avg_pool2d.default,
)
_RULES: dict[Any, Callable[..., Any]] = {
    aten.linear.default: _linear,
    aten.scaled_dot_product_attention.default: _attention,
    aten.mean.default: lambda x, dtype=None: aten.mean.dim(x, None, dtype=dtype),
    aten.any.default: lambda x: aten.any.dims(x, None),
    aten.max.default: torch.amax,
    aten.min.default: torch.amin,
    aten.index.Tensor: _index,
    aten.index_put.default: _index_put,
    aten.index_put.hacked_twin: lambda *args: NotImplemented,
}
