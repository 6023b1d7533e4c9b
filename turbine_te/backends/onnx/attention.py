"""Scaled dot-product attention, in which a query that sees no key yields zeros, as in eager."""

import math
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset19 as op
from onnxscript import opset23
from torch import Tensor

from turbine_te.dynamo.sizes import SYMBOLIC, same_shape, static


def attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Any:
    if dropout_p:
        raise NotImplementedError("attention has active dropout: call .eval() on the model")
    if enable_gqa:
        key, value = (_repeat_heads(each, query) for each in (key, value))
    if scale is None:
        scale = op.Reciprocal(op.Sqrt(op.CastLike(op.Shape(query, start=-1), query)))
    rank = len(key.shape)
    scores = op.MatMul(query, op.Transpose(key, perm=[*range(rank - 2), rank - 1, rank - 2]))
    scores = op.Mul(scores, op.CastLike(scale, query))
    if is_causal:
        ones = op.Expand(op.Constant(value=ir.tensor(True)), op.Shape(scores, start=-2))
        is_past, hidden = op.Trilu(ones, upper=0), _number(-math.inf, query)
        attn_mask = is_past if attn_mask is None else op.Where(is_past, _bias(attn_mask, query), hidden)
        attn_mask.dtype = ir.DataType.BOOL if attn_mask is is_past else query.dtype
    if attn_mask is None:
        return op.MatMul(op.Softmax(scores, axis=-1), value)
    bias, sees_any = _prepare_mask(attn_mask, query)
    return op.Mul(op.MatMul(op.Softmax(op.Add(scores, bias), axis=-1), value), sees_any)


def can_fuse(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any, is_causal: bool, scale: Any, **options: Any
) -> bool:
    """Whether onnxruntime's kernel takes these examples."""
    if not query.ndim == key.ndim == value.ndim == 4 or query.dtype == torch.float64:
        return False
    shared = 1 if options["enable_gqa"] or static(key.shape[1]) == 1 else 2
    fits = same_shape(query.shape[:shared], key.shape[:shared]) and same_shape(key.shape[:2], value.shape[:2])
    is_positive = scale is None or (not isinstance(scale, SYMBOLIC) and scale > 0)
    return fits and is_positive and (attn_mask is None or not is_causal)


def fused_attention(query: Any, key: Any, value: Any, mask: Any, is_causal: bool, scale: float | None) -> Any:
    """ONNX's own operator, for four axes and a mask that has every query and key."""
    if mask is None:
        return opset23.Attention(query, key, value, is_causal=int(is_causal), scale=scale)[0]
    bias, sees_any = _prepare_mask(mask, query)
    return op.Mul(opset23.Attention(query, key, value, bias, scale=scale)[0], sees_any)


def _bias(mask: Any, like: Any) -> Any:
    if mask.dtype != ir.DataType.BOOL:
        return op.Cast(mask, to=like.dtype)
    return op.Where(mask, _number(0.0, like), _number(-math.inf, like))


def _number(value: float, like: Any) -> Any:
    return op.Constant(value=ir.tensor(value, dtype=like.dtype))


def _prepare_mask(mask: Any, like: Any) -> tuple[Any, Any]:
    """What to add to the scores, which is zero in a row that hides all; and 1 for each row that sees a key, else 0."""
    bias, zero, hidden = _bias(mask, like), _number(0.0, like), _number(-math.inf, like)
    is_blind = op.Equal(op.ReduceMax(bias, [-1], keepdims=1), hidden)
    return op.Where(is_blind, zero, bias), op.Cast(op.Not(is_blind), to=like.dtype)


def _repeat_heads(x: Any, query: Any) -> Any:
    heads, own = (op.Squeeze(op.Shape(each, start=-3, end=-2)) for each in (query, x))
    repeated = op.Gather(x, op.Div(op.Range(0, heads, 1), op.Div(heads, own)), axis=-3)
    repeated.shape = ir.Shape([None] * len(x.shape))
    return repeated
