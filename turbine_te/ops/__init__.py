"""Our operations, registered with `torch.library` as `torch.ops.turbine_te.*`, and the way to export your own.

An FP8 code stands for `code * scale`. `block` gives the sizes of the trailing axes that share one scale, with 0 for a
whole axis: `(0,)` is a scale per row, `(128,)` one per 128 columns and `(128, 128)` one per tile. A scale that
simply broadcasts needs no block.
"""

from turbine_te.ops import cache, iree, windows
from turbine_te.ops.delayed import update_delayed_scale
from turbine_te.ops.lowering import Operand, register_lowering
from turbine_te.ops.matmul import scaled_matmul
from turbine_te.ops.quantize import dequantize, dynamic_scale, quantize

__all__ = [
    "Operand",
    "cache",
    "dequantize",
    "dynamic_scale",
    "iree",
    "quantize",
    "register_lowering",
    "scaled_matmul",
    "update_delayed_scale",
    "windows",
]
