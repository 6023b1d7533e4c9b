"""Calls of the kernels that attend to a cache. They read only its filled slots, where those lie."""

import torch
from torch.fx import Node

from turbine_te.backends.iree.kernel_calls.call import FLOATS, calling
from turbine_te.dynamo.nodes import arguments, value_of
from turbine_te.dynamo.program import Function
from turbine_te.dynamo.sizes import static
from turbine_te.kernels.cpu.attention import Attention
from turbine_te.kernels.cpu.decoding import Decoding
from turbine_te.kernels.cpu.isa import Isa
from turbine_te.kernels.kernel import MAX_HEAD_DEPTH, Kernel
from turbine_te.ops.cache import filled


def replace_cached_attention(function: Function, isa: Isa, node: Node) -> None:
    given = arguments(node)
    (_, tokens, heads, depth), cache = value_of(given["query"]).shape, value_of(given["values"])
    length = given["position"] + tokens
    if cache.dtype not in FLOATS or max(depth, cache.shape[3]) > MAX_HEAD_DEPTH or static(length) is not None:
        return
    shared = {"heads": int(heads), "key_heads": cache.shape[2], "depth": int(depth), "value_depth": cache.shape[3]}
    shared |= {name: given[name] for name in ("scale", "window", "soft_cap")}
    with calling(function, node) as caller:
        query, keys, values = caller.recorder.values([given[name] for name in ("query", "keys", "values")])
        if static(tokens) == 1:
            kernel: Kernel = Decoding(isa, dtype=cache.dtype, **shared)
            sizes = [length]
        else:
            kernel = Attention(isa, 1, static(tokens), None, causal=True, mask=None, follows_cache=True, **shared)
            sizes = [1, tokens, length]
            if cache.dtype != torch.float32:
                keys, values = (filled(each, length).float() for each in (keys, values))
        (result,) = caller.call(kernel, sizes, (query.float(), keys, values), [(node.meta["val"].shape, torch.float32)])
        caller.recorder.replace(node, result)
