"""Long sums. Engines add one element after another, which in float32 is 3% off after three million elements."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from turbine_te.dynamo.decompositions.tools import axes_of, largest
from turbine_te.dynamo.rewrite import Rules

aten = torch.ops.aten
_LONGEST_IN_FLOAT32 = 2**13


def _in_float64(op: Any, x: Tensor, dim: Any = None, *args: Any, dtype: Any = None, **options: Any) -> Any:
    if dtype or x.dtype == torch.float64 or not x.is_floating_point():
        return NotImplemented
    count = largest(math.prod(x.shape[axis] for axis in axes_of(x, dim)))
    is_short = count is not None and count <= _LONGEST_IN_FLOAT32
    return NotImplemented if is_short else op(x.double(), dim, *args, **options).to(x.dtype)


RULES: Rules = {op: partial(_in_float64, op) for op in (aten.sum.dim_IntList, aten.mean.dim, aten.cumsum.default)}
