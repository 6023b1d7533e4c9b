"""`te_translation_table`, which teaches `torch.onnx.export` our ops.

That exporter gives each value the type that it has in torch, so codes are cast to FP8 and back between ops.
"""

from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset19 as op

from turbine_te.backends.onnx import fp8
from turbine_te.backends.onnx.attention import attention
from turbine_te.backends.onnx.values import onnx_dtype
from turbine_te.recipe import FP8_DTYPES

_FLOAT, _E4M3 = ir.DataType.FLOAT, ir.DataType.FLOAT8E4M3FN
_FORMATS = {onnx_dtype(dtype): dtype for dtype in FP8_DTYPES}


def _wide(value: Any) -> Any:
    if value is None or value.dtype == _FLOAT:
        return value
    wide = op.Cast(value, to=_FLOAT)
    wide.dtype, wide.shape = _FLOAT, value.shape
    return wide


def _dynamic_scale(x: Any, block: Any, dtype: Any = _E4M3, power_of_two: bool = False, amax_bound: Any = None) -> Any:
    return fp8.dynamic_scale(_wide(x), x.shape, block, _FORMATS[dtype], power_of_two, amax_bound)


def _quantize(x: Any, scale: Any, block: Any = None, dtype: Any = _E4M3) -> Any:
    return op.Cast(fp8.quantize(_wide(x), x.shape, _wide(scale), block, _FORMATS[dtype]), to=dtype)


def _dequantize(codes: Any, scale: Any, block: Any = None, dtype: Any = _FLOAT) -> Any:
    return op.Cast(fp8.dequantize(_wide(codes), codes.shape, _wide(scale), block), to=dtype)


def _scaled_matmul(
    x: Any,
    weight: Any,
    x_scale: Any = None,
    weight_scale: Any = None,
    bias: Any = None,
    x_block: Any = None,
    weight_block: Any = None,
    dtype: Any = _FLOAT,
) -> Any:
    left, right = _dequantize(x, x_scale, x_block), _dequantize(weight, weight_scale, weight_block)
    return op.Cast(fp8.linear(left, right, _wide(bias)), to=dtype)


def _concatenate(tensors: Any, dim: int = 0) -> Any:
    """ONNX cannot concatenate FP8, as a layer with split parameters does."""
    parts = [each for each in tensors if each.shape != (0,)] or tensors
    if parts[0].dtype not in _FORMATS:
        return op.Concat(*parts, axis=dim)
    return op.Cast(op.Concat(*map(_wide, parts), axis=dim), to=parts[0].dtype)


te_translation_table: dict[Any, Any] = {
    torch.ops.turbine_te.dynamic_scale.default: _dynamic_scale,
    torch.ops.turbine_te.quantize.default: _quantize,
    torch.ops.turbine_te.dequantize.default: _dequantize,
    torch.ops.turbine_te.scaled_matmul.default: _scaled_matmul,
    torch.ops.aten.cat.default: _concatenate,
    torch.ops.aten.scaled_dot_product_attention.default: attention,
}
