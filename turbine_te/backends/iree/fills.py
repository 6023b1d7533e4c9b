"""Tensors that hold one value. The torch dialect miscomputes some ops on its own constants, so it gets to see none."""

from collections.abc import Sequence

import torch
from iree.compiler import ir
from iree.compiler.dialects import arith, linalg

from turbine_te.backends.iree.scalars import create
from turbine_te.backends.iree.syntax import builtin_type

_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


def can_fill(dtype: torch.dtype) -> bool:
    return dtype in _FLOATS or not (dtype.is_floating_point or dtype.is_complex)


def filled(example: torch.Tensor, sizes: Sequence[ir.Value], value: float) -> ir.Value:
    result, number = (
        ir.RankedTensorType(ir.Type.parse(builtin_type(example))),
        torch.full((), value, dtype=example.dtype),
    )
    signless = number if number.is_floating_point() else number.view(getattr(torch, f"int{8 * number.itemsize}"))
    return linalg.fill(
        arith.constant(result.element_type, signless.item()), outs=[create("tensor.empty", result, *sizes)]
    )
