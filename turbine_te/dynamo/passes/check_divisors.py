"""Makes dividing integers by zero an error, as in eager. Left to the CPU, it would end the process."""

import torch
from torch.fx import Node

from turbine_te.dynamo.decompositions import Decompositions
from turbine_te.dynamo.decompositions.tools import IN_RANGE, check
from turbine_te.dynamo.program import Function
from turbine_te.dynamo.rewrite import recording

aten = torch.ops.aten
_DIVISIONS = (aten.div, aten.remainder, aten.fmod)


def check_divisors(function: Function) -> None:
    for node in list(function.graph.nodes):
        is_division = getattr(node.target, "overloadpacket", None) in _DIVISIONS and not node.meta.get(IN_RANGE)
        if is_division and not node.meta["val"].is_floating_point() and isinstance(node.args[1], Node):
            with recording(function, node, Decompositions()) as recorder:
                divisor = recorder.values(node.args[1])
                check(divisor != 0, "an integer is divided by zero")
                node.update_arg(1, recorder.node_of(divisor + (divisor == 0)))
