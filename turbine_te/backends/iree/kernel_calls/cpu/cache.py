"""Calls of the kernels that work on a cache. They read only its filled slots, where those lie."""

from typing import Any

import torch
from torch.fx import Node

from turbine_te.backends.iree.kernel_calls.cache import find_append
from turbine_te.backends.iree.kernel_calls.call import FLOATS, KernelCaller, calling, has_fixed_sizes
from turbine_te.dynamo.nodes import arguments, value_of
from turbine_te.dynamo.program import Function, Outputs
from turbine_te.dynamo.sizes import number_as_tensor, static
from turbine_te.kernels.cpu.attention import Attention
from turbine_te.kernels.cpu.counter import Counter
from turbine_te.kernels.cpu.decoding import Decoding
from turbine_te.kernels.cpu.eviction import Eviction
from turbine_te.kernels.cpu.isa import Isa
from turbine_te.kernels.kernel import MAX_HEAD_DEPTH
from turbine_te.ops.cache import filled


def replace_cached_attention(function: Function, isa: Isa, node: Node) -> None:
    given = arguments(node)
    query, keys, values = value_of([given["query"], given["keys"], given["values"]])
    _, tokens, heads, depth = query.shape
    applies = (
        {query.dtype, keys.dtype} <= set(FLOATS)
        and keys.dtype == values.dtype
        and has_fixed_sizes(heads, depth, *values.shape)
        and max(depth, values.shape[3]) <= MAX_HEAD_DEPTH
    )
    if not applies or static(given["position"] + tokens) is not None:
        return
    shared = {"heads": int(heads), "key_heads": values.shape[2], "depth": int(depth), "value_depth": values.shape[3]}
    shared |= {name: given[name] for name in ("scale", "window", "soft_cap")}
    with calling(function, node) as caller:
        attend = _attend_one if static(tokens) == 1 else _attend_many
        caller.recorder.replace(node, attend(caller, isa, node, shared))


def _attend_one(caller: KernelCaller, isa: Isa, node: Node, shared: dict[str, Any]) -> torch.Tensor:
    given, append, values, example = arguments(node), find_append(node), caller.recorder.values, value_of(node)
    cache = value_of(given["values"])
    kernel = Decoding(
        isa,
        capacity=int(cache.shape[1]),
        query_dtype=example.dtype,
        dtype=cache.dtype,
        writes=bool(append),
        rotates=bool(append and append.angles),
        **shared,
    )
    if append:
        query, key = values([append.query, append.key])
        if append.angles:
            query, key = query.transpose(1, 2), key.transpose(1, 2)
        tables = [each.float() for each in values(append.angles or ())]
        operands = [query, key, values(append.value), *tables, *values(append.old)]
    else:
        operands = values([given[name] for name in ("query", "keys", "values")])
    writes = append.writes if append else []
    operands.insert(0, number_as_tensor(given["position"]))
    *caches, result = caller.call(
        kernel, [], operands, [(each.shape, each.dtype) for each in value_of([*writes, node])]
    )
    for write, written in zip(writes, caches, strict=True):
        caller.recorder.replace(write, written)
    return result


def _attend_many(caller: KernelCaller, isa: Isa, node: Node, shared: dict[str, Any]) -> torch.Tensor:
    given = arguments(node)
    query, keys, values = caller.recorder.values([given[name] for name in ("query", "keys", "values")])
    tokens, dtype = query.shape[1], torch.float32  # the op promises weights that are not rounded
    kernel = Attention(isa, dtype, 1, static(tokens), None, causal=True, mask=None, follows_cache=True, **shared)
    length = given["position"] + tokens
    if keys.dtype != dtype:
        keys, values = (filled(each, length).float() for each in (keys, values))
    return caller.call(kernel, [1, tokens, length], (query.float(), keys, values), [(value_of(node).shape, dtype)])[0]


def replace_move(function: Function, isa: Isa, node: Node) -> None:
    given, example = arguments(node), value_of(node)
    is_one_cache = has_fixed_sizes(*example.shape) and example.shape[0] == 1
    if example.dtype not in FLOATS or not is_one_cache or given["interleaved"]:
        return
    with calling(function, node) as caller:
        cache, move, angles = caller.recorder.values([given[name] for name in ("cache", "move", "angles")])
        tables = [] if angles is None else [torch.cat([each, each]).float() for each in (angles.cos(), angles.sin())]
        _, capacity, heads, depth = map(int, cache.shape)
        kernel = Eviction(isa, capacity, heads, depth, len(tables[0]) if tables else 0, cache.dtype)
        (moved,) = caller.call(kernel, [], [move.long(), *tables, cache], [(cache.shape, cache.dtype)])
        caller.recorder.replace(node, moved)


def count_in_place(function: Function, isa: Isa) -> None:
    """Keeps a cache's length in the same memory for good. IREE then records a token's commands once, not per call."""
    results, updates, status = function.outputs
    with calling(function, function.graph.output_node()) as caller:

        def stored(old: Node, new: Node) -> Node:
            if old is new or (value_of(old).dtype, value_of(old).ndim) != (torch.int64, 0):
                return new
            (written,) = caller.call(Counter(isa), [], caller.recorder.values([new, old]), [((), torch.int64)])
            return caller.recorder.node_of(written)

        function.outputs = Outputs(results, [(old, stored(old, new)) for old, new in updates], status)
