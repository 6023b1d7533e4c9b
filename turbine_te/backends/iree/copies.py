"""A copy of a tensor that IREE keeps. It drops plain ones, and then may write in place to memory that is shared."""

from collections.abc import Sequence

from iree.compiler import ir
from iree.compiler.dialects import linalg

from turbine_te.backends.iree.scalars import constant, create


def true_copy(value: ir.Value, sizes: Sequence[ir.Value]) -> ir.Value:
    """It selects each element by a flag that the compiler cannot see through, and may fuse with what computes them."""
    kind, unknown = value.type, create("util.optimization_barrier", "i1", constant(1, "i1"))
    maps = [ir.AffineMapAttr.get(ir.AffineMap.get_identity(kind.rank))] * 2
    loops = [ir.Attribute.parse("#linalg.iterator_type<parallel>")] * kind.rank
    op = linalg.GenericOp(
        [kind], [value], [create("tensor.empty", kind, *sizes)], *map(ir.ArrayAttr.get, (maps, loops))
    )
    with ir.InsertionPoint(block := op.regions[0].blocks.append(kind.element_type, kind.element_type)):
        linalg.YieldOp([create("arith.select", kind.element_type, unknown, *block.arguments)])
    return op.result
