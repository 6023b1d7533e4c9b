"""AOTAutograd spells a model in the ops of torch's own kernels. This restores those that export would have seen."""

import copy
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from turbine_te.dynamo.nodes import arguments

aten = torch.ops.aten


def regrouped(module: GraphModule) -> GraphModule:
    graph = copy.deepcopy(module.graph)
    for node in list(graph.nodes):
        users = list(node.users)
        is_first_only = all(user.target is operator.getitem and user.args[1] == 0 for user in users)
        if node.target in _WITHOUT_EXTRA_RESULTS and is_first_only:
            for user in users:
                user.target, user.args, user.kwargs = _WITHOUT_EXTRA_RESULTS[node.target](arguments(node))
            graph.erase_node(node)
    return GraphModule(module, graph)


def _attention(given: dict[str, Any]) -> Any:
    query, key, value = given["query"], given["key"], given["value"]
    is_grouped = str(query.meta["val"].shape[1]) != str(key.meta["val"].shape[1])
    operands = (query, key, value, _boolean(given["attn_mask"]), given["dropout_p"], given["is_causal"])
    return aten.scaled_dot_product_attention.default, operands, {"scale": given["scale"], "enable_gqa": is_grouped}


def _boolean(mask: Node | None) -> Any:
    """The mask that an additive one was made from."""
    if mask is None or mask.target is not aten.where.self:
        return mask
    choices: Any = mask.args[1:]
    numbers = [each.args[0] for each in choices if each.target is aten.scalar_tensor.default]
    return mask.args[0] if numbers == [0, -math.inf] else mask


def _batch_norm(given: dict[str, Any]) -> Any:
    tensors = [given[name] for name in ("input", "weight", "bias", "running_mean", "running_var")]
    return aten.batch_norm.default, (*tensors, False, given["momentum"], given["eps"], False), {}


def _same_arguments(op: Any) -> Callable[[dict[str, Any]], Any]:
    return lambda given: (op, tuple(given.values()), {})


_WITHOUT_EXTRA_RESULTS: dict[Any, Callable[[dict[str, Any]], Any]] = {
    aten._scaled_dot_product_flash_attention_for_cpu.default: _attention,
    aten._native_batch_norm_legit_no_training.default: _batch_norm,
    aten.native_layer_norm.default: _same_arguments(aten.layer_norm.default),
    aten.max_pool2d_with_indices.default: _same_arguments(aten.max_pool2d.default),
    aten.max_pool3d_with_indices.default: _same_arguments(aten.max_pool3d.default),
}
