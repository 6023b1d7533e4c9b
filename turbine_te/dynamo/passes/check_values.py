"""Restores the checks that torch drops when it learns what a value read from a tensor must equal."""

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import CallMethodKey, free_unbacked_symbols

from turbine_te.dynamo.decompositions import Decompositions
from turbine_te.dynamo.decompositions.tools import check, has_half_precision
from turbine_te.dynamo.nodes import VALUE_READS, value_of
from turbine_te.dynamo.program import Function
from turbine_te.dynamo.rewrite import recording
from turbine_te.dynamo.sizes import expression
from turbine_te.dynamo.unbacked import symbols_defined_by


def check_values(function: Function) -> None:
    """After `torch._check(n == 3)` the graph says 3 wherever it said n, in that check too."""
    known: set[sympy.Symbol] = set()
    _drop_checks_of_layouts(function)
    for node in list(function.graph.nodes):
        number = node.meta.get("val")
        is_read = node.target in VALUE_READS and isinstance(number, torch.SymInt)
        if is_read and known.issuperset(free_unbacked_symbols(expression(number))):
            with recording(function, node, Decompositions()) as recorder:
                wanted = function.sizes.spell(expression(number))
                check(recorder.values(node.args[0]) == number, f"a check in the model failed: a value must be {wanted}")
            function.graph.erase_node(node)
        else:
            known.update(symbols_defined_by(node))
        if node.target in VALUE_READS and has_half_precision(value_of(node.args)):  # host code has no such types
            with recording(function, node) as recorder:
                node.args = (recorder.node_of(recorder.values(node.args[0]).float()),)


def _drop_checks_of_layouts(function: Function) -> None:
    """A view at a data-dependent place gets a symbol for its offset in memory, which artifacts do not have."""
    bindings = [each for node in function.graph.nodes for each in (node.meta.get("unbacked_bindings") or {}).items()]
    offsets = {symbol for symbol, path in bindings if CallMethodKey("storage_offset") in path}
    for node in function.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_scalar.default):
        if expression(node.args[0]).free_symbols & offsets:
            function.graph.erase_node(node)
