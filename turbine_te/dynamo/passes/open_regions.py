"""Turns torch's `cond`, `while_loop`, `scan` and `map` into our own control flow, through which only tensors pass."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from turbine_te.dynamo.copy_graph import copy_body
from turbine_te.dynamo.nodes import value_of
from turbine_te.dynamo.passes.apply_autocast import AUTOCAST
from turbine_te.dynamo.program import STORED, Function, Outputs, SizedGraph
from turbine_te.dynamo.regions import branch, loop, scan
from turbine_te.dynamo.rewrite import Recorder, recording
from turbine_te.dynamo.sizes import number_as_tensor

higher_order = torch.ops.higher_order


def open_regions(function: Function, finish: Callable[[Function], None]) -> None:
    """`finish` gets each new region, which is then as a function is when it has just been copied."""
    for node in list(function.graph.nodes):
        args: Any = node.args
        if node.target is higher_order.cond:
            _Opening(function, node, finish, [], [], args[3]).as_branch(args[0], args[1:3])
        elif node.target is higher_order.while_loop:
            _Opening(function, node, finish, args[2], [], args[3]).as_loop(*args[:2])
        elif node.target is higher_order.scan:
            _Opening(function, node, finish, *args[1:4]).as_scan(args[0])
        elif node.target is higher_order.map_impl:
            _Opening(function, node, finish, [], *args[1:3]).as_scan(args[0])


class _Opening:
    def __init__(
        self,
        function: Function,
        node: Node,
        finish: Callable[[Function], None],
        carried: Sequence[Any],
        scanned: Sequence[Node],
        fixed: Sequence[Any],
    ) -> None:
        self._function, self._node, self._finish = function, node, finish
        self._varying, self._fixed = [*carried, *scanned], fixed
        self._counts = 1 + len(carried), len(scanned)

    def as_branch(self, predicate: Any, modules: Sequence[GraphModule]) -> None:
        regions = [self._region(module) for module in modules]
        with recording(self._function, self._node) as recorder:
            holds = _tensor(recorder, predicate).reshape(()).bool()
            self._replace(recorder, branch, regions, holds)

    def as_loop(self, test: GraphModule, body: GraphModule) -> None:
        regions = [first := self._region(test), self._region(body)]
        with recording(first, first.graph.output_node()) as recorder:
            goes_on = recorder.node_of(recorder.values(first.outputs.results[1]).reshape(()).bool())
        first.outputs = Outputs([*first.inputs[: self._counts[0]], goes_on], [])
        with recording(self._function, self._node) as recorder:
            self._replace(recorder, loop, regions, self._counts[0])

    def as_scan(self, body: GraphModule) -> None:
        regions = [self._region(body)]
        with recording(self._function, self._node) as recorder:
            self._replace(recorder, scan, regions, *self._counts)

    def _region(self, module: GraphModule) -> Function:
        parent, graph = self._function, SizedGraph()
        region = replace(parent, graph=graph, input_names=[], checks=[], serves=[], source=None)

        def take(example: Tensor) -> Node:
            region.input_names.append("")
            with graph.inserting_after(region.inputs[-1]) if region.inputs else graph.inserting_before(None):
                node = graph.placeholder(f"input{len(region.input_names)}")
            node.meta["val"] = example
            return node

        status, copies = take(self._example(torch.zeros((), dtype=torch.int32))), dict[Node, Any]()
        placeholders = module.graph.find_nodes(op="placeholder")
        for node in placeholders[: len(self._varying)]:
            copies[node] = take(self._example(node.meta["val"]))
            if not isinstance(node.meta["val"], Tensor):
                copies[node] = graph.call_function(torch.ops.aten.item.default, (copies[node],))
                copies[node].meta["val"] = node.meta["val"]
        for node, operand in zip(placeholders[len(self._varying) :], self._fixed, strict=True):
            if _is_passed(operand):
                copies[node] = take(value_of(operand))
            elif isinstance(value_of(operand), Tensor):  # weights stay recognizable, for the kernels to pack them
                copies[node] = region.read(operand.meta[STORED], value_of(operand))
            else:
                copies[node] = value_of(operand)
        results = pytree.tree_leaves(copy_body(module, graph, copies, self._node.meta.get(AUTOCAST)))
        graph.output(None)
        with recording(region, graph.output_node()) as recorder:
            tensors = [recorder.node_of(_tensor(recorder, each)) for each in results if each is not None]
        region.outputs = Outputs([status, *tensors], [])
        self._finish(region)
        return region

    def _replace(self, recorder: Recorder, target: Any, regions: list[Function], *rest: Any) -> None:
        node, declared = self._node, self._node.meta["val"]
        operands = [*self._varying, *filter(_is_passed, self._fixed)]
        inputs = [torch.zeros((), dtype=torch.int32), *(_tensor(recorder, each) for each in operands)]
        places = [place for place, each in enumerate(declared) if each is not None]
        examples = [self._example(each) for each in (inputs[0], *(declared[place] for place in places))]
        _, *results = recorder.call(target, (tuple(regions), inputs, [], *rest), {}, examples)
        for item in list(node.users):
            if item.args[1] not in places:
                item.replace_all_uses_with(None)  # type: ignore[arg-type]
                recorder.replaced.append(item)
            elif isinstance(item.meta["val"], Tensor):
                recorder.replace(item, results[places.index(item.args[1])])  # type: ignore[arg-type]
            else:
                assert item.target is operator.getitem
                source = recorder.node_of(results[places.index(item.args[1])])  # type: ignore[arg-type]
                item.target, item.args = torch.ops.aten.item.default, (source,)
        recorder.replaced.append(node)

    def _example(self, value: Any) -> Tensor:
        with _disable_current_modes(), self._function.fake_mode:
            tensor = value if isinstance(value, Tensor) else number_as_tensor(value)
            return torch.empty(tensor.shape, dtype=tensor.dtype)


def _is_passed(operand: Any) -> bool:
    return isinstance(value_of(operand), Tensor) and STORED not in operand.meta


def _tensor(recorder: Recorder, item: Any) -> Tensor:
    return recorder.values(item) if isinstance(value_of(item), Tensor) else number_as_tensor(value_of(item))
