"""Finds the embedded float32 weights that came from bfloat16, and so lose nothing if a kernel stores them that way."""

from typing import Any

import torch
from torch.fx import Node

from turbine_te.dynamo.program import STORED, Program

aten = torch.ops.aten
_NARROW = "narrow"
_LEAST_BYTES = 64 * 1024  # smaller ones stay in the processor's cache anyway


def mark_narrow_weights(program: Program) -> None:
    found: dict[str, bool] = {}
    for node in (node for function in program.functions for node in function.stored):
        tensor = program.tensors[key := node.meta[STORED]]
        if key not in found:
            is_fixed = not tensor.mutable and not program.tensors.is_external(key)
            is_large = (
                tensor.value.dtype == torch.float32 and tensor.value.ndim == 2 and tensor.value.nbytes >= _LEAST_BYTES
            )
            found[key] = is_fixed and is_large and all(map(_fits, (tensor.value[0], tensor.value)))
        node.meta[_NARROW] = found[key]


def fits_bfloat16(node: Any) -> bool:
    while node.target in (aten.permute.default, aten.reshape.default):
        node = node.args[0]
    return isinstance(node, Node) and node.meta.get(_NARROW, False)


def _fits(values: torch.Tensor) -> bool:
    return not (values.view(torch.int32) & 0xFFFF).any()
