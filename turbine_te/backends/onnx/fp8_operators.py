"""Spells our FP8 ops for one runtime or the other."""

from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset19 as op
from torch.fx import Node

from turbine_te.backends.onnx import fp8, tensorrt
from turbine_te.backends.onnx.values import Values, onnx_dtype
from turbine_te.dynamo.nodes import arguments
from turbine_te.dynamo.sizes import static

ours = torch.ops.turbine_te


class Fp8Operators:
    def __init__(self, values: Values, *, for_tensorrt: bool) -> None:
        self._values, self._for_tensorrt = values, for_tensorrt
        self._dequantized: dict[Any, Any] = {}
        self.rules = {
            ours.dynamic_scale.default: self._dynamic_scale,
            ours.quantize.default: self._quantize,
            ours.dequantize.default: self._dequantize,
            ours.scaled_matmul.default: self._scaled_matmul,
        }

    def _dynamic_scale(self, node: Node) -> None:
        given = arguments(node)
        x = given.pop("x")
        self._values.bind_result(node, fp8.dynamic_scale(self._values.get(x, torch.float32), _shape(x), **given))

    def _quantize(self, node: Node) -> None:
        given = arguments(node)
        x, scale = self._values.get(given["x"], torch.float32), self._scale(given["x"], given["scale"], given["block"])
        if self._for_tensorrt:
            self._values.bind_result(node, tensorrt.quantize(x, scale))
        else:
            is_seen = any(user.target is not ours.scaled_matmul.default for user in node.users)
            self._values.bind_result(
                node, fp8.quantize(x, _shape(given["x"]), scale, given["block"], given["dtype"], signed_zero=is_seen)
            )

    def _dequantize(self, node: Node) -> None:
        given = arguments(node)
        self._values.bind_result(
            node,
            op.Identity(self._values_of(given["codes"], given["scale"], given["block"], torch.float32)),
            torch.float32,
        )

    def _scaled_matmul(self, node: Node) -> None:
        given = arguments(node)
        dtype = self._values.computed_in(node.meta["val"].dtype)
        x, weight = (
            self._values_of(given[name], given[f"{name}_scale"], given[f"{name}_block"], dtype)
            for name in ("x", "weight")
        )
        self._values.bind_result(node, fp8.linear(x, weight, given["bias"] and self._values.get(given["bias"], dtype)))

    def _values_of(self, codes: Node, scale: Node | None, block: Any, dtype: torch.dtype) -> Any:
        """What codes stand for; several products may share it."""
        key = (codes, scale, tuple(block or ()), dtype)
        if scale is None:
            return self._values.get(codes, dtype)
        if key not in self._dequantized:
            factor = self._scale(codes, scale, block)
            if self._for_tensorrt:
                values = tensorrt.dequantize(self._values.get(codes), factor)
            else:
                values = fp8.dequantize(self._values.get(codes, torch.float32), _shape(codes), factor, block)
            self._dequantized[key] = values if dtype == torch.float32 else op.Cast(values, to=onnx_dtype(dtype))
        return self._dequantized[key]

    def _scale(self, scaled: Node, scale: Node, block: Any) -> Any:
        """In the shape that its consumer needs. A stored one gets that shape in the file, with no op between."""
        sizes = _shape(scale)
        if self._for_tensorrt:
            shape = [] if set(sizes) <= {1} else sizes[:1]
        else:
            shape = fp8.tiled_scale_shape(_shape(scaled), sizes, block) or sizes
        if shape != sizes and (stored := self._values.stored_as(scale, shape)) is not None:
            return stored
        value = self._values.get(scale, torch.float32)
        if shape != sizes and self._for_tensorrt:
            return op.Reshape(value, op.Constant(value=ir.tensor(shape, dtype=ir.DataType.INT64)))
        return value


def _shape(node: Node) -> list[Any]:
    return [static(size) for size in node.meta["val"].shape]
