"""Finds the writes that lead to an attention over a cache, which its kernels can make themselves."""

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from turbine_te.backends.iree.kernel_calls.rotation import Rotation, find_rotation
from turbine_te.dynamo.nodes import arguments, value_of
from turbine_te.dynamo.sizes import same_shape

aten = torch.ops.aten


class Append(NamedTuple):
    writes: list[Node]  # the keys and the values, once written
    old: list[Node]
    query: Node
    key: Node
    value: Node
    # Cosines and sines. If there are any, the query and the key are not yet rotated, and have their heads first.
    angles: tuple[Node, Node] | None = None


def find_append(attention: Node) -> Append | None:
    given = arguments(attention)
    writes, dtype = [given["keys"], given["values"]], value_of(given["values"]).dtype
    if writes[0] is writes[1] or not all(_appends(each, attention, dtype) for each in writes):
        return None
    (keys, key), (values, value) = (each.args[:2] for each in writes)
    found = Append(writes, [keys, values], given["query"], key, value)
    of_query, of_key = _rotation(found.query), _rotation(key)
    if of_query and of_key and of_query.angles == of_key.angles:
        return found._replace(query=of_query.x, key=of_key.x, angles=of_key.angles)
    return found


def _appends(write: Any, attention: Node, dtype: torch.dtype) -> bool:
    """Whether it fills the slots of just these tokens, and nothing reads its result before this attention does."""
    if write.target is not aten.slice_scatter.default or min(write.users) is not attention:
        return False
    given, position = value_of(arguments(write)), arguments(attention)["position"]
    return (
        (given["dim"], given["step"], given["self"].dtype, given["src"].dtype) == (1, 1, dtype, dtype)
        and given["start"] is not None
        and same_shape([given["start"], given["src"].shape[1]], [position, value_of(attention).shape[1]])
    )


def _rotation(node: Any) -> Rotation | None:
    """`node` is `[1, tokens, heads, depth]`."""
    if node.target is not aten.permute.default or list(node.args[1]) != [0, 2, 1, 3]:
        return None
    found, (_, tokens, _, depth) = find_rotation(node.args[0]), value_of(node).shape
    return found if found and same_shape(value_of(found.angles[0]).shape, (1, 1, tokens, depth)) else None
