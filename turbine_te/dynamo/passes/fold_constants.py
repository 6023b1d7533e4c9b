"""Takes work on weights, such as a change of layout, out of the functions that run on every call.

With embedded weights it is done now. With external ones it goes to a function that runs once, at load.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch._subclasses import FakeTensorMode
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg
from torch.utils import _pytree as pytree

from turbine_te.dynamo.nodes import argument_key, remove_dead_nodes
from turbine_te.dynamo.program import STORED, Function, Outputs, Program, SizedGraph
from turbine_te.dynamo.sizes import SYMBOLIC, InputSizes

FOLD = "fold"  # in a node's meta: compute it ahead of time if it is constant
BITS_OF = "bits of"  # in a folded tensor's meta: the type that its bits stand for, if that is not its own


class Folded(NamedTuple):
    prepare: Function  # to run at load
    prepared: list[str]  # the keys under which other functions read its results
    sources: set[str]  # the stored tensors that went into what was computed now


def fold_constants(program: Program, *, at_load: bool = True) -> Folded:
    """Without `at_load`, external weights are folded now too."""
    folder = _Folder(program, at_load)
    for function in program.functions:
        folder.fold(function)
    folder.prepare.graph.output(None)
    folder.prepare.outputs = Outputs(list(folder.prepared.values()), [])
    return Folded(folder.prepare, list(folder.prepared), folder.sources)


class _Folder:
    def __init__(self, program: Program, at_load: bool) -> None:
        self.tensors, self._at_load = program.tensors, at_load
        self.sources: set[str] = set()
        no_sizes = InputSizes([], {}, None)
        self.prepare = Function(
            "turbine_te$prepare", SizedGraph(), [], pytree.tree_structure(None), no_sizes, FakeTensorMode()
        )
        self.prepared: dict[str, Node] = {}
        self._keys: dict[Hashable, str] = {}

    def fold(self, function: Function) -> None:
        # A constant node is identified by how it is computed, so that functions share what they fold.
        recipes: dict[Node, Hashable] = {}
        external: set[Node] = set()
        for node in function.graph.nodes:
            if STORED in node.meta and not self.tensors[node.meta[STORED]].mutable:
                recipes[node] = node.meta[STORED]
                external.update([node] if self.tensors.is_external(node.meta[STORED]) else [])
            elif node.op == "call_function" and is_static(node) and recipes.keys() >= set(node.all_input_nodes):
                recipes[node] = (node.target, argument_key((node.args, node.kwargs), recipes.__getitem__))
                external.update([node] if external.intersection(node.all_input_nodes) else [])

        replacements = {}
        for node, recipe in recipes.items():
            if node.meta.get(FOLD) and node.op == "call_function":
                if recipe not in self._keys:
                    self._keys[recipe] = key = f"folded#{len(self._keys)}"
                    if node in external and self._at_load:
                        self.prepared[key] = self._defer(node, {})
                    else:
                        self.tensors.put(key, self._evaluate(node, {}).contiguous())
                replacements[node] = self._keys[recipe]
        for node, key in replacements.items():
            node.replace_all_uses_with(stored := function.read(key, node.meta["val"]))
            stored.meta[BITS_OF] = _bits_of(node)
        remove_dead_nodes(function.graph)
        function.remove_unread()

    def _evaluate(self, node: Node, values: dict[Node, Any]) -> Any:
        if STORED in node.meta:
            self.sources.add(node.meta[STORED])
            return self.tensors[node.meta[STORED]].content()
        if node not in values:
            args, kwargs = map_arg((node.args, node.kwargs), lambda operand: self._evaluate(operand, values))
            values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        return values[node]

    def _defer(self, node: Node, copies: dict[Node, Node]) -> Node:
        if STORED in node.meta:
            return self.prepare.read(node.meta[STORED], self._own_example(node))
        if node not in copies:
            copies[node] = self.prepare.graph.node_copy(node, lambda operand: self._defer(operand, copies))
            copies[node].meta["val"] = self._own_example(node)
        return copies[node]

    def _own_example(self, node: Node) -> Any:
        """Examples of different traces cannot be mixed."""
        with self.prepare.fake_mode:
            return pytree.tree_map_only(
                torch.Tensor, lambda each: torch.empty(each.shape, dtype=each.dtype), node.meta["val"]
            )


def _bits_of(node: Node) -> torch.dtype | None:
    for source in node.all_input_nodes[:1]:
        dtype = getattr(source.meta["val"], "dtype", None)
        if node.target is torch.ops.aten.view.dtype:
            return dtype
        if dtype == getattr(node.meta["val"], "dtype", None):
            return _bits_of(source)
    return None


def is_static(node: Node) -> bool:
    symbolic: list[bool] = []
    map_aggregate((node.args, node.kwargs), lambda item: symbolic.append(isinstance(item, SYMBOLIC)))
    is_torch_op = isinstance(node.target, torch._ops.OpOverload)
    return (is_torch_op or node.target.__name__ == "getitem") and not any(symbolic)  # type: ignore[union-attr]
