"""Calls of the matrix-product kernel for `bmm`, whose right operand is packed on each call."""

import torch
from torch.fx import Node
from torch.nn.functional import pad

from turbine_te.backends.iree.kernel_calls.call import FLOATS, calling, has_fixed_sizes, is_empty
from turbine_te.backends.iree.kernel_calls.cpu.formula import formula_operands
from turbine_te.dynamo.fusion import Formula, find_formula
from turbine_te.dynamo.nodes import value_of
from turbine_te.dynamo.program import Function
from turbine_te.dynamo.sizes import static
from turbine_te.kernels.cpu.isa import Isa
from turbine_te.kernels.cpu.matmul import Batched
from turbine_te.kernels.cpu.panels import Panels, vectors_for

_LEAST_ROWS = 8  # fewer do not repay the packing


def find_batched_product(node: Node) -> Formula | None:
    if node.target is not torch.ops.aten.bmm.default:
        return None
    left, right = value_of(node.args)
    if left.dtype not in FLOATS or is_empty(left) or not has_fixed_sizes(*right.shape[1:]):
        return None
    fills_tiles = right.shape[2] >= 8 and (static(left.shape[1]) or _LEAST_ROWS) >= _LEAST_ROWS
    return find_formula(node, int(right.shape[2])) if fills_tiles else None


def replace_batched_product(function: Function, isa: Isa, node: Node, formula: Formula) -> None:
    with calling(function, formula.last) as caller:
        left, right = caller.recorder.values(node.args)
        (batches, rows, _), (depth, columns) = left.shape, map(int, right.shape[1:])
        paired = isa.bf16_dot and left.dtype == torch.bfloat16 and depth % 2 == 0
        panels = Panels(isa, columns, depth, right.dtype, paired, vectors_for(isa, [columns]))
        right = pad(right, (0, extra)) if (extra := -columns % panels.width) else right
        packed = right.reshape(batches, panels.steps, panels.per_step, panels.count, panels.width).permute(
            0, 3, 1, 4, 2
        )
        kernel = Batched(
            isa, static(rows), panels, left.dtype, (columns,), formula=formula.steps, batches=static(batches)
        )
        operands = [left if paired else left.float(), packed, *formula_operands(caller, formula, columns)]
        (result,) = caller.call(kernel, [rows, batches], operands, [(value_of(formula.last).shape, left.dtype)])
        caller.recorder.replace(formula.last, result)
