"""Spells torch's ops with onnxscript's library of them, and supplies the type promotion that it leaves out."""

import operator
from collections.abc import Sequence
from functools import cache
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset19 as op
from torch.fx import Node
from torch.fx.node import map_aggregate
from torch.onnx._internal.exporter._registration import ONNXRegistry

from turbine_te.backends.onnx.scalars import Scalars
from turbine_te.backends.onnx.values import Values, onnx_dtype
from turbine_te.backends.rules.primitives import LOGICAL, is_primitive
from turbine_te.dynamo.logs import quietly
from turbine_te.dynamo.nodes import value_of
from turbine_te.dynamo.sizes import SYMBOLIC, expression, static

aten = torch.ops.aten
# They only move values, so a narrow tensor, such as a cache or an embedding table, need not be widened whole.
_MOVES = (aten.embedding, aten.index_select, aten.select, aten.slice, aten.reshape, aten.permute, aten.unsqueeze)
# The library takes both their operands for tensors.
_BINARY = (
    *(aten.add, aten.sub, aten.mul, aten.div, aten.pow, aten.remainder, aten.fmod),
    *(aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge),
    *(aten.bitwise_and, aten.bitwise_or, aten.bitwise_xor),
)
_SINGLE_ONLY = (
    *(aten.acos, aten.acosh, aten.asin, aten.asinh, aten.atan, aten.tan),
    *(aten.erf, aten.gelu),
)


@cache
def _registry(opset: int) -> ONNXRegistry:
    with quietly():  # it warns if torchvision is not installed
        return ONNXRegistry.from_torchlib(opset)


class Library:
    def __init__(self, values: Values, scalars: Scalars, opset: int) -> None:
        self._values, self._scalars, self._registry = values, scalars, _registry(opset)
        self._results: dict[Any, Any] = {}

    def supports(self, node: Node) -> bool:
        target: Any = node.target
        return target is operator.getitem or (
            is_primitive(node, for_onnx=True) and self._registry.is_registered(target)
        )

    def translate(self, node: Node) -> None:
        if node.target is operator.getitem:
            self._item(node, *node.args)
            return
        result, packet = node.meta.get("val"), _packet(node)
        if packet in _SINGLE_ONLY and result.dtype == torch.float64:  # type: ignore[union-attr]
            raise NotImplementedError("onnxruntime cannot compute it in float64; convert the operand to float32")
        moved = self._values.moved_type(node.args[0]) if packet in _MOVES else None
        common = self._common_type(node)

        def convert(item: Any) -> Any:
            if isinstance(item, Node):
                if moved is not None and item is node.args[0]:
                    return self._values.get(item, moved)
                is_condition = packet is aten.where and item is node.args[0]
                return self._values.get(item, None if is_condition else common)
            if isinstance(item, SYMBOLIC):
                known = static(item) if isinstance(item, torch.SymInt) else None
                wanted = None if common is None else onnx_dtype(common)
                return known if known is not None else self._scalars(expression(item), wanted)
            if isinstance(item, torch.dtype):
                return onnx_dtype(self._values.computed_in(item))
            return str(item) if isinstance(item, torch.device | torch.layout | torch.memory_format) else item

        args = [list(each) if isinstance(each, list | tuple) else each for each in map_aggregate(node.args, convert)]
        if common is not None and packet in _BINARY:
            args[:2] = [self._constant(each, common) if isinstance(each, int | float) else each for each in args[:2]]
        kwargs = map_aggregate(node.kwargs, convert)
        options = {name: -1 if name == "dtype" and value is None else value for name, value in kwargs.items()}
        outputs = self._function(node)(*args, **options)
        if isinstance(result, tuple | list):
            self._results[node] = outputs
        else:
            self._values.bind_result(node, outputs, moved)

    def _function(self, node: Node) -> Any:
        target: Any = node.target
        if (packet := _packet(node)) in _BINARY and "rounding_mode" not in node.kwargs:
            target = aten.pow.Tensor_Tensor if packet is aten.pow else packet.Tensor
        return next(each for each in self._registry.get_decomps(target) if not each.is_complex).onnx_function

    def _constant(self, number: float, dtype: torch.dtype) -> Any:
        value = torch.tensor(number, dtype=torch.float64 if isinstance(number, float) else None).to(dtype)
        return self._values.typed(op.Constant(value=ir.tensor(value)), dtype, ())

    def _item(self, node: Node, source: Any, index: Any) -> None:
        outputs = self._results[source]
        item = outputs[index] if isinstance(outputs, Sequence) else op.SequenceAt(outputs, index)
        self._values.bind_result(node, item)

    def _common_type(self, node: Node) -> torch.dtype | None:
        """The type that torch promotes an elementwise op's operands to; ONNX promotes nothing."""
        packet, result = _packet(node), node.meta.get("val")
        if packet in LOGICAL:
            return torch.bool
        if not isinstance(result, torch.Tensor):
            return None
        if packet in (aten.cat, aten.sum, aten.cumsum, aten.prod, aten.mean):
            return self._values.computed_in(result.dtype)
        if torch.Tag.pointwise not in getattr(node.target, "tags", ()):
            return None
        if result.dtype != torch.bool or packet is aten.where:
            return self._values.computed_in(result.dtype)
        operands = [value_of(each) for each in node.args[:2]]
        operands = [each.node.pytype(0) if isinstance(each, SYMBOLIC) else each for each in operands]
        return self._values.computed_in(torch.result_type(operands[0], operands[-1]))


def _packet(node: Node) -> Any:
    return getattr(node.target, "overloadpacket", None)
