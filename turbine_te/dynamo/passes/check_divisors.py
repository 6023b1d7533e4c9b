"""Makes dividing integers by zero an error, as in eager. Left to the CPU, it would end the process."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from turbine_te.dynamo.decompositions import Decompositions
from turbine_te.dynamo.decompositions.tools import IN_RANGE, check
from turbine_te.dynamo.program import Function
from turbine_te.dynamo.rewrite import rewrite

aten = torch.ops.aten
_DIVISIONS = (aten.div, aten.remainder, aten.fmod)


def check_divisors(function: Function) -> None:
    for node in list(function.graph.nodes):
        packet = getattr(node.target, "overloadpacket", None)
        if packet in _DIVISIONS and not node.meta.get(IN_RANGE) and _may_divide_by_zero(node):
            rewrite(function, node, partial(_checked, packet), Decompositions())


def _may_divide_by_zero(node: Node) -> bool:
    dtype = node.meta["val"].dtype
    divisor: Any = node.args[1]
    if dtype.is_floating_point or dtype.is_complex:
        return False
    return isinstance(divisor, Node) or not statically_known_true((divisor > 0) | (divisor < -1))


def _checked(divide: Any, x: Tensor, divisor: Any, **options: Any) -> Any:
    divisor = divisor if isinstance(divisor, Tensor) else torch.full((), divisor)
    check(divisor != 0, "an integer is divided by zero")
    # The least integer divided by -1 would end the process too.
    negates = (divisor < 0) & (divisor == -1)
    result = divide(x, torch.where((divisor == 0) | negates, torch.ones_like(divisor), divisor), **options)
    return torch.where(negates, -result, result)
