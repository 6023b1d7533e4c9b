"""IREE drops copies and merges equal tensors, and may then write in place to memory that is shared."""

import itertools
from collections import Counter
from collections.abc import Sequence
from functools import cached_property, reduce
from operator import or_
from typing import Any

import torch
from iree.compiler import ir
from iree.compiler.dialects import arith, linalg
from torch.fx import Node

from turbine_te.backends.iree.kernel_calls.call import overwritten_by
from turbine_te.backends.iree.scalars import constant, create
from turbine_te.dynamo.fusion import unreshaped
from turbine_te.dynamo.program import Function

aten = torch.ops.aten


_WRITES = (aten.slice_scatter, aten.index_put, aten.scatter, aten.scatter_add, aten.scatter_reduce)


def is_write(node: Node) -> bool:
    return getattr(node.target, "overloadpacket", None) in _WRITES


def is_written_in_place(target: Any) -> bool:
    """Whether a write may go to the target's own memory: that of state, of an input, or of the write before."""
    target = unreshaped(target)
    return is_write(target) or target.op == "placeholder"


class Lineage:
    """Where each chain of partial writes starts, and which such starts each node is computed from."""

    def __init__(self, function: Function) -> None:
        nodes = [node for each in function.with_regions for node in each.graph.nodes]
        self._origins: dict[Any, Node] = {}
        for node in nodes:
            before = node.args[0] if is_write(node) or node.target is aten.reshape.default else overwritten_by(node)
            self._origins[node] = node if before is None else self._origins[before]
        targets = (node.args[0] for node in nodes if is_write(node))
        self._overwritten = {unreshaped(each) for each in targets if is_written_in_place(each)}
        updates = function.outputs.updates
        self._updates_from = Counter(self._origins[new] for _, new in updates)
        starts = {*(self._origins[node] for node in nodes if is_write(node)), *(old for old, _ in updates)}
        self._bits = {start: 1 << place for place, start in enumerate(starts)}
        self._sources: dict[Any, int] = {}
        for node in nodes:
            self._sources[node] = reduce(
                or_, map(self._sources.__getitem__, node.all_input_nodes), self._bits.get(node, 0)
            )

    def may_be_overwritten(self, node: Node) -> bool:
        return unreshaped(node) in self._overwritten

    def may_read_its_target(self, write: Node) -> bool:
        """False only for a slice that is computed from other tensors."""
        return write.target is not aten.slice_scatter.default or self._reads(write.args[1], self._origins[write])

    def may_be_shared(self, old: Node, new: Node) -> bool:
        """Whether state's new value could be other memory. IREE folds no float arithmetic that depends on the old."""
        if (origin := self._origins[new]) is old:
            return False
        is_computed = origin.op != "placeholder" and new.meta["val"].is_floating_point()
        return not (self._updates_from[origin] == 1 and is_computed and self._reads(new, old))

    def _reads(self, node: Any, start: Node) -> bool:
        return bool(self._sources[node] & self._bits[start])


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
