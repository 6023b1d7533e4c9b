"""Finds the products that a kernel can compute, for `linear` and for the scaled product."""

import math
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import Node

from turbine_te.backends.iree.kernel_calls.call import FLOATS, KernelCaller, has_fixed_sizes, is_empty
from turbine_te.dynamo.nodes import arguments, value_of
from turbine_te.dynamo.sizes import static
from turbine_te.kernels.kernel import SCALE_BLOCKS, ceil_div
from turbine_te.kernels.rows import Quantization
from turbine_te.ops import blocks
from turbine_te.recipe import FP8_DTYPES


@dataclass(frozen=True)
class Operand:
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

    def source(self, dtype: torch.dtype, width: int) -> tuple[Node, Quantization] | None:
        """If these are codes made with these very scales: the floats, and how the row kernel makes them as `dtype`."""
        if self.values.target is not torch.ops.turbine_te.quantize.default:
            return None
        made = arguments(self.values)
        if (
            made["scale"] is not self.scale
            or value_of(made["x"]).dtype not in FLOATS
            or self._lengths(made["block"]) != self._lengths(self.block)
        ):
            return None
        quantization = Quantization(made["dtype"], dtype, width, self.scale_depth, dynamic=self._is_dynamic(made))
        if quantization.dynamic:
            rule = arguments(cast(Node, self.scale))
            quantization = replace(quantization, power_of_two=rule["power_of_two"], amax_bound=rule["amax_bound"])
        return made["x"], quantization

    def _lengths(self, block: blocks.Block) -> list[int]:
        return [length or 1 for length in blocks.per_axis(block, self.example.ndim)]

    def _is_dynamic(self, made: dict[str, Any]) -> bool:
        """Whether the scales are those that the quantizing kernel would compute from each row."""
        if made["scale"].target is not torch.ops.turbine_te.dynamic_scale.default:
            return False
        source, depth = arguments(made["scale"]), int(self.example.shape[-1])
        *leading, last = blocks.per_axis(source["block"], self.example.ndim)
        is_same_use = source["x"] is made["x"] and source["dtype"] == made["dtype"]
        return (
            is_same_use
            and set(leading) <= {1}
            and min(last or depth, depth) == self.scale_depth
            and set(self._lengths(self.block)[:-1]) <= {1}
        )


@dataclass(frozen=True)
class Product:
    x: Operand
    weight: Operand
    bias: Node | None
    dtype: torch.dtype

    @property
    def rows(self) -> Any:
        return math.prod(self.x.example.shape[:-1])

    @property
    def columns(self) -> int:
        return int(self.weight.example.shape[0])

    @property
    def depth(self) -> int:
        return int(self.weight.example.shape[1])

    @property
    def scale_depth(self) -> int:
        return min(self.x.scale_depth, self.weight.scale_depth)

    @property
    def scale_block(self) -> int | None:
        """The depth that one scale covers, if not all of it."""
        return self.scale_depth if self.scale_depth < self.depth else None


def find_product(node: Node) -> Product | None:
    if node.target not in (torch.ops.aten.linear.default, torch.ops.turbine_te.scaled_matmul.default):
        return None
    given, dtype = arguments(node), node.meta["val"].dtype
    x = Operand(given.get("x") or given["input"], given.get("x_scale"), given.get("x_block"))
    weight = Operand(given["weight"], given.get("weight_scale"), given.get("weight_block"))
    applies = dtype in FLOATS and _applies(x, weight, value_of(given["bias"]))
    return Product(x, weight, given["bias"], dtype) if applies else None


def _applies(x: Operand, weight: Operand, bias: Tensor | None) -> bool:
    if weight.example.ndim != 2 or not has_fixed_sizes(*weight.example.shape) or is_empty(x.example):
        return False
    blocked = {x.scale_depth, weight.scale_depth} - {int(weight.example.shape[1])}
    return (
        x.example.dtype in (*FLOATS, *FP8_DTYPES)
        and weight.example.dtype in (*FLOATS, torch.float8_e4m3fn)
        and (bias is None or bias.ndim <= 1)
        and len(blocked) <= 1
        and blocked <= set(SCALE_BLOCKS)
    )
