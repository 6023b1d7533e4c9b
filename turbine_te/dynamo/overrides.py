"""The graph node for an op that a back end may spell in its own way."""

from collections.abc import Callable, Sequence
from typing import Any

from torch._ops import OpOverload
from torch.fx import Node

from turbine_te.dynamo.program import Function
from turbine_te.ops.lowering import Lowering


def overridden(op: OpOverload, lowering: Lowering, args: Any, kwargs: Any, by_body: Sequence[Any] | None) -> None:
    """Only a node's target. Its value is the op's results and then its written arguments, as a flat list.

    `by_body` is that list as the op's body computes it, so that the body goes through the same passes as all else.
    """
    raise TypeError("an override runs only inside an artifact")


def choose_overrides(function: Function, back_end: str) -> None:
    """Keeps the nodes that have an override for `mlir` or `onnx`, and uses the body of each other one."""
    for node in function.graph.find_nodes(op="call_function", target=overridden):
        _, lowering, _, _, by_body = node.args
        if getattr(lowering, back_end):
            node.update_arg(4, None)
        elif by_body is not None:
            for item in list(node.users):
                item.replace_all_uses_with(by_body[item.args[1]])
                function.graph.erase_node(item)
            function.graph.erase_node(node)


def override_of(node: Node, back_end: str) -> Callable[..., Any] | None:
    return getattr(node.args[1], back_end) if node.target is overridden else None
