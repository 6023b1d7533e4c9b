"""Calls of the kernels that append to a cache and attend to it."""

import torch
from torch import Tensor
from torch.fx import Node

from turbine_te.backends.iree.kernel_calls.cache import Append, find_append
from turbine_te.backends.iree.kernel_calls.call import FLOATS, KernelCaller, calling, has_fixed_sizes
from turbine_te.dynamo.nodes import arguments, value_of
from turbine_te.dynamo.program import Function
from turbine_te.dynamo.sizes import number_as_tensor, static
from turbine_te.kernels.cuda.cache import CachedAttention, Merge
from turbine_te.kernels.cuda.cache_write import CacheWrite
from turbine_te.kernels.cuda.gpu import Gpu
from turbine_te.kernels.kernel import MAX_HEAD_DEPTH


def replace_cached_attention(function: Function, gpu: Gpu, node: Node) -> None:
    given = arguments(node)
    operands = [given[name] for name in ("query", "keys", "values")]
    query, keys, cache = value_of(operands)
    _, tokens, heads, depth = query.shape
    is_regular = query.dtype == keys.dtype == cache.dtype in FLOATS and has_fixed_sizes(heads, depth, *cache.shape)
    if not is_regular or max(depth, cache.shape[3]) > MAX_HEAD_DEPTH:
        return
    _, capacity, key_heads, value_depth = map(int, cache.shape)
    queries = tokens * (int(heads) // key_heads)
    kernel = CachedAttention(
        gpu,
        capacity,
        queries=static(queries),
        heads=int(heads),
        key_heads=key_heads,
        depth=int(depth),
        value_depth=value_depth,
        dtype=cache.dtype,
        **{name: given[name] for name in ("scale", "window", "soft_cap")},
    )
    with calling(function, node) as caller:
        position, shape = number_as_tensor(given["position"]), node.meta["val"].shape
        append = find_append(node)
        operands = [
            *(_append(caller, kernel, append, position) if append else caller.recorder.values(operands)),
            position,
        ]
        if kernel.splits == 1:
            (result,) = caller.call(kernel, [queries], operands, [(shape, cache.dtype)])
        else:
            merge = Merge(gpu, int(tokens * heads), kernel.splits, value_depth, cache.dtype)
            parts = [((merge.rows, merge.splits, *last), torch.float32) for last in ([value_depth], [])]
            (result,) = caller.call(merge, [], caller.call(kernel, [queries], operands, parts), [(shape, cache.dtype)])
        caller.recorder.replace(node, result)


def _append(caller: KernelCaller, attention: CachedAttention, found: Append, position: Tensor) -> list[Tensor]:
    """The query, the keys and the values, as attention reads them."""
    values, dtype = caller.recorder.values, attention.dtype
    query, key, value = values([found.query, found.key, found.value])
    rotary, results = [], [(each.shape, dtype) for each in value_of(found.writes)]
    if found.angles:
        query, key = query.transpose(1, 2), key.transpose(1, 2)
        rotary = [query, *(each.to(dtype) for each in values(found.angles))]
        results.append((query.shape, dtype))
    sizes = (attention.key_heads, attention.group, attention.depth, attention.value_depth, attention.capacity)
    kernel = CacheWrite(attention.gpu, static(tokens := query.shape[1]), *sizes, dtype, turns=bool(rotary))
    written = caller.call(kernel, [tokens], [*rotary, key, value, position, *values(found.old)], results)
    for write, cache in zip(found.writes, written, strict=False):
        caller.recorder.replace(write, cache)
    return [written[2] if rotary else query, *written[:2]]
