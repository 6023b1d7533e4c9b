"""Spares the row kernel from writing a norm's result when only its codes are used."""

from dataclasses import replace
from typing import Any

from turbine_te.backends.iree.kernel_calls.call import call_kernel
from turbine_te.dynamo.program import Function
from turbine_te.kernels.cuda.rows import Rows


def drop_unused_norms(function: Function) -> None:
    for node in function.graph.find_nodes(op="call_function", target=call_kernel):
        kernel, items = node.args[0], list[Any](node.users)
        if isinstance(kernel, Rows) and kernel.norm and all(item.args[1] > 0 for item in items):
            node.update_arg(0, replace(kernel, stores_norm=False))
            node.meta["val"] = node.meta["val"][1:]
            for item in items:
                item.update_arg(1, item.args[1] - 1)
