"""Calls an op's `onnx` override."""

from typing import Any

import onnx_ir as ir
from onnxscript import opset19 as op
from torch.fx import Node
from torch.fx.node import map_aggregate
from torch.utils import _pytree as pytree

from turbine_te.backends.onnx.scalars import Scalars
from turbine_te.backends.onnx.values import Values
from turbine_te.dynamo.sizes import SYMBOLIC, expression


def call_override(node: Any, values: Values, scalars: Scalars) -> None:
    """Tensors come and go in the types that the runtime computes in. It binds the nodes that pick the results."""

    def convert(item: Any) -> Any:
        if isinstance(item, SYMBOLIC):
            return item.node.pytype(expression(item)) if expression(item).is_number else scalars(expression(item))
        return values.get(item) if isinstance(item, Node) else item

    _, lowering, *given, _ = node.args
    args, kwargs = map_aggregate(given, convert)
    results = [each for each in pytree.tree_leaves(lowering.onnx(*args, **kwargs)) if each is not None]
    if len(results) != len(node.meta["val"]) or not all(isinstance(each, ir.Value) for each in results):
        raise TypeError(f"its onnx override must return {len(node.meta['val'])} ONNX values, but gave {results}")
    for item in node.users:
        values.bind_result(item, op.Identity(results[item.args[1]]))
