"""Applies what a user added to the table of decompositions, and marks the ops that they took out of it."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Node
from torch.utils import _pytree as pytree

from turbine_te.dynamo.decompositions import KEPT_WHOLE, Decompositions
from turbine_te.dynamo.nodes import value_of
from turbine_te.dynamo.program import Function
from turbine_te.dynamo.rewrite import Rules, rewrite

Table = dict[OpOverload, Callable[..., Any]]
_KEPT = "kept"


@cache
def default_table() -> Rules:
    """The decompositions of torch's that we use. Our own are not a matter of choice."""
    rules = Decompositions(keep=KEPT_WHOLE)
    return {op: rule for op in rules if (rule := rules.get(op)) and rule.__module__.partition(".")[0] == "torch"}


def additions(table: Rules) -> Table:
    return {op: rule for op, rule in table.items() if default_table().get(op) is not rule}


def apply_table(function: Function, table: Rules, nodes: Iterable[Node]) -> None:
    added, removed = additions(table), default_table().keys() - table.keys()
    for node in list(nodes):
        if node.target in added:
            rewrite(function, node, added[node.target], added)
        elif node.target in removed and not any(map(_may_be_indices, pytree.tree_leaves(value_of(node.args)))):
            node.meta[_KEPT] = True


def is_kept(node: Node) -> bool:
    """Whether the user wants to see the op whole. A back end may still take it apart."""
    return _KEPT in node.meta


def _may_be_indices(value: Any) -> bool:
    """Only the ops that indexing is decomposed to get their bounds checked."""
    return isinstance(value, torch.Tensor) and value.dtype in (torch.int32, torch.int64)
