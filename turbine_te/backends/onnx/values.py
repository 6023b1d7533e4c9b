"""The ONNX values of a graph's nodes, in the types that they are stored in and computed in."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset19 as op
from torch.fx import Node
from torch.onnx._internal.exporter._core import torch_dtype_to_onnx_dtype as onnx_dtype

from turbine_te.dynamo.sizes import InputSizes, expression, static
from turbine_te.recipe import FP8_DTYPES

__all__ = ["Values", "onnx_dtype"]


class Values:
    """A node may have a value in several types; each is cast from the first on demand."""

    def __init__(self, sizes: InputSizes, *, widen: bool) -> None:
        self._sizes = sizes
        # onnxruntime has no bfloat16 or FP8 arithmetic, and would compute float16 in float32 itself.
        self._narrow = (*FP8_DTYPES, torch.bfloat16, torch.float16) if widen else ()
        self._values: dict[Node, dict[torch.dtype, Any]] = {}
        self._makers: dict[Node, Callable[[Any], Any]] = {}

    def computed_in(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32 if dtype in self._narrow else dtype

    def bind(self, node: Node, value: Any, dtype: torch.dtype) -> None:
        self._values.setdefault(node, {})[dtype] = self.typed(value, dtype, node.meta["val"].shape)

    def bind_result(self, node: Node, value: Any, dtype: torch.dtype | None = None) -> None:
        """An op may hand back an operand itself, which must keep its own type and shape."""
        is_new = value.shape is None and value.producer()
        self.bind(node, value if is_new else op.Identity(value), dtype or self.computed_in(node.meta["val"].dtype))

    def bind_initializer(self, node: Node, make: Callable[[Any], Any]) -> None:
        """`make` gives the initializer in a shape. It is called only once the node is used."""
        self._makers[node] = make

    def alias(self, node: Node, other: Node) -> None:
        """Lets a region's stored tensor stand for that of the function around it."""
        if other in self._makers:
            self._makers[node] = self._makers[other]
        else:
            self._values[node] = dict(self._values[other])

    def stored_as(self, node: Node, shape: Any) -> Any:
        """A float32 initializer in another shape, or None if the node is not one."""
        is_stored = node in self._makers and node.meta["val"].dtype == torch.float32
        return self._makers[node](shape) if is_stored else None

    def moved_type(self, node: Any) -> torch.dtype:
        """The type in which to gather or reshape it; few of ONNX's operators take FP8."""
        dtype = self.first_type(node)
        return self.computed_in(dtype) if dtype in FP8_DTYPES else dtype

    def first_type(self, node: Any) -> torch.dtype:
        return next(iter(self._forms(node)))

    def get(self, node: Any, dtype: torch.dtype | None = None) -> Any:
        """By default, in the type that it is computed in."""
        dtype, forms = dtype or self.computed_in(node.meta["val"].dtype), self._forms(node)
        if dtype not in forms:
            self.bind(node, op.Cast(next(iter(forms.values())), to=onnx_dtype(dtype)), dtype)
        return forms[dtype]

    def typed(self, value: Any, dtype: torch.dtype, shape: Any) -> Any:
        value.dtype, value.shape = onnx_dtype(dtype), ir.Shape([self.dimension(size) for size in shape])
        return value

    def dimension(self, size: Any) -> int | str:
        return self._sizes.spell(expression(size)) if (known := static(size)) is None else known

    def _forms(self, node: Node) -> dict[torch.dtype, Any]:
        if node not in self._values:
            self.bind(node, self._makers[node](node.meta["val"].shape), node.meta["val"].dtype)
        return self._values[node]
