"""Makes it an error, as in eager, to choose more elements than an axis has. Tracing checks only some such ops."""

from typing import Any

import torch

from turbine_te.dynamo.nodes import arguments, value_of
from turbine_te.dynamo.passes.check_indices import require
from turbine_te.dynamo.program import Function
from turbine_te.dynamo.rewrite import recording
from turbine_te.dynamo.sizes import static

aten = torch.ops.aten
_MEDIANS_OF_ALL = (aten.median.default, aten.nanmedian.default)  # of no floats, they are NaN
_CHOICES = (
    *(aten.max.default, aten.min.default, aten.aminmax.default, aten.topk.default, aten.kthvalue.default),
    *(aten.mode.default, aten.median.dim, aten.nanmedian.dim, *_MEDIANS_OF_ALL),
)


def check_choices(function: Function) -> None:
    for node in [node for node in function.graph.nodes if node.target in _CHOICES]:
        given: Any = value_of(arguments(node))
        x, dim, count = given["self"], given.get("dim"), given.get("k", 1)
        size = x.numel() if dim is None or not x.ndim else x.shape[dim]
        is_fixed = static(size) is not None and static(count) is not None
        if not is_fixed and not (node.target in _MEDIANS_OF_ALL and x.is_floating_point()):
            with recording(function, node):
                require(
                    function, lambda size, count: size >= count, (size, count), f"{node.target} has too few elements"
                )
