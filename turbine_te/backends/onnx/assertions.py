"""Checks at run time. ONNX has no assertion, but a Gather out of range fails, and the error quotes the node's name."""

from collections import ChainMap
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import sympy
import torch
from onnxscript import opset19 as op
from torch.fx import Graph, Node

from turbine_te.backends.onnx.scalars import Scalars
from turbine_te.dynamo.sizes import expression
from turbine_te.runtime.manifest import END_OF_CHECK, VALUE_CHECK


class Assertions:
    """The runtime picks the order of nodes. So a number from a tensor is handed on only once its checks have passed."""

    def __init__(self, graph: Graph, scalars: Scalars, unique: Callable[[str], str], *, enabled: bool) -> None:
        self._pending = dict.fromkeys(
            graph.find_nodes(op="call_function", target=torch.ops.aten._assert_scalar.default)
        )
        self._scalars, self._unique, self._enabled = scalars, unique, enabled
        self._unchecked = Scalars()
        self._unchecked.sources = ChainMap({}, scalars.sources)  # type: ignore[assignment]

    def within(self, region: Graph) -> "Assertions":
        return Assertions(region, self._scalars, self._unique, enabled=self._enabled)

    def check(self, passed: Any, message: str) -> Any:
        """Returns a zero that exists only if the check passes."""
        if not self._enabled:
            return None
        zero = op.Gather(op.Constant(value_ints=[0]), op.Cast(op.Not(passed), to=ir.DataType.INT64))
        zero.producer().name = self._unique(message + END_OF_CHECK)
        return zero

    def translate(self, node: Any) -> Any:
        if node not in self._pending:
            return None
        del self._pending[node]
        message = f"{VALUE_CHECK}a check in the model failed: {node.args[1]}"
        return self.check(self._unchecked(expression(node.args[0])), message)

    def define(self, symbols: list[sympy.Symbol], value: Any, dtype: ir.DataType) -> Any:
        """Makes the symbols stand for `value`, after every check that can now be made. Returns that later value."""
        raw, new = value, [symbol for symbol in symbols if symbol not in self._scalars.sources]
        self._unchecked.sources.update(dict.fromkeys(new, lambda: (raw, dtype)))
        for node in list(filter(self._is_ready, self._pending)) if new else ():
            if (zero := self.translate(node)) is not None:
                value = op.Add(value, op.Cast(zero, to=dtype))
        self._scalars.sources.update(dict.fromkeys(new, lambda: (value, dtype)))
        return value

    def _is_ready(self, node: Node) -> bool:
        return all(symbol in self._unchecked.sources for symbol in expression(node.args[0]).free_symbols)
