"""Finds the attention that a kernel can compute."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from turbine_te.backends.iree.kernel_calls.call import FLOATS, has_fixed_sizes, is_empty
from turbine_te.dynamo.nodes import arguments, value_of
from turbine_te.dynamo.sizes import SYMBOLIC, same_shape
from turbine_te.kernels.kernel import MAX_HEAD_DEPTH

aten = torch.ops.aten


@dataclass(frozen=True)
class AttentionCall:
    operands: tuple[Node, Node, Node]  # query, key and value, of rank 3 or 4
    mask: Node | None
    scale: float
    causal: bool


def find_attention(node: Node) -> AttentionCall | None:
    if node.target is not aten.scaled_dot_product_attention.default:
        return None
    given = arguments(node)
    operands, scale = (given["query"], given["key"], given["value"]), given["scale"]
    if not _applies(*value_of(operands)) or isinstance(scale, SYMBOLIC):
        return None
    # An axis along which the mask was expanded need not be stored.
    mask = given["attn_mask"]
    while mask is not None and mask.target is aten.expand.default:
        mask = mask.args[0]
    scale = int(value_of(given["query"]).shape[-1]) ** -0.5 if scale is None else scale
    key, value = map(_unrepeated, operands[1:])
    if key and value and same_shape(value_of(key).shape[:-1], value_of(value).shape[:-1]):
        operands = operands[0], key, value
    return AttentionCall(operands, mask, scale, given["is_causal"])


def _unrepeated(node: Any) -> Node | None:
    """The keys or values before each head was repeated for the queries that share it."""
    chain = [node]
    for op in (aten.reshape.default, aten.expand.default, aten.unsqueeze.default):
        if chain[-1].target is not op:
            return None
        chain.append(chain[-1].args[0])
    merged, repeated, _, source = (each.shape for each in value_of(chain))
    if not len(merged) == len(source) == len(repeated) - 1 == 4 or chain[2].args[1] not in (2, -3):
        return None
    keeps_the_rest = same_shape([merged[0], *merged[2:]], [source[0], *source[2:]])
    return chain[3] if keeps_the_rest and same_shape([*repeated[:2], *repeated[3:]], source) else None


def _applies(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> bool:
    if query.dtype not in FLOATS or not query.ndim == key.ndim == value.ndim in (3, 4):
        return False
    return (
        has_fixed_sizes(query.shape[-3], key.shape[-3], query.shape[-1], value.shape[-1])
        and not (is_empty(query) or is_empty(key))
        and max(query.shape[-1], value.shape[-1]) <= MAX_HEAD_DEPTH
        and query.shape[-3] % key.shape[-3] == 0
        and same_shape(query.shape[:-3], key.shape[:-3])
        and same_shape(key.shape[:-1], value.shape[:-1])
    )
