"""Calls of the attention kernel."""

import torch
from torch.fx import Node

from turbine_te.backends.iree.kernel_calls.attention import AttentionCall
from turbine_te.backends.iree.kernel_calls.call import calling
from turbine_te.dynamo.program import Function
from turbine_te.dynamo.sizes import static
from turbine_te.kernels.cpu.attention import Attention, Mask, operand_type
from turbine_te.kernels.cpu.isa import Isa


def replace_attention(function: Function, isa: Isa, node: Node, found: AttentionCall) -> None:
    with calling(function, node) as caller:
        operands = caller.recorder.values(found.operands)
        dtype = operand_type(isa, *operands)
        query, key, value = (each[(None,) * (4 - each.ndim)].transpose(1, 2).to(dtype) for each in operands)
        batch, queries, heads, depth = query.shape
        _, keys, key_heads, value_depth = value.shape
        mask, layout = caller.recorder.values(found.mask), None
        if mask is not None:
            mask = mask[(None,) * (4 - mask.ndim)].expand(-1, -1, -1, keys)
            layout = Mask(mask.dtype == torch.bool, *(static(size) != 1 for size in mask.shape[:3]))
            mask = mask.transpose(2, 3).to(torch.uint8 if layout.boolean else torch.float32)
        kernel = Attention(
            isa,
            dtype=dtype,
            batch=static(batch),
            queries=static(queries),
            keys=static(keys),
            heads=int(heads),
            key_heads=int(key_heads),
            depth=int(depth),
            value_depth=int(value_depth),
            scale=found.scale,
            causal=found.causal,
            mask=layout,
        )
        shape = (batch, queries, heads, value_depth)
        (result,) = caller.call(kernel, (batch, queries, keys), (query, key, value, mask), [(shape, dtype)])
        caller.recorder.replace(node, result.transpose(1, 2).reshape(node.meta["val"].shape))
