"""Finds the groups of nodes that one kernel can compute. Back ends decide what to do with them."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from turbine_te.dynamo.nodes import arguments
from turbine_te.dynamo.sizes import same_shape

aten = torch.ops.aten
_ACTIVATIONS = {
    aten.relu.default: "relu",
    aten.gelu.default: "gelu",
    aten.sigmoid.default: "sigmoid",
    aten.silu.default: "silu",
    aten.tanh.default: "tanh",
}
_COMBINATIONS = {aten.add.Tensor: "add", aten.mul.Tensor: "mul"}


@dataclass(frozen=True)
class Epilogue:
    """Elementwise steps that are the only use of a node. Each combination takes the next of `others`."""

    steps: tuple[str, ...]
    others: tuple[Node, ...]
    last: Node


def find_epilogue(node: Node, supported: Collection[str]) -> Epilogue:
    found = Epilogue((), (), node)
    while len(found.last.users) == 1:
        (user,) = found.last.users
        if user.target is aten.reshape.default:
            found = Epilogue(found.steps, found.others, user)
            continue
        step, others = _step(found.last, user)
        if step not in supported:
            break
        found = Epilogue((*found.steps, step), (*found.others, *others), user)
    return found


def unreshaped(node: Any) -> Node:
    """The node that holds the same memory, for a kernel that needs no shape."""
    while node.target is aten.reshape.default:
        node = node.args[0]
    return node  # type: ignore[no-any-return]


def _step(value: Node, user: Node) -> tuple[str, list[Node]]:
    if user.target in _ACTIVATIONS:
        is_approximate = arguments(user).get("approximate") == "tanh"
        return "gelu_tanh" if is_approximate else _ACTIVATIONS[user.target], []
    if user.target in _COMBINATIONS and arguments(user).get("alpha", 1) == 1:
        others = [each for each in user.args[:2] if isinstance(each, Node) and each is not value]
        if others:
            mine, theirs = value.meta["val"], others[0].meta["val"]
            if mine.dtype == theirs.dtype and same_shape(mine.shape, theirs.shape):
                return _COMBINATIONS[user.target], others
    return "", []
