"""Counts what an artifact holds, for its manifest."""

from collections import Counter
from collections.abc import Iterable

from torch._ops import OpOverload
from torch.fx import Node

from turbine_te.dynamo.nodes import CHECKS
from turbine_te.dynamo.passes.fold_constants import BITS_OF
from turbine_te.dynamo.program import STORED, Program
from turbine_te.runtime.arrays import dtype_name


def computing_nodes(program: Program) -> list[Node]:
    nodes = (node for function in program.functions for node in function.graph.nodes)
    ops = ((node, node.target) for node in nodes if isinstance(node.target, OpOverload))
    return [node for node, op in ops if not op.is_view and op not in CHECKS]


def count_ops(nodes: Iterable[Node]) -> dict[str, int]:
    return dict(Counter(node.target._opname for node in nodes))  # type: ignore[union-attr]


def embedded_bytes(program: Program) -> dict[str, int]:
    """By type, of the tensors that are neither external nor state."""
    totals, table = Counter[str](), program.tensors
    for key, node in {node.meta[STORED]: node for function in program.functions for node in function.stored}.items():
        if key in table and not table.is_external(key) and not table[key].mutable:
            totals[dtype_name(node.meta.get(BITS_OF) or table[key].value.dtype)] += table[key].value.nbytes
    return dict(totals)
