"""Calls of the kernel that normalizes and quantizes rows."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from turbine_te.backends.iree.kernel_calls.call import (
    FLOATS,
    KernelCaller,
    call_kernel,
    calling,
    has_fixed_sizes,
    is_empty,
)
from turbine_te.backends.iree.kernel_calls.norm import NormCall
from turbine_te.dynamo.nodes import remove_dead_nodes, value_of
from turbine_te.dynamo.program import Function
from turbine_te.dynamo.sizes import static
from turbine_te.kernels.rows import Norm, Quantization, RowKernel


@dataclass(frozen=True)
class RowKernels:
    """A processor's row kernel."""

    make: Callable[..., RowKernel]
    max_width: float = math.inf


def replace_norm(function: Function, kernels: RowKernels, _node: Node, found: NormCall) -> None:
    example = value_of(found.x)
    if example.dtype not in FLOATS or is_empty(example) or not has_fixed_sizes(*example.shape[-found.rank :]):
        return
    width = int(math.prod(example.shape[-found.rank :]))
    if width > kernels.max_width:
        return
    with calling(function, found.last) as caller:
        x, weight, bias = caller.recorder.values([found.x, found.weight, found.bias])
        norm = Norm(found.centered, found.eps, weight is not None, bias is not None)
        rows = math.prod(x.shape[: -found.rank])
        kernel = kernels.make(static(rows), width, x.dtype, norm)
        operands = [x, *(each.float() for each in (weight, bias) if each is not None)]
        caller.recorder.replace(found.last, caller.call(kernel, [rows], operands, [(x.shape, x.dtype)])[0])


def quantize_rows(
    caller: KernelCaller, kernels: RowKernels, x: Tensor, scale: Tensor | None, quantization: Quantization
) -> tuple[Tensor, Tensor]:
    """The codes' values, and the scales: those given, which are float32, or else dynamic ones."""
    rows, width = math.prod(x.shape[:-1]), int(x.shape[-1])
    kernel = kernels.make(static(rows), width, x.dtype, quantization=quantization)
    results = [((rows, quantization.width), quantization.dtype)]
    if scale is None:
        results.append(((rows, kernel.blocks), torch.float32))
    values, *computed = caller.call(kernel, [rows], [x, scale], results)
    return values, computed[0] if scale is None else scale


def fuse_norm_with_quantization(function: Function) -> None:
    for node in function.graph.find_nodes(op="call_function", target=call_kernel):
        kernel, _, _, operands = node.args
        if not (isinstance(kernel, RowKernel) and kernel.quantization and not kernel.norm):
            continue
        # A given scale must exist before the norm runs, as a stored one does.
        if not (kernel.quantization.dynamic or (kernel.quantization.single_scale and operands[1].op == "placeholder")):
            continue
        producer: Any = operands[0].args[0] if operands[0].target is operator.getitem else None
        before = producer.args[0] if producer is not None and producer.target is call_kernel else None
        if isinstance(before, RowKernel) and not before.quantization and before.width == kernel.width:
            producer.update_arg(0, replace(before, quantization=kernel.quantization))
            producer.update_arg(3, [*producer.args[3], *operands[1:]])
            producer.meta["val"] = [*producer.meta["val"], *node.meta["val"]]
            for item in list(node.users):
                item.args = (producer, item.args[1] + 1)
    remove_dead_nodes(function.graph)


def drop_unused_norms(function: Function) -> None:
    """Spares a kernel from writing a norm's result when only its codes are used."""
    for node in function.graph.find_nodes(op="call_function", target=call_kernel):
        kernel, items = node.args[0], list[Any](node.users)
        if (
            isinstance(kernel, RowKernel)
            and kernel.norm
            and kernel.can_hold_a_row
            and all(item.args[1] > 0 for item in items)
        ):
            node.update_arg(0, replace(kernel, stores_norm=False))
            node.meta["val"] = node.meta["val"][1:]
            for item in items:
                item.update_arg(1, item.args[1] - 1)
