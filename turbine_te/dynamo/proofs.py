"""Proves conditions on sizes that torch cannot."""

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._sympy import functions

from turbine_te.dynamo.sizes import expression


def drop_proven_assertions(program: ExportedProgram) -> bool:
    """Removes the program's assertions on input sizes, and returns whether each holds for all sizes from 1 up."""
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_scalar.default):
        condition = expression(node.args[0].meta["val"])
        if not free_unbacked_symbols(condition):
            if not _always_holds(condition):
                return False
            program.graph.erase_node(node)
    program.graph_module.recompile()
    return True


def _always_holds(condition: sympy.Basic) -> bool:
    shifted = {symbol: sympy.Dummy(integer=True, nonnegative=True) + 1 for symbol in condition.free_symbols}
    plain = condition.replace(functions.Min, sympy.Min).replace(functions.Max, sympy.Max)
    return plain.xreplace(shifted).expand() is sympy.true
