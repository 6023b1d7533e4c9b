"""Splits a pure graph into a core to compile, and a shell in which torch does what an artifact cannot.

An artifact takes and returns contiguous tensors that share no memory, and draws no random numbers. So the shell makes
the results that are views, keeps each tensor's order of axes in memory, and draws from torch's generator.
"""

import operator
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, Proxy
from torch.fx.node import map_arg
from torch.fx.proxy import GraphAppendingTracer
from torch.utils import _pytree as pytree
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from turbine_te.dynamo.sizes import SYMBOLIC, expression, static
from turbine_te.errors import ExportError
from turbine_te.torch_compile.layouts import inverse, memory_order

aten = torch.ops.aten
# Of a tensor argument, these use only the shape and type.
_DRAWS = (
    *(aten.rand, aten.randn, aten.randint, aten.randperm, aten.rand_like, aten.randn_like, aten.randint_like),
    *(aten.bernoulli.p, aten.uniform, aten.normal_functional, aten.exponential),
)
_READS_MEMORY = (aten.as_strided.default, aten.as_strided_copy.default, aten.as_strided_scatter.default)


@dataclass(frozen=True)
class Core:
    module: GraphModule
    dynamic_axes: list[tuple[int, ...] | None]  # of each input; None for a number
    weights: frozenset[int]  # the inputs that seldom change


def split(
    module: GraphModule, weights: Collection[int], make_runner: Callable[[Core], Callable[..., Any]]
) -> GraphModule:
    """The shell, which takes the place of `module`. `weights` are positions among its inputs."""
    _refuse_unfit(module.graph)
    return _Splitter(module).run(weights, make_runner)


class _Splitter:
    def __init__(self, module: GraphModule) -> None:
        self._module, self._shell, self._core = module, Graph(), Graph()
        self._outer: dict[Node, Any] = {}  # what stands for a node in the shell
        self._inner: dict[Node, Any] = {}  # and in the core
        self._symbols: dict[Any, Proxy] = {}
        self._results: list[Node] = []

    def run(self, weights: Collection[int], make_runner: Callable[[Core], Callable[..., Any]]) -> GraphModule:
        graph = self._module.graph
        placeholders = graph.find_nodes(op="placeholder")
        for node in graph.nodes:
            self._enter_source(node)
        sources = list(self._outer)
        inputs = {self._core.placeholder(node.name): node for node in sources}
        self._copy_into_core(inputs)

        self._call = self._shell.call_function(tuple, ((),))
        self._shell.output(map_arg(graph.output_node().args[0], self._in_shell))
        self._core.output(tuple(self._results))
        self._core.eliminate_dead_code()
        for unused in [each for each in inputs if not each.users]:
            self._core.erase_node(unused)
            del inputs[unused]

        if any(node.op == "call_function" for node in self._core.nodes):
            taken, held = list(inputs.values()), {placeholders[place] for place in weights}
            axes = [_dynamic_axes(_value(node)) for node in taken]
            fixed = frozenset(place for place, node in enumerate(taken) if node in held and axes[place] == ())
            runner = make_runner(Core(GraphModule(self._module, self._core), axes, fixed))
            with self._shell.inserting_before(self._call):
                self._call.args = tuple(_permuted(self._outer[node], memory_order(_value(node))) for node in taken)
            self._call.target = runner.__call__  # type: ignore[operator]
        return GraphModule(self._module, self._shell)

    def _enter_source(self, node: Node) -> None:
        if node.op == "placeholder":
            self._outer[node] = copy = self._shell.placeholder(node.name)
            if isinstance(_value(node), SYMBOLIC):
                self._symbols[expression(_value(node))] = Proxy(copy, GraphAppendingTracer(self._shell))
        elif node.op == "get_attr" and isinstance(operator.attrgetter(str(node.target))(self._module), Tensor):
            node.meta["val"] = operator.attrgetter(str(node.target))(self._module)
            self._outer[node] = self._shell.node_copy(node)
        elif _is_draw(node) and all(map(self._is_known, _numbers_of(node))):
            self._outer[node] = self._shell.node_copy(node, self._stand_in)

    def _stand_in(self, node: Node) -> Any:
        if not isinstance(value := _value(node), Tensor):
            return self._formula(value)
        layout = ([self._formula(size) for size in value.shape], memory_order(value))
        return self._shell.call_function(aten.empty_permuted.default, layout, {"dtype": value.dtype})

    def _is_known(self, number: Any) -> bool:
        return bool(expression(number).free_symbols <= self._symbols.keys())

    def _formula(self, number: Any) -> Any:
        if not isinstance(number, SYMBOLIC):
            return number
        result = sympy_interp(PythonReferenceAnalysis, self._symbols, expression(number))
        return result.node if isinstance(result, Proxy) else result

    def _copy_into_core(self, inputs: dict[Node, Node]) -> None:
        sizes: dict[Any, Node] = {}
        for given, node in inputs.items():
            if isinstance(value := _value(node), Tensor):
                self._inner[node] = tensor = _permuted(given, inverse(memory_order(value)))
                for axis, size in enumerate(value.shape):
                    if static(size) is None and expression(size) not in sizes:
                        sizes[expression(size)] = self._core.call_function(aten.sym_size.int, (tensor, axis))
        for given, node in inputs.items():
            if not isinstance(value := _value(node), Tensor):
                # Export relates a size to a tensor only if it is read from that tensor.
                self._inner[node] = sizes.get(expression(value), given) if isinstance(value, SYMBOLIC) else value
        for node in self._module.graph.nodes:
            if node not in self._inner and node.op != "output":
                self._inner[node] = copy = self._core.node_copy(node, self._inner.__getitem__)
                copy.meta = {}
                if node.target in (aten.view.default, aten._unsafe_view.default):
                    copy.target = aten.reshape.default  # the core's tensors may have other strides

    def _in_shell(self, node: Node) -> Any:
        if node not in self._outer:
            value = _value(node)
            if _is_view(node):
                self._outer[node] = self._shell.node_copy(node, self._in_shell)
            elif isinstance(value, torch.SymInt | int) and self._is_known(value):
                self._outer[node] = self._formula(value)
            else:
                order = memory_order(value)
                result = self._shell.call_function(operator.getitem, (self._call, len(self._results)))
                self._results.append(_permuted(self._inner[node], order))
                self._outer[node] = _permuted(result, inverse(order))
        return self._outer[node]


def _refuse_unfit(graph: Graph) -> None:
    for node in graph.nodes:
        for tensor in (each for each in pytree.tree_leaves(_value(node)) if isinstance(each, Tensor)):
            if not tensor.is_cpu or tensor.layout != torch.strided:
                raise ExportError(f"only dense CPU tensors are compiled, and it has a {tensor.type()}")
        if node.target in _READS_MEMORY:
            source: Any = node.args[0]
            while _is_view(source):
                source = source.args[0]
            if source.op == "placeholder":
                raise ExportError("it reads an input's memory by strides of its own", op=str(node.target))


def _value(node: Node) -> Any:
    return node.meta.get("val")


def _is_draw(node: Node) -> bool:
    is_listed = node.target in _DRAWS or getattr(node.target, "overloadpacket", None) in _DRAWS
    return is_listed and not any(isinstance(_value(each), Tensor) for each in node.args[1:] if isinstance(each, Node))


def _numbers_of(node: Node) -> list[Any]:
    values = map(_value, node.all_input_nodes)
    return [number for value in values for number in (value.shape if isinstance(value, Tensor) else [value])]


def _is_view(node: Any) -> bool:
    return _is_view(node.args[0]) if node.target is operator.getitem else getattr(node.target, "is_view", False)


def _dynamic_axes(value: Any) -> tuple[int, ...] | None:
    if not isinstance(value, Tensor):
        return None
    return tuple(place for place, axis in enumerate(memory_order(value)) if static(value.shape[axis]) is None)


def _permuted(node: Node, order: list[int]) -> Node:
    return node if order == sorted(order) else node.graph.call_function(aten.permute.default, (node, order))
