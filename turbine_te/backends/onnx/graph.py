"""Turns one pure function into an ONNX model. State is an input, with its first value as the default, and an output."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import onnx_ir as ir
import onnxscript
import sympy
import torch
from onnx_ir.passes import common as passes
from onnxscript import opset19 as op
from torch.fx import Node
from torch.onnx._internal.exporter._building import OpRecorder
from torch.onnx._internal.exporter._tensors import SymbolicTensor

from turbine_te.backends.onnx.assertions import Assertions
from turbine_te.backends.onnx.control_flow import ControlFlow
from turbine_te.backends.onnx.operators import Operators
from turbine_te.backends.onnx.overrides import call_override
from turbine_te.backends.onnx.scalars import Scalars
from turbine_te.backends.onnx.values import Values, onnx_dtype
from turbine_te.backends.scopes import scope
from turbine_te.dynamo.nodes import (
    VALUE_READS,
    ancestors,
    op_name,
    refuse_unsupported,
    sizes_defined_by,
    source_line,
    symbols_read_by,
    value_of,
)
from turbine_te.dynamo.overrides import overridden, override_of
from turbine_te.dynamo.program import STORED, Function
from turbine_te.dynamo.regions import CONTROL_FLOW
from turbine_te.dynamo.sizes import expression
from turbine_te.dynamo.tensors import TensorTable
from turbine_te.errors import ExportError, TurbineError
from turbine_te.ops.iree import TRACE
from turbine_te.runtime.manifest import END_OF_CHECK, NEXT_SUFFIX, SIZE_CHECK, VALUE_CHECK, Variant

aten = torch.ops.aten
_IR_VERSION = 10
_NUMBER_TYPES = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.bool}


class GraphBuilder:
    def __init__(
        self,
        function: Function,
        tensors: TensorTable,
        content: Callable[[str, Any], ir.TensorProtocol],
        opset: int,
        *,
        for_tensorrt: bool,
    ) -> None:
        """`content` gives a stored tensor in a shape."""
        self._function, self._tensors, self._content = function, tensors, content
        self._opset = onnxscript.values.Opset("", opset)
        self._graph = ir.Graph([], [], nodes=[], opset_imports={"": opset}, name=function.name)
        self._values, self._scalars = Values(function.sizes, widen=not for_tensorrt), Scalars()
        self._operators = Operators(self._values, self._scalars, opset, for_tensorrt=for_tensorrt)
        self._initializers: dict[Any, ir.Value] = {}
        self._names = set(function.input_names)
        self._assertions = Assertions(function.graph, self._scalars, self._unique, enabled=not for_tensorrt)

    def build(self, variant: Variant) -> ir.Model:
        """Also notes in `variant` the names that tensors got, and which state can be written in place."""
        function = self._function
        refuse_unsupported(function.with_regions, self._supports)
        self._variant = variant
        recorder: Any = OpRecorder(getattr(onnxscript, f"opset{min(self._opset.version, 23)}"), {})
        with onnxscript.evaluator.default_as(recorder):
            self._add_inputs()
            for requirement in function.sizes.requirements():
                self._assertions.check(self._scalars(requirement.condition), SIZE_CHECK + requirement.message)
            self._constants = SimpleNamespace(made=recorder.constant_farm)
            self._control_flow = ControlFlow(self._values, self._inline, recorder.nodes)
            self._translate_all(function)
            self._add_outputs()
        self._graph.extend(recorder.nodes)
        model = ir.Model(self._graph, ir_version=_IR_VERSION, producer_name="turbine_te")
        for identifier, definition in recorder.functions.items():
            model.functions[identifier] = ir.serde.deserialize_function(definition.to_function_proto())
            model.functions[identifier].opset_imports[""] = self._opset.version
        self._tidy(model)
        return model

    def _supports(self, node: Node) -> bool:
        is_own = node.target in (*VALUE_READS, aten._assert_scalar.default, *CONTROL_FLOW)
        is_own |= node.target is TRACE and node.graph is self._function.graph
        return bool(is_own or override_of(node, "onnx") or self._operators.supports(node))

    def _add_inputs(self) -> None:
        function, sources = self._function, self._scalars.sources
        inputs = [
            self._input(name, node.meta["val"])
            for name, node in zip(function.input_names, function.inputs, strict=True)
        ]
        for node, value in zip(function.inputs, inputs, strict=True):
            if isinstance(node.meta["val"], torch.Tensor):
                self._values.bind(node, value, node.meta["val"].dtype)
        for axis in function.sizes.axes:
            sources[axis.symbol] = partial(_size, inputs[axis.input], axis.axis)
        for symbol, dimension in function.sizes.dimensions.items():
            sources[symbol] = lambda formula=dimension.value: (self._scalars(formula), ir.DataType.INT64)  # type: ignore[misc]
        for node in function.stored:
            key, example = node.meta[STORED], node.meta["val"]
            if self._tensors[key].mutable:
                state = self._initializer(key, example.dtype, example.shape)
                self._graph.inputs.append(state)
                self._values.bind(node, state, example.dtype)
            else:
                self._values.bind_initializer(node, partial(self._initializer, key, example.dtype))

    def _input(self, name: str, example: Any) -> ir.Value:
        value = SymbolicTensor(self._opset, name=name)
        self._graph.inputs.append(self._values.typed(value, *_type_and_shape(example)))
        return value

    def _initializer(self, key: str, dtype: torch.dtype, shape: Sequence[int]) -> ir.Value:
        if (key, *shape) not in self._initializers:
            stored = self._tensors[key]
            name = self._unique(stored.names[0] if stored.names else key)
            value = SymbolicTensor(self._opset, name=name, const_value=self._content(key, shape))
            self._graph.register_initializer(self._values.typed(value, dtype, shape))
            self._initializers[key, *shape] = value
            if stored.mutable or self._tensors.is_external(key):
                self._variant.tensor_names[name] = key
        return self._initializers[key, *shape]

    def _translate_all(self, function: Function) -> None:
        for node in function.graph.nodes:
            if node.op == "call_function" and node.target is not TRACE:
                self._translate(node)

    def _inline(self, region: Function, inputs: Sequence[Any]) -> list[Any]:
        region = region.copy()  # a loop's test is recorded twice, and values are kept by node
        outer, self._assertions = self._assertions, self._assertions.within(region.graph)
        with scope(self._values, self._scalars, self._constants):
            for node, value in zip(region.inputs, inputs, strict=True):
                self._values.bind_result(node, op.Identity(value))
            for node in region.stored:
                self._values.alias(node, self._function.read(node.meta[STORED], None))
            self._translate_all(region)
            results = list(map(self._values.get, region.outputs.results))
        self._assertions = outer
        return results

    def _translate(self, node: Any) -> None:
        try:
            if node.target is aten._assert_scalar.default:
                self._assertions.translate(node)
            elif node.target in VALUE_READS:
                self._read_value(node)
            elif node.target is overridden:
                call_override(node, self._values, self._scalars)
            elif node.target in CONTROL_FLOW:
                self._control_flow.translate(node)
            elif node.target is not operator.getitem or node.args[0].target not in (overridden, *CONTROL_FLOW):
                self._operators.translate(node)
        except TurbineError:
            raise
        except Exception as error:
            cause = str(error.__cause__ or error)[:300]
            raise ExportError(
                f"this op cannot be written as ONNX: {cause}", op=op_name(node), source=source_line(node)
            ) from error
        if node.target is aten.nonzero.default:
            self._check_count(node)
        for symbol, axis in sizes_defined_by(node):
            self._scalars.sources.setdefault(symbol, lambda axis=axis: _size(self._values.get(node), axis))  # type: ignore[misc]

    def _check_count(self, node: Node) -> None:
        """The positions that `nonzero` finds are handed on only once their number has passed its checks."""
        found = self._values.get(node)
        count, dtype = _size(found, 0)
        checked = self._assertions.define([symbol for symbol, _ in sizes_defined_by(node)], count, dtype)
        if checked is not count:
            self._values.bind(node, op.Add(found, op.Sub(checked, count)), torch.int64)

    def _read_value(self, node: Node) -> None:
        dtype = torch.float64 if isinstance(node.meta["val"], torch.SymFloat) else torch.int64
        value = op.Reshape(
            self._values.get(node.args[0], dtype), op.Constant(value=ir.tensor([], dtype=ir.DataType.INT64))
        )
        self._assertions.define(symbols_read_by(node), value, onnx_dtype(dtype))

    def _add_outputs(self) -> None:
        _, updates, status = self._function.outputs
        if status is not None:
            for number, message in enumerate(self._function.checks, start=1):
                failure = op.Constant(value=ir.tensor(number, dtype=ir.DataType.INT32))
                self._assertions.check(op.Not(op.Equal(self._values.get(status), failure)), VALUE_CHECK + message)
        changed = [(old, new) for old, new in updates if new is not old]
        for old, new in changed:
            source = self._values.get(old, old.meta["val"].dtype)
            written = self._output(source.name + NEXT_SUFFIX, new)
            if STORED in old.meta and _is_written_in_place(old, new) and written.producer().inputs[0] is source:
                self._variant.in_place.append(source.name)
        for spec, result in zip(self._variant.outputs, self._function.outputs.variable.values(), strict=True):
            spec.name = self._output(spec.name, result).name
        # ONNX cannot print, so traced tensors are outputs.
        for key, traced in (node.args for node in self._function.graph.nodes if node.target is TRACE):
            self._variant.traces.append([key, [self._output(f"trace {key}", each).name for each in traced]])
        outputs = list(self._graph.outputs)
        self._graph.outputs.clear()
        self._graph.outputs.extend(outputs[len(changed) :] + outputs[: len(changed)])
        if not outputs:  # onnxruntime runs no graph that has none
            self._graph.outputs.append(self._scalars(sympy.true))

    def _output(self, name: str, item: Any) -> Any:
        dtype, shape = _type_and_shape(value_of(item))
        value = (
            self._values.get(item, dtype)
            if isinstance(item, Node)
            else self._scalars(expression(item), onnx_dtype(dtype))
        )
        if value.producer() is None or value.is_graph_output():
            value = self._values.typed(op.Identity(value), dtype, shape)
        value.name = self._unique(name)
        self._graph.outputs.append(value)
        return value

    def _unique(self, name: str) -> str:
        while name in self._names:
            name += "'"
        self._names.add(name)
        return name

    def _tidy(self, model: ir.Model) -> None:
        # The checks' results are unused, so they pose as outputs while dead nodes are removed.
        counts = {graph: len(graph.outputs) for graph in model.graphs()}
        for graph in counts:
            graph.outputs.extend([node.outputs[0] for node in graph if END_OF_CHECK in (node.name or "")])
        steps = (
            passes.IdentityEliminationPass,
            passes.CommonSubexpressionEliminationPass,
            passes.RemoveUnusedNodesPass,
        )
        declared = [(value.type, value.shape) for value in self._graph.outputs]
        for step in (*([passes.InlinePass] if model.functions else []), *steps, passes.NameFixPass):
            step()(model)
        for value, (kind, shape) in zip(self._graph.outputs, declared, strict=True):
            value.type, value.shape = kind, shape  # an output that was merged with an equal value has lost them
        for graph, count in counts.items():
            while len(graph.outputs) > count:
                graph.outputs.pop()
        model.opset_imports.clear()
        model.opset_imports.update({node.domain: node.version or 1 for node in self._graph.all_nodes()})
        model.opset_imports[""] = self._opset.version


def _size(value: Any, axis: int | None) -> tuple[Any, ir.DataType]:
    size = op.Identity(value) if axis is None else op.Squeeze(op.Shape(value, start=axis, end=axis + 1))
    return size, ir.DataType.INT64


def _type_and_shape(example: Any) -> tuple[torch.dtype, Any]:
    return (example.dtype, example.shape) if isinstance(example, torch.Tensor) else (_NUMBER_TYPES[type(example)], ())


def _is_written_in_place(old: Node, new: Node) -> bool:
    """onnxruntime does not know that an input and an output share memory, so all other readers must come first."""
    is_write = new.target in (aten.slice_scatter.default, aten.index_put.default) and new.args[0] is old
    readers = set(old.users) - {new, old.graph.output_node()}
    results: Any = old.graph.output_node().args[0]
    is_view = (aten.reshape.default, aten.unsqueeze.default, aten.permute.default, aten.expand.default)
    return (
        is_write
        and readers <= ancestors([new])
        and old not in results
        and not any(each.target in is_view for each in readers)
    )
