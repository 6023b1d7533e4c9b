"""Spells each op of a graph: a few by our own rules, and the rest by the library."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset19 as op
from onnxscript.onnx_opset import opset24
from torch.fx import Node

from turbine_te.backends.onnx import attention, fp8
from turbine_te.backends.onnx.fp8_operators import Fp8Operators
from turbine_te.backends.onnx.library import Library
from turbine_te.backends.onnx.lowerings import ATTENTION_OPSET
from turbine_te.backends.onnx.scalars import Scalars
from turbine_te.backends.onnx.values import Values, onnx_dtype
from turbine_te.dynamo.nodes import arguments, value_of
from turbine_te.dynamo.passes.split_complex import is_complex
from turbine_te.dynamo.sizes import SYMBOLIC, expression, same_shape, static
from turbine_te.recipe import FP8_DTYPES

aten = torch.ops.aten


class Operators:
    def __init__(self, values: Values, scalars: Scalars, opset: int, *, for_tensorrt: bool) -> None:
        self._values, self._scalars, self._opset, self._for_tensorrt = values, scalars, opset, for_tensorrt
        self._library = Library(values, scalars, opset)
        self._rules: dict[Any, Callable[[Node], None]] = {
            aten._to_copy.default: self._convert,
            aten.full.default: self._full,
            aten.reshape.default: self._reshape,
            aten.linear.default: self._linear,
            aten.scaled_dot_product_attention.default: self._attention,
            aten.slice_scatter.default: self._slice_scatter,
            aten.index_put.default: self._index_put,
            aten.div.Tensor_mode: self._truncated_quotient,
            aten.grid_sampler_2d.default: self._grid_sample,
            **Fp8Operators(values, for_tensorrt=for_tensorrt).rules,
        }

    def supports(self, node: Node) -> bool:
        is_real = not any(map(is_complex, (node, *node.all_input_nodes)))
        return is_real and (node.target in self._rules or self._library.supports(node))

    def translate(self, node: Node) -> None:
        self._rules.get(node.target, self._library.translate)(node)

    def _convert(self, node: Node) -> None:
        dtype, source = node.meta["val"].dtype, node.args[0]
        # Going through the narrow type is what rounds. Only E4M3 saturates in torch.
        options = {"saturate": int(dtype == torch.float8_e4m3fn)} if dtype in FP8_DTYPES else {}
        wide = self._values.get(source, self._values.first_type(source))
        if dtype == torch.float8_e5m2:  # onnxruntime makes NaN of the first value that should overflow
            wide = self._values.get(source, torch.float32)
            wide = op.Mul(wide, op.Where(op.Less(op.Abs(wide), 61440.0), op.Constant(value_float=1.0), math.inf))
        self._values.bind_result(node, op.Cast(wide, to=onnx_dtype(dtype), **options), dtype)

    def _full(self, node: Node) -> None:
        """The library takes the value through float32."""
        example, value = node.meta["val"], arguments(node)["fill_value"]
        dtype = self._values.computed_in(example.dtype)
        if isinstance(value, SYMBOLIC):
            scalar = self._scalars(expression(value), onnx_dtype(dtype))
        else:
            scalar = op.Constant(value=ir.tensor(torch.full((), value, dtype=example.dtype).to(dtype)))
        self._values.bind_result(node, op.Expand(scalar, self._vector(example.shape)) if example.ndim else scalar)

    def _reshape(self, node: Node) -> None:
        dtype, before, after = (
            self._values.moved_type(node.args[0]),
            value_of(node.args[0]).shape,
            node.meta["val"].shape,
        )
        source, sizes = self._values.get(node.args[0], dtype), [static(size) for size in after]
        # A constant shape lets onnxruntime infer and fuse: 0 copies a size, and -1 takes what is left.
        spelled = [
            size if size is not None else 0 if same_shape(before[axis : axis + 1], after[axis : axis + 1]) else -1
            for axis, size in enumerate(sizes)
        ]
        if 0 not in sizes and spelled.count(-1) <= (0 if 0 in spelled else 1):
            self._values.bind_result(
                node, op.Reshape(source, op.Constant(value=ir.tensor(spelled, dtype=ir.DataType.INT64))), dtype
            )
        else:
            self._values.bind_result(node, op.Reshape(source, self._vector(after), allowzero=1), dtype)

    def _linear(self, node: Node) -> None:
        given = self._tensors(node)
        self._values.bind_result(node, fp8.linear(given["input"], given["weight"], given["bias"]))

    def _attention(self, node: Node) -> None:
        given, examples = self._tensors(node), value_of(arguments(node))
        query, key, mask = (examples[name] for name in ("query", "key", "attn_mask"))
        if self._opset < ATTENTION_OPSET or self._for_tensorrt or not attention.can_fuse(**examples):
            self._values.bind_result(node, attention.attention(**given))
            return
        if mask is not None and not same_shape(mask.shape[-2:], (query.shape[2], key.shape[2])):
            expanded = op.Expand(given["attn_mask"], self._vector((query.shape[2], key.shape[2])))
            expanded.dtype, given["attn_mask"] = given["attn_mask"].dtype, expanded
        operands = (given[name] for name in ("query", "key", "value", "attn_mask", "is_causal", "scale"))
        self._values.bind_result(node, attention.fused_attention(*operands))

    def _truncated_quotient(self, node: Node) -> None:
        if node.meta["val"].is_floating_point():
            self._library.translate(node)
        else:  # the library goes through float32
            self._values.bind_result(node, op.Div(*map(self._values.get, node.args)))

    def _grid_sample(self, node: Node) -> None:
        x, grid, mode, padding, align_corners = self._tensors(node).values()
        modes = ("linear", "nearest", "cubic") if self._opset >= 20 else ("bilinear", "nearest", "bicubic")
        settings = {"mode": modes[mode], "padding_mode": ("zeros", "border", "reflection")[padding]}
        self._values.bind_result(node, op.GridSample(x, grid, align_corners=int(align_corners), **settings))

    def _slice_scatter(self, node: Node) -> None:
        given, shape = arguments(node), node.meta["val"].shape
        axis = given["dim"] % len(shape)
        size, length, start = (
            self._vector([each])
            for each in (
                shape[axis],
                value_of(given["src"]).shape[axis],
                0 if given["start"] is None else given["start"],
            )
        )
        zero = self._vector([0])
        start = op.Where(op.Less(start, zero), op.Add(start, size), start)
        self._write_run(node, given["src"], op.Max(op.Min(start, op.Sub(size, length)), zero), axis)

    def _index_put(self, node: Node) -> None:
        given = arguments(node)
        *skipped, last = given["indices"]
        if None in skipped:
            self._write_run(node, given["values"], self._values.get(last), len(skipped))
            return
        dtype = None if given["accumulate"] else self._values.moved_type(node.args[0])
        positions = op.Concat(
            *(op.Unsqueeze(self._values.get(each, torch.int64), [-1]) for each in given["indices"]), axis=-1
        )
        target, values = (self._values.get(given[name], dtype) for name in ("self", "values"))
        self._values.bind_result(
            node, op.ScatterND(target, positions, values, reduction="add" if given["accumulate"] else "none"), dtype
        )

    def _write_run(self, node: Node, update: Node, start: Any, axis: int) -> None:
        dtype = self._values.moved_type(node.args[0])
        starts = op.Expand(start, self._vector(node.meta["val"].shape[:1]))
        target, values = (self._values.get(each, dtype) for each in (node.args[0], update))
        self._values.bind_result(node, opset24.TensorScatter(target, values, starts, axis=axis), dtype)

    def _tensors(self, node: Node) -> dict[str, Any]:
        def convert(item: Any) -> Any:
            if isinstance(item, Node):
                return self._values.get(item)
            return self._scalars(expression(item)) if isinstance(item, SYMBOLIC) else item

        return {name: convert(item) for name, item in arguments(node).items()}

    def _vector(self, sizes: Sequence[Any]) -> Any:
        parts = [
            op.Constant(value_ints=[known])
            if (known := static(size)) is not None
            else op.Unsqueeze(self._scalars(expression(size)), [0])
            for size in sizes
        ]
        return op.Concat(*parts, axis=0) if len(parts) > 1 else parts[0]
