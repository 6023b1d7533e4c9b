"""Stores a tensor of dynamic size that holds one value before it is reduced. IREE would put all of it on the stack."""

import operator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from turbine_te.backends.iree.lowerings.routines import stored
from turbine_te.backends.rules.primitives import ELEMENTWISE
from turbine_te.dynamo.decompositions.tools import recorder
from turbine_te.dynamo.rewrite import Rules
from turbine_te.dynamo.sizes import static

aten = torch.ops.aten
_KEEP_UNIFORM = ELEMENTWISE | {aten.full, aten._to_copy, aten.expand, aten.permute, aten.reshape, aten.unsqueeze}
_REDUCTIONS = (
    *(aten.sum.dim_IntList, aten.mean.dim, aten.amax.default, aten.amin.default, aten.any.dims),
    *(aten.mm.default, aten.bmm.default),
)


def _of_stored(op: Any, *args: Any, **kwargs: Any) -> Any:
    is_dynamic = [isinstance(each, Tensor) and None in map(static, each.shape) for each in args]
    operands = [
        stored(each) if dynamic and _is_uniform(recorder().node_of(each)) else each
        for each, dynamic in zip(args, is_dynamic, strict=True)
    ]
    return NotImplemented if all(map(operator.is_, operands, args)) else op(*operands, **kwargs)


def _is_uniform(node: Node) -> bool:
    """Whether it is computed element by element from nothing but filled tensors."""
    seen, pending = set(), [node]
    while pending:
        if (node := pending.pop()) not in seen:
            if getattr(node.target, "overloadpacket", None) not in _KEEP_UNIFORM:
                return False
            seen.add(node)
            pending += node.all_input_nodes
    return True


RULES: Rules = {op: partial(_of_stored, op) for op in _REDUCTIONS}
