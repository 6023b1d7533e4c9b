"""The order of a tensor's axes in memory."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.fx.experimental.symbolic_shapes import optimization_hint

from turbine_te.dynamo.sizes import static


def memory_order(value: Any) -> list[int]:
    """From the outermost in. An axis whose stride says nothing stays where it is, and a number has none."""
    if not isinstance(value, Tensor):
        return []
    strides = [optimization_hint(stride) for stride in value.stride()]
    telling = [axis for axis, size in enumerate(value.shape) if static(size) not in (0, 1) and strides[axis]]
    ordered = iter(sorted(telling, key=lambda axis: -strides[axis]))
    return [next(ordered) if axis in telling else axis for axis in range(value.ndim)]


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)
