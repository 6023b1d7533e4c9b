"""Calls of the matrix-product kernel."""

import torch
from torch import Tensor
from torch.fx import Node

from turbine_te.backends.iree.kernel_calls.call import KernelCaller, calling
from turbine_te.backends.iree.kernel_calls.product import Operand, Product
from turbine_te.backends.iree.kernel_calls.rows import RowKernels, quantize_rows
from turbine_te.dynamo.fusion import find_epilogue
from turbine_te.dynamo.passes.mark_narrow_weights import fits_bfloat16
from turbine_te.dynamo.program import Function
from turbine_te.dynamo.sizes import static
from turbine_te.kernels.cpu.functions import ACTIVATIONS, COMBINATIONS
from turbine_te.kernels.cpu.isa import Isa
from turbine_te.kernels.cpu.matmul import Matmul
from turbine_te.kernels.cpu.panels import Panels
from turbine_te.kernels.kernel import ceil_div
from turbine_te.recipe import FP8_DTYPES

_FITS_BFLOAT16 = (torch.bfloat16, *FP8_DTYPES)


def replace_product(function: Function, isa: Isa, row_kernels: RowKernels, node: Node, product: Product) -> None:
    x, weight = product.x, product.weight
    paired = isa.bf16_dot and x.example.dtype in _FITS_BFLOAT16 and weight.example.dtype in _FITS_BFLOAT16
    stored_as = torch.bfloat16 if fits_bfloat16(weight.values) else weight.example.dtype
    panels = Panels(isa, product.columns, product.depth, stored_as, paired)
    epilogue = find_epilogue(node, {*ACTIVATIONS, *COMBINATIONS})

    with calling(function, epilogue.last) as caller:
        values = caller.recorder.values
        activations, x_scale = _activations(caller, row_kernels, x, panels, product.scale_depth)
        weight_scale, bias = weight.scales(caller, product.scale_depth), values(product.bias)
        kernel = Matmul(
            isa,
            rows=static(product.rows),
            panels=panels,
            dtype=product.dtype,
            x_scale=x_scale is not None,
            weight_scale=weight_scale is not None,
            scale_block=product.scale_block,
            bias=bias is not None,
            epilogue=epilogue.steps,
        )
        operands = [
            activations,
            panels.pack(values(weight.values).to(stored_as)),
            x_scale,
            None if weight_scale is None else panels.pack_columns(weight_scale),
            None if bias is None else panels.pack_columns(bias.expand(product.columns).unsqueeze(1)),
            *values(epilogue.others),
        ]
        (result,) = caller.call(kernel, [product.rows], operands, [(epilogue.last.meta["val"].shape, product.dtype)])
        caller.recorder.replace(epilogue.last, result)


def _activations(
    caller: KernelCaller, row_kernels: RowKernels, x: Operand, panels: Panels, scale_depth: int
) -> tuple[Tensor, Tensor | None]:
    """x as the kernel reads it, and its scales. Codes made just for this product never exist as bytes."""
    dtype, width = torch.bfloat16 if panels.paired else torch.float32, panels.steps * panels.per_step
    source = x.source(dtype, width)
    if source is None:
        values = caller.recorder.values(x.values).to(dtype)
        padded = torch.nn.functional.pad(values, (0, width - panels.depth)) if width > panels.depth else values
        return padded, x.scales(caller, scale_depth)

    floats, quantization = source
    scale = None if quantization.dynamic else x.scales(caller, x.scale_depth)
    values, scale = quantize_rows(caller, row_kernels, caller.recorder.values(floats), scale, quantization)
    return values, scale.expand(-1, ceil_div(panels.depth, scale_depth))
