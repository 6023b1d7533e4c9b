"""States the ranges and relations of dynamic sizes in MLIR, with `torch.bind_symbolic_shape`."""

from collections.abc import Callable, Iterator

import torch
from iree.compiler import ir
from iree.compiler.extras.fx_importer import sympy_expr_to_semi_affine_expr
from torch.fx import Node

from turbine_te.dynamo.program import Function
from turbine_te.dynamo.sizes import expression

_LARGEST = 2**63 - 1


def bound_inputs(function: Function, value_of: Callable[[Node], ir.Value]) -> Iterator[tuple[Node, ir.Value]]:
    """Each dynamic input's stand-in. IREE believes a binding, and on the input itself would drop our checks for it."""
    integer, symbols = ir.IntegerType.get_signless(64), {}
    for symbol, dimension in function.sizes.dimensions.items():
        attributes = {
            "symbol_name": ir.StringAttr.get(dimension.name),
            "min_val": ir.IntegerAttr.get(integer, dimension.lower),
            "max_val": ir.IntegerAttr.get(integer, _LARGEST if dimension.upper is None else dimension.upper),
        }
        symbols[symbol] = ir.Operation.create(
            "torch.symbolic_int", [ir.Type.parse("!torch.int")], [], attributes
        ).result
    for node in function.inputs:
        example = node.meta["val"]
        sizes = [expression(size) for size in example.shape] if isinstance(example, torch.Tensor) else []
        if used := [symbol for symbol in symbols if any(symbol in size.free_symbols for size in sizes)]:
            positions = {str(symbol): ir.AffineSymbolExpr.get(place) for place, symbol in enumerate(used)}
            shape = ir.AffineMap.get(0, len(used), [sympy_expr_to_semi_affine_expr(size, positions) for size in sizes])
            alias = ir.Operation.create("torch.aten.alias", [value_of(node).type], [value_of(node)]).result
            operands = [alias, *(symbols[symbol] for symbol in used)]
            ir.Operation.create(
                "torch.bind_symbolic_shape", [], operands, {"shape_expressions": ir.AffineMapAttr.get(shape)}
            )
            yield node, alias
