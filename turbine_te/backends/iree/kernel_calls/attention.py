"""Calls of the attention kernel."""

import torch
from torch.fx import Node

from turbine_te.backends.iree.kernel_calls.call import FLOATS, calling, has_fixed_sizes, is_empty
from turbine_te.dynamo.nodes import arguments, value_of
from turbine_te.dynamo.program import Function
from turbine_te.dynamo.sizes import SYMBOLIC, same_shape, static
from turbine_te.kernels.cpu.attention import MAX_DEPTH, Attention, Mask
from turbine_te.kernels.cpu.isa import Isa


def replace_attention(function: Function, node: Node, isa: Isa) -> None:
    given = arguments(node)
    if not _applies(*value_of([given["query"], given["key"], given["value"]])) or isinstance(given["scale"], SYMBOLIC):
        return
    # An axis along which the mask was expanded need not be stored.
    mask_node = given["attn_mask"]
    while mask_node is not None and mask_node.target is torch.ops.aten.expand.default:
        mask_node = mask_node.args[0]

    with calling(function, node) as caller:
        operands = caller.recorder.values([given["query"], given["key"], given["value"]])
        query, key, value = (each[(None,) * (4 - each.ndim)].transpose(1, 2).float() for each in operands)
        batch, queries, heads, depth = query.shape
        _, keys, key_heads, value_depth = value.shape
        mask, layout = caller.recorder.values(mask_node), None
        if mask is not None:
            mask = mask[(None,) * (4 - mask.ndim)].expand(-1, -1, -1, keys)
            layout = Mask(mask.dtype == torch.bool, *(static(size) != 1 for size in mask.shape[:3]))
            mask = mask.transpose(2, 3).to(torch.uint8 if layout.boolean else torch.float32)
        kernel = Attention(
            isa,
            batch=static(batch),
            queries=static(queries),
            keys=static(keys),
            heads=int(heads),
            key_heads=int(key_heads),
            depth=int(depth),
            value_depth=int(value_depth),
            scale=int(depth) ** -0.5 if given["scale"] is None else given["scale"],
            causal=given["is_causal"],
            mask=layout,
        )
        shape = (batch, queries, heads, value_depth)
        (result,) = caller.call(kernel, (batch, queries, keys), (query, key, value, mask), [(shape, torch.float32)])
        caller.recorder.replace(node, result.transpose(1, 2).reshape(node.meta["val"].shape))


def _applies(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> bool:
    if query.dtype not in FLOATS or not query.ndim == key.ndim == value.ndim in (3, 4):
        return False
    return (
        has_fixed_sizes(query.shape[-3], key.shape[-3], query.shape[-1], value.shape[-1])
        and not (is_empty(query) or is_empty(key))
        and max(query.shape[-1], value.shape[-1]) <= MAX_DEPTH
        and query.shape[-3] % key.shape[-3] == 0
        and same_shape(query.shape[:-3], key.shape[:-3])
        and same_shape(key.shape[:-1], value.shape[:-1])
    )
