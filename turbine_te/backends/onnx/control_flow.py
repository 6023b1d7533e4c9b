"""Control flow, as ONNX's `If`, `Loop` and `Scan`."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset19 as op
from torch import Tensor
from torch.onnx._internal.exporter._tensors import SymbolicTensor

from turbine_te.backends.onnx.values import Values
from turbine_te.dynamo import regions as nodes
from turbine_te.dynamo.nodes import value_of
from turbine_te.dynamo.program import Function

_TRUTH, _COUNTER = (torch.empty((), dtype=dtype, device="meta") for dtype in (torch.bool, torch.int64))


@dataclass
class ControlFlow:
    """Tensors pass in and out of regions in the types that they are computed in."""

    values: Values
    inline: Callable[[Function, Sequence[Any]], list[Any]]  # records a region's nodes
    recorded: list[ir.Node]  # the nodes so far
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    def translate(self, node: Any) -> None:
        regions, inputs, _, *rest = node.args
        method = {nodes.branch: self._branch, nodes.loop: self._loop, nodes.scan: self._scan}[node.target]
        name, operands, attributes = method(regions, list(map(self.values.get, inputs)), *rest)  # type: ignore[operator]
        results = [SymbolicTensor(op) for _ in node.meta["val"]]
        self.recorded.append(ir.node(name, operands, attributes, outputs=results))
        for item in node.users:
            self.values.bind_result(item, results[item.args[1]])

    def _branch(self, regions: Any, inputs: list[Any], predicate: Any) -> Any:
        graphs = [self._graph([], lambda _, each=each: self.inline(each, inputs), _results(each)) for each in regions]  # type: ignore[misc]
        return "If", [self.values.get(predicate)], dict(zip(("then_branch", "else_branch"), graphs, strict=True))

    def _loop(self, regions: Any, inputs: list[Any], carried: int) -> Any:
        test, body = regions

        def tested(state: list[Any]) -> list[Any]:
            *new, goes_on = self.inline(test, [*state, *inputs[carried:]])
            return [goes_on, *new]

        def step(arguments: list[Any]) -> list[Any]:
            return tested(self.inline(body, [*arguments[2:], *inputs[carried:]]))

        examples = [_TRUTH, *value_of(body.inputs[:carried])]
        return "Loop", [None, *tested(inputs[:carried])], {"body": self._graph([_COUNTER, *examples], step, examples)}

    def _scan(self, regions: Any, inputs: list[Any], carried: int, scanned: int) -> Any:
        (body,), end = regions, carried + scanned
        graph = self._graph(
            value_of(body.inputs[:end]), lambda own: self.inline(body, own + inputs[end:]), _results(body)
        )
        return "Scan", inputs[:end], {"body": graph, "num_scan_inputs": scanned}

    def _graph(
        self, taken: Sequence[Tensor], build: Callable[[list[Any]], list[Any]], given: Sequence[Tensor]
    ) -> ir.Graph:
        start, inputs = len(self.recorded), [self._typed(SymbolicTensor(op), each) for each in taken]
        # A graph's outputs must be its own, and different from each other.
        outputs = [self._typed(op.Identity(value), each) for value, each in zip(build(inputs), given, strict=True)]
        own = self.recorded[start:]
        del self.recorded[start:]
        # Each graph would number its values from 0, and hide those of the graphs around it.
        for value in (*inputs, *(value for node in own for value in node.outputs)):
            value.name = f"region_value{next(self._numbers)}"
        return ir.Graph(inputs, outputs, nodes=own, name="region")

    def _typed(self, value: Any, example: Tensor) -> Any:
        return self.values.typed(value, self.values.computed_in(example.dtype), example.shape)


def _results(region: Function) -> Any:
    return value_of(region.outputs.results)
