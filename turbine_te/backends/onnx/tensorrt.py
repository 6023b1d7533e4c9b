"""FP8 for TensorRT: QuantizeLinear and DequantizeLinear with positive scales and no zero point."""

from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset21 as op
from torch.fx import Node

from turbine_te.dynamo.nodes import arguments, source_line, value_of
from turbine_te.dynamo.program import Function
from turbine_te.dynamo.sizes import static
from turbine_te.errors import ExportError
from turbine_te.ops.blocks import per_axis

_OPS = torch.ops.turbine_te


def quantize(x: ir.Value, scale: ir.Value) -> Any:
    return op.QuantizeLinear(x, scale, axis=0, output_dtype=ir.DataType.FLOAT8E4M3FN)


def dequantize(codes: ir.Value, scale: ir.Value) -> Any:
    return op.DequantizeLinear(codes, scale, axis=0)


def refuse_other_recipes(function: Function) -> None:
    """Activations may have one scale for the tensor, and weights one for the tensor or for each output channel."""
    for node in function.graph.nodes:
        given = arguments(node) if getattr(node.target, "namespace", None) == "turbine_te" else {}
        if node.target is _OPS.scaled_matmul.default:
            fits = _fits(given["x"], given["x_scale"], given["x_block"], per_channel=False)
            fits = fits and _fits(given["weight"], given["weight_scale"], given["weight_block"], per_channel=True)
        elif node.target in (_OPS.quantize.default, _OPS.dequantize.default):
            codes = node if node.target is _OPS.quantize.default else given["codes"]
            fits = _fits(codes, given["scale"], given["block"], per_channel=True)
        else:
            continue
        if not fits:
            raise ExportError(
                "TensorRT takes E4M3 with one scale for each tensor, or weight-only FP8; the model has another recipe",
                source=source_line(node),
                remedy="export turbine_te.quantize(model, turbine_te.recipe.DelayedScaling(), calibrate=batches), "
                "or quantize with Float8CurrentScaling() or Float8WeightOnly()",
            )


def _fits(values: Node, scale: Node | None, block: Any, *, per_channel: bool) -> bool:
    example = value_of(values)
    if scale is None or example.dtype != torch.float8_e4m3fn:
        return scale is None and example.itemsize > 1
    if any(length > 1 for length in block or ()):
        return False
    sizes = [static(size) for size in value_of(scale).shape]
    # An example with one token must not pass for a recipe with one scale.
    by_row = scale.target is _OPS.dynamic_scale.default and any(per_axis(arguments(scale)["block"], example.ndim))
    is_channels = example.ndim == 2 and sizes == [static(example.shape[0]), 1]
    return (set(sizes) <= {1} and not by_row) or (per_channel and is_channels)
