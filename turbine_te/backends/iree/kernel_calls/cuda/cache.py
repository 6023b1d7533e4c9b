"""Calls of the kernels that append to a cache and attend to it."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from turbine_te.backends.iree.kernel_calls.call import FLOATS, KernelCaller, calling, has_fixed_sizes
from turbine_te.backends.iree.kernel_calls.cuda.rotary import find_rotation
from turbine_te.dynamo.nodes import arguments, value_of
from turbine_te.dynamo.program import Function
from turbine_te.dynamo.sizes import number_as_tensor, same_shape, static
from turbine_te.kernels.cuda.cache import CachedAttention, Merge
from turbine_te.kernels.cuda.cache_write import CacheWrite
from turbine_te.kernels.cuda.gpu import Gpu
from turbine_te.kernels.kernel import MAX_HEAD_DEPTH


def replace_cached_attention(function: Function, gpu: Gpu, node: Node) -> None:
    given = arguments(node)
    (_, tokens, heads, depth), cache = value_of(given["query"]).shape, value_of(given["values"])
    is_fixed = has_fixed_sizes(heads, depth, *cache.shape)
    if cache.dtype not in FLOATS or not is_fixed or max(depth, cache.shape[3]) > MAX_HEAD_DEPTH:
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
        query, keys, values = _append(caller, kernel, node, position)
        operands = [query.to(cache.dtype), keys.to(cache.dtype), values, position]
        if kernel.splits == 1:
            (result,) = caller.call(kernel, [queries], operands, [(shape, cache.dtype)])
        else:
            merge = Merge(gpu, int(tokens * heads), kernel.splits, value_depth, cache.dtype)
            parts = [((merge.rows, merge.splits, *last), torch.float32) for last in ([value_depth], [])]
            (result,) = caller.call(merge, [], caller.call(kernel, [queries], operands, parts), [(shape, cache.dtype)])
        caller.recorder.replace(node, result)


def _append(caller: KernelCaller, attention: CachedAttention, node: Node, position: Tensor) -> list[Tensor]:
    """The query, the keys and the values. One kernel makes the writes that lead to these caches, if it can."""
    given, values = arguments(node), caller.recorder.values
    query, writes, tokens = given["query"], [given["keys"], given["values"]], node.meta["val"].shape[1]
    if writes[0] is writes[1] or not all(_appends(each, node, tokens, attention.dtype) for each in writes):
        return values([query, *writes])  # type: ignore[no-any-return]
    (keys, key), (old_values, value) = (each.args[:2] for each in writes)
    of_query, of_key = find_rotation(query), find_rotation(key)
    rotary, new_key, results = [], values(key), [(each.meta["val"].shape, attention.dtype) for each in writes]
    if of_query and of_key and of_query.angles == of_key.angles:
        rotary = [values(of_query.x).transpose(1, 2), *values(of_key.angles)]
        new_key = values(of_key.x).transpose(1, 2)
        results.append((query.meta["val"].shape, attention.dtype))
    sizes = (attention.key_heads, attention.group, attention.depth, attention.value_depth, attention.capacity)
    kernel = CacheWrite(attention.gpu, static(tokens), *sizes, attention.dtype, turns=bool(rotary))
    operands = [*rotary, new_key, values(value), position, *values([keys, old_values])]
    caches = caller.call(kernel, [tokens], operands, results)
    for write, cache in zip(writes, caches, strict=False):
        caller.recorder.replace(write, cache)
    return [caches[2] if rotary else values(query), *caches[:2]]


def _appends(write: Any, attention: Node, tokens: Any, dtype: torch.dtype) -> bool:
    """Whether it fills the slots of just these tokens, and nothing reads its result before this attention does."""
    if write.target is not torch.ops.aten.slice_scatter.default or min(write.users) is not attention:
        return False
    given, position = value_of(arguments(write)), arguments(attention)["position"]
    return (
        (given["dim"], given["step"], given["self"].dtype, given["src"].dtype) == (1, 1, dtype, dtype)
        and given["start"] is not None
        and same_shape([given["start"], given["src"].shape[1]], [position, tokens])
    )
