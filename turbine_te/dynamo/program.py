"""What every front end yields and every back end reads."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch._subclasses import FakeTensorMode
from torch.export import ExportedProgram
from torch.fx import Graph, Node
from torch.utils._pytree import TreeSpec

from turbine_te.dynamo.regions import CONTROL_FLOW
from turbine_te.dynamo.sizes import SYMBOLIC, Axis, InputSizes
from turbine_te.dynamo.tensors import TensorTable
from turbine_te.runtime.manifest import Argument, LanguageModel

STORED = "stored"  # in a placeholder's meta: the key of the weight or state that it reads


class SizedGraph(Graph):
    """A graph whose arguments may hold symbolic numbers.

    torch warns of them, since it cannot generate Python for such a graph; ours are only ever read by back ends.
    """

    def create_node(self, op: str, target: Any, args: Any = None, kwargs: Any = None, *rest: Any, **named: Any) -> Node:
        node = super().create_node(op, target, (), {}, *rest, **named)
        node.args, node.kwargs = args or (), kwargs or {}
        return node


class Outputs(NamedTuple):
    results: Sequence[Any]  # nodes, symbolic sizes and Python constants
    updates: Sequence[tuple[Node, Node]]  # each mutated placeholder with its new value
    status: Node | None = None  # 0 if every check of values passed, or else 1 + the index of the first that failed

    @property
    def variable(self) -> dict[int, Any]:
        """The results that are computed at run time, by their positions."""
        return {place: each for place, each in enumerate(self.results) if isinstance(each, (Node, *SYMBOLIC))}


class Source(NamedTuple):
    """What a function was read from."""

    program: ExportedProgram
    keys: dict[Any, str]  # of its stored tensors, by their names there
    autocast: torch.dtype | None


@dataclass(eq=False)
class Function:
    """A graph with no mutation. Sizes appear in arguments as `SymInt`s, not as nodes."""

    name: str
    graph: Graph
    input_names: list[str]
    result_spec: TreeSpec
    sizes: InputSizes
    fake_mode: FakeTensorMode
    checks: list[str] = field(default_factory=list)  # the messages that `Outputs.status` refers to
    serves: list[dict[Axis, int]] = field(default_factory=list)  # small sizes, on the general variant's axes
    # The positions of inputs and results that are tensors with no axes in the graph, and numbers to the caller.
    scalar_inputs: frozenset[int] = frozenset()
    scalar_results: frozenset[int] = frozenset()
    source: Source | None = None

    @property
    def inputs(self) -> list[Node]:
        return [node for node in self.graph.find_nodes(op="placeholder") if STORED not in node.meta]

    @property
    def stored(self) -> list[Node]:
        return [node for node in self.graph.find_nodes(op="placeholder") if STORED in node.meta]

    @property
    def outputs(self) -> Outputs:
        return Outputs(*self.graph.output_node().args)  # type: ignore[arg-type]

    @outputs.setter
    def outputs(self, outputs: Outputs) -> None:
        self.graph.output_node().args = tuple(outputs)

    @property
    def control_flow(self) -> list[Any]:
        return sorted(
            node for target in CONTROL_FLOW for node in self.graph.find_nodes(op="call_function", target=target)
        )

    @property
    def with_regions(self) -> list[Function]:
        """Its regions, innermost first, and then itself."""
        return [*(each for node in self.control_flow for region in node.args[0] for each in region.with_regions), self]

    def link_regions(self) -> None:
        """Hands each control flow node the stored tensors that its regions read."""
        for node in self.control_flow:
            read = {each.meta[STORED]: each.meta["val"] for region in node.args[0] for each in region.stored}
            node.update_arg(2, [self.read(*each) for each in read.items()])

    def read(self, key: str, example: Any) -> Node:
        """The placeholder of a stored tensor, added if need be."""
        for node in self.graph.find_nodes(op="placeholder", target=f"{STORED} {key}"):
            return node  # type: ignore[no-any-return]
        with self.graph.inserting_before(None):
            node = self.graph.create_node("placeholder", f"{STORED} {key}", name=STORED)
        node.meta.update({STORED: key, "val": example})
        return node

    def remove_unread(self) -> None:
        self.link_regions()
        for node in self.stored:
            if not node.users:
                self.graph.erase_node(node)

    def copy(self) -> Function:
        graph, copies = SizedGraph(), dict[Node, Node]()
        graph.graph_copy(self.graph, copies)
        graph.node_copy(self.graph.output_node(), copies.__getitem__)
        function = replace(self, graph=graph, checks=list(self.checks))
        for node in function.control_flow:
            node.update_arg(0, tuple(region.copy() for region in node.args[0]))
        return function


@dataclass
class EntryPoint:
    """The first variant is the general one. Others serve sizes of 1 at which the model computes something else."""

    name: str
    arguments: list[Argument]
    variants: list[Function]

    @property
    def cases(self) -> list[tuple[dict[Axis, int], Function]]:
        """Small sizes with the variant that serves them. The first that matches holds, or else the general variant."""
        cases = [(sizes, variant) for variant in self.variants for sizes in variant.serves]
        return sorted(cases, key=lambda case: -len(case[0]))


@dataclass
class Program:
    name: str
    entry_points: list[EntryPoint]
    tensors: TensorTable
    shows_sizes: bool = False  # its MLIR states the ranges and relations of dynamic sizes
    language_model: LanguageModel | None = None
    export_id: str | None = None  # of the parameter file that is written with it

    @property
    def variants(self) -> list[Function]:
        return [function for entry in self.entry_points for function in entry.variants]

    @property
    def functions(self) -> list[Function]:
        """Every graph, each after its regions."""
        return [function for variant in self.variants for function in variant.with_regions]

    def keys_read(self) -> set[str]:
        return {node.meta[STORED] for function in self.functions for node in function.stored}

    def keys_written(self) -> set[str]:
        written = (old for function in self.functions for old, _ in function.outputs.updates)
        return {node.meta[STORED] for node in written if STORED in node.meta}

    def copy(self) -> Program:
        """A copy that a back end may rewrite. The tensors' values are shared."""
        entries = [replace(entry, variants=[each.copy() for each in entry.variants]) for entry in self.entry_points]
        return replace(self, entry_points=entries, tensors=copy.copy(self.tensors))
