"""The operands of a kernel's formula."""

import math

from torch import Tensor

from turbine_te.backends.iree.kernel_calls.call import KernelCaller
from turbine_te.dynamo.fusion import COLUMN, TENSOR, Formula


def formula_operands(caller: KernelCaller, formula: Formula, columns: int) -> list[Tensor]:
    kinds = [step.op for step in formula.steps if step.op in (TENSOR, COLUMN)]
    operands = []
    for kind, operand, shape in zip(kinds, caller.recorder.values(formula.others), formula.shapes, strict=True):
        if kind == COLUMN:
            period = operand.float().reshape(operand.shape[operand.ndim - len(shape) :]).expand(shape).reshape(1, -1)
            operand = period.expand(columns // math.prod(shape), -1).reshape(-1)
        operands.append(operand)
    return operands
