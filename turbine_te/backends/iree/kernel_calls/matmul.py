"""Calls of the matrix-product kernel, for `linear` and for the scaled product."""

import math
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import Node

from turbine_te.backends.iree.kernel_calls.call import FLOATS, KernelCaller, calling, has_fixed_sizes, is_empty
from turbine_te.backends.iree.kernel_calls.rows import quantize_rows
from turbine_te.dynamo.fusion import find_epilogue
from turbine_te.dynamo.nodes import arguments, value_of
from turbine_te.dynamo.program import Function
from turbine_te.dynamo.sizes import static
from turbine_te.kernels.cpu import formats
from turbine_te.kernels.cpu.builder import ceil_div
from turbine_te.kernels.cpu.functions import ACTIVATIONS, COMBINATIONS
from turbine_te.kernels.cpu.isa import Isa
from turbine_te.kernels.cpu.matmul import SCALE_BLOCKS, Matmul
from turbine_te.kernels.cpu.panels import Panels
from turbine_te.kernels.cpu.rows import Quantization
from turbine_te.ops import blocks
from turbine_te.recipe import FP8_DTYPES

_FITS_BFLOAT16 = (torch.bfloat16, *FP8_DTYPES)


@dataclass(frozen=True)
class _Operand:
    values: Node
    scale: Node | None = None
    block: blocks.Block = None

    @property
    def example(self) -> Tensor:
        return self.values.meta["val"]  # type: ignore[no-any-return]

    @property
    def scale_depth(self) -> int:
        """How far along the sum one scale reaches."""
        depth = int(self.example.shape[-1])
        shape = () if self.scale is None else self.scale.meta["val"].shape
        return depth if not shape or static(shape[-1]) == 1 else blocks.per_axis(self.block, self.example.ndim)[-1]

    def scales(self, caller: KernelCaller, scale_depth: int) -> Tensor | None:
        """As float32 `[rows, blocks]`, with a block for each `scale_depth` of the sum."""
        if self.scale is None:
            return None
        *leading, depth = self.example.shape
        shape = (*leading, ceil_div(depth, scale_depth))
        block = [*blocks.per_axis(self.block, len(shape))[:-1], 1]
        return (
            blocks.spread(caller.recorder.values(self.scale), shape, block)
            .expand(shape)
            .reshape(math.prod(leading), shape[-1])
        )


def replace_product(function: Function, node: Node, isa: Isa) -> None:
    given, dtype = arguments(node), node.meta["val"].dtype
    x = _Operand(given.get("x") or given["input"], given.get("x_scale"), given.get("x_block"))
    weight = _Operand(given["weight"], given.get("weight_scale"), given.get("weight_block"))
    if dtype not in FLOATS or not _applies(x, weight, value_of(given["bias"])):
        return
    columns, depth = map(int, weight.example.shape)
    scale_depth = min(x.scale_depth, weight.scale_depth)
    paired = isa.bf16_dot and x.example.dtype in _FITS_BFLOAT16 and weight.example.dtype in _FITS_BFLOAT16
    panels = Panels(isa, columns, depth, weight.example.dtype, paired)
    epilogue = find_epilogue(node, {*ACTIVATIONS, *COMBINATIONS})

    with calling(function, epilogue.last) as caller:
        values = caller.recorder.values
        rows = math.prod(x.example.shape[:-1])
        activations, x_scale = _activations(caller, x, panels, scale_depth)
        weight_scale, bias = weight.scales(caller, scale_depth), values(given["bias"])
        kernel = Matmul(
            isa,
            rows=static(rows),
            panels=panels,
            dtype=dtype,
            x_scale=x_scale is not None,
            weight_scale=weight_scale is not None,
            scale_block=scale_depth if scale_depth < depth else None,
            bias=bias is not None,
            epilogue=epilogue.steps,
        )
        operands = [
            activations,
            panels.pack(values(weight.values)),
            x_scale,
            None if weight_scale is None else panels.pack_columns(weight_scale),
            None if bias is None else panels.pack_columns(bias.expand(columns).unsqueeze(1)),
            *values(epilogue.others),
        ]
        (result,) = caller.call(kernel, [rows], operands, [(epilogue.last.meta["val"].shape, dtype)])
        caller.recorder.replace(epilogue.last, result)


def _applies(x: _Operand, weight: _Operand, bias: Tensor | None) -> bool:
    if weight.example.ndim != 2 or not has_fixed_sizes(*weight.example.shape) or is_empty(x.example):
        return False
    blocked = {x.scale_depth, weight.scale_depth} - {int(weight.example.shape[1])}
    return (
        x.example.dtype in (*FLOATS, *FP8_DTYPES)
        and weight.example.dtype in formats.STORAGE
        and (bias is None or bias.ndim <= 1)
        and len(blocked) <= 1
        and blocked <= set(SCALE_BLOCKS)
    )


def _activations(caller: KernelCaller, x: _Operand, panels: Panels, scale_depth: int) -> tuple[Tensor, Tensor | None]:
    """x as the kernel reads it, and its scales. Codes made just for this product never exist as bytes."""
    dtype, width = torch.bfloat16 if panels.paired else torch.float32, panels.steps * panels.per_step
    made = arguments(x.values) if x.values.target is torch.ops.turbine_te.quantize.default else None
    if (
        made is None
        or made["scale"] is not x.scale
        or value_of(made["x"]).dtype not in FLOATS
        or _block(made["block"], x) != _block(x.block, x)
    ):
        values = caller.recorder.values(x.values).to(dtype)
        padded = torch.nn.functional.pad(values, (0, width - panels.depth)) if width > panels.depth else values
        return padded, x.scales(caller, scale_depth)

    scale = None if _is_dynamic(x, made) else x.scales(caller, x.scale_depth)
    quantization = Quantization(made["dtype"], dtype, width, x.scale_depth, dynamic=scale is None)
    if scale is None:
        rule = arguments(cast(Node, x.scale))
        quantization = replace(quantization, power_of_two=rule["power_of_two"], amax_bound=rule["amax_bound"])
    values, scale = quantize_rows(caller, panels.isa, caller.recorder.values(made["x"]), scale, quantization)
    return values, scale.expand(-1, ceil_div(panels.depth, scale_depth))


def _block(block: blocks.Block, x: _Operand) -> list[int]:
    return [length or 1 for length in blocks.per_axis(block, x.example.ndim)]


def _is_dynamic(x: _Operand, made: dict[str, Any]) -> bool:
    """Whether the scales are those that the quantizing kernel would compute from each row."""
    if made["scale"].target is not torch.ops.turbine_te.dynamic_scale.default:
        return False
    source, depth = arguments(made["scale"]), int(x.example.shape[-1])
    *leading, last = blocks.per_axis(source["block"], x.example.ndim)
    is_same_use = source["x"] is made["x"] and source["dtype"] == made["dtype"]
    return (
        is_same_use
        and set(leading) <= {1}
        and min(last or depth, depth) == x.scale_depth
        and set(_block(x.block, x)[:-1]) <= {1}
    )
