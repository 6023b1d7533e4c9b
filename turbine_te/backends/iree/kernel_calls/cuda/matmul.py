"""Calls of the matrix-product kernels."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from turbine_te.backends.iree.kernel_calls.call import KernelCaller, calling
from turbine_te.backends.iree.kernel_calls.product import Operand, Product
from turbine_te.backends.iree.kernel_calls.rows import RowKernels, quantize_rows
from turbine_te.dynamo.fusion import find_epilogue
from turbine_te.dynamo.program import Function
from turbine_te.dynamo.sizes import expression, static
from turbine_te.kernels.cuda.functions import ACTIVATIONS
from turbine_te.kernels.cuda.gpu import Gpu
from turbine_te.kernels.cuda.matmul import COMBINATIONS, MAX_COMBINATIONS, Matmul
from turbine_te.kernels.cuda.tiling import tiled
from turbine_te.ops import blocks


def replace_product(function: Function, gpu: Gpu, row_kernels: RowKernels, node: Node, product: Product) -> None:
    epilogue = find_epilogue(node, {*ACTIVATIONS, *COMBINATIONS})
    if len(epilogue.others) > MAX_COMBINATIONS:
        epilogue = find_epilogue(node, ACTIVATIONS)

    with calling(function, epilogue.last) as caller:
        values = caller.recorder.values
        x, x_scale = _activations(caller, gpu, row_kernels, product.x)
        weight, bias = values([product.weight.values, product.bias])
        weight_scale = product.weight.scales(caller, product.scale_depth)
        whole = Matmul(
            gpu,
            rows=static(product.rows),
            columns=product.columns,
            depth=product.depth,
            x_dtype=x.dtype,
            weight_dtype=weight.dtype,
            dtype=product.dtype,
            x_scale=None if x_scale is None else _strides(x_scale),
            weight_scale=weight_scale is not None,
            scale_block=product.scale_block,
            scale_columns=blocks.per_axis(product.weight.block, 2)[0] or 1,
            bias=bias is not None,
            epilogue=epilogue.steps,
        )
        operands = [
            x,
            weight.view(torch.uint8) if weight.itemsize == 1 else weight,  # IREE cannot embed an FP8 constant
            x_scale,
            weight_scale if weight_scale is None or product.scale_block is None else weight_scale.T,
            None if bias is None else bias.float().expand(product.columns),
            *values(epilogue.others),
        ]
        result, shape = None, epilogue.last.meta["val"].shape
        for kernel in tiled(whole, _upper_bound(product.rows)):
            (result,) = caller.call(kernel, [product.rows], [*operands, result], [(shape, product.dtype)])
        caller.recorder.replace(epilogue.last, result)


def _activations(caller: KernelCaller, gpu: Gpu, row_kernels: RowKernels, x: Operand) -> tuple[Tensor, Tensor | None]:
    """x as the kernel reads it, and its scales: a single one, or `[rows, blocks]`."""
    values, depth = caller.recorder.values, int(x.example.shape[-1])
    is_single = x.scale is not None and static(x.scale.meta["val"].numel()) == 1

    def scales() -> Tensor | None:
        return values(x.scale).float().reshape(()) if is_single else x.scales(caller, x.scale_depth)

    source = x.source(x.example.dtype if gpu.has_fp8 else torch.bfloat16, depth)
    if source is None or depth > row_kernels.max_width:
        return values(x.values), scales()
    floats, quantization = source
    if quantization.dynamic:
        return quantize_rows(caller, row_kernels, values(floats), None, quantization)
    return quantize_rows(caller, row_kernels, values(floats), scales(), replace(quantization, single_scale=is_single))


def _strides(scales: Tensor) -> tuple[int, int]:
    blocks = int(scales.shape[1]) if scales.ndim else 0
    return blocks, int(blocks > 1)


def _upper_bound(size: Any) -> int | None:
    if static(size) is not None:
        return static(size)
    bound = size.node.shape_env.bound_sympy(expression(size)).upper
    return int(bound) if bound.is_Integer else None
