"""IREE drops copies and merges equal tensors, and may then write in place to memory that is shared."""

import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from iree.compiler import ir
from iree.compiler.dialects import arith, linalg
from torch.fx import Node

from turbine_te.backends.iree.scalars import constant, create
from turbine_te.dynamo.nodes import ancestors

aten = torch.ops.aten


_WRITES = (aten.slice_scatter, aten.index_put, aten.scatter, aten.scatter_add, aten.scatter_reduce)


def is_write(node: Node) -> bool:
    return getattr(node.target, "overloadpacket", None) in _WRITES


def origin(node: Any) -> Node:
    """The tensor that a chain of partial writes starts from."""
    while is_write(node) or node.target is aten.reshape.default:
        node = node.args[0]
    return node  # type: ignore[no-any-return]


def is_written_in_place(target: Any) -> bool:
    """Whether a write may go to the target's own memory: that of state, of an input, or of the write before."""
    while target.target is aten.reshape.default:
        target = target.args[0]
    return is_write(target) or target.op == "placeholder"


def may_read_its_target(write: Node) -> bool:
    """False only for a slice that is computed from other tensors."""
    return write.target is not aten.slice_scatter.default or origin(write) in ancestors([write.args[1]])  # type: ignore[list-item]


def may_be_shared(old: Node, new: Node, updates: Sequence[tuple[Node, Node]]) -> bool:
    """Whether the new value of state could be other memory. IREE folds no float arithmetic that depends on the old."""
    if origin(new) is old:
        return False
    is_unique = sum(origin(other) is origin(new) for _, other in updates) == 1
    is_computed = origin(new).op != "placeholder" and new.meta["val"].is_floating_point()
    return not (is_unique and is_computed and old in ancestors([new]))


class Copier:
    """Makes copies that IREE keeps apart: each selects its elements by opaque flags of its own."""

    def __init__(self, block: ir.Block) -> None:
        self._block, self._numbers = block, itertools.count(1)

    @cached_property
    def _zero(self) -> ir.Value:
        """One for the function, since IREE runs nothing across a barrier."""
        with ir.InsertionPoint.at_block_begin(self._block):
            return create("util.optimization_barrier", "i32", constant(0, "i32"))

    def __call__(self, value: ir.Value, sizes: Sequence[ir.Value]) -> ir.Value:
        kind, element = value.type, value.type.element_type
        holds, also = (
            arith.cmpi(arith.CmpIPredicate.ne, self._zero, constant(next(self._numbers), "i32")) for _ in range(2)
        )
        maps = [ir.AffineMapAttr.get(ir.AffineMap.get_identity(kind.rank))] * 2
        loops = [ir.Attribute.parse("#linalg.iterator_type<parallel>")] * kind.rank
        empty = create("tensor.empty", kind, *sizes)
        op = linalg.GenericOp([kind], [value], [empty], *map(ir.ArrayAttr.get, (maps, loops)))
        with ir.InsertionPoint(block := op.regions[0].blocks.append(element, element)):
            if isinstance(element, ir.ComplexType):
                other = create("complex.neg", element, block.arguments[0])
            else:
                # No constant, since selecting between two equal ones would be folded.
                numbers = (0, 1) if isinstance(element, ir.IntegerType) else (0.0, 1.0)
                other = create("arith.select", element, also, *(constant(each, str(element)) for each in numbers))
            linalg.YieldOp([create("arith.select", element, holds, block.arguments[0], other)])
        return op.result
