"""The gradients of pooling and padding. Each element of a result hands its share back to those that it read."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from turbine_te.dynamo.decompositions.pooling import Sizes, Windows, adaptive_windows, averaging
from turbine_te.dynamo.decompositions.tools import in_float, own_indices
from turbine_te.dynamo.rewrite import Rules

aten = torch.ops.aten


@own_indices
def _added_at(values: Tensor, axis: int, places: Tensor, length: int) -> Tensor:
    """A place outside the axis counts as the nearer end."""
    shape = list(values.shape)
    shape[axis] = length
    return aten.index_put(  # type: ignore[no-any-return]
        values.new_zeros(shape), [*[None] * (axis % values.ndim), places.clamp(0, length - 1)], values, True
    )


def _handed_back(gradient: Tensor, x: Tensor, windows: Windows, is_inside: Tensor) -> Tensor:
    axis = windows.axis
    shares = torch.where(windows.spread(is_inside), gradient.unsqueeze(axis), 0).flatten(axis - 1, axis)
    return _added_at(shares, axis, windows.places.reshape(-1), x.shape[axis])


def _of_average(rank: int, gradient: Tensor, x: Tensor, *settings: Any) -> Tensor:
    each_axis, divisor = averaging(rank, x, *settings)
    gradient = gradient / divisor
    for slide in each_axis:
        gradient = _handed_back(gradient, x, *slide.windows())
    return gradient


def _of_adaptive_average(rank: int, gradient: Tensor, x: Tensor) -> Tensor:
    for axis in range(-rank, 0):
        windows, is_inside = adaptive_windows(axis, x.shape[axis], gradient.shape[axis])
        gradient = _handed_back(gradient / windows.spread(is_inside.sum(1)), x, windows, is_inside)
    return gradient


def _of_maximum(rank: int, gradient: Tensor, x: Tensor, *settings: Any) -> Tensor:
    """The last setting is the positions of the maxima."""
    planes = torch.zeros_like(x).flatten(-rank)
    return planes.scatter_add(-1, settings[-1].flatten(-rank), gradient.flatten(-rank)).reshape(x.shape)


def _of_replication(gradient: Tensor, x: Tensor, padding: Sizes) -> Tensor:
    for axis, before in zip(range(-1, -x.ndim - 1, -1), padding[::2], strict=False):
        gradient = _added_at(gradient, axis, torch.arange(gradient.shape[axis]) - before, x.shape[axis])
    return gradient


_POOLING = {
    "avg_pool{}d_backward": in_float(_of_average),
    "_adaptive_avg_pool{}d_backward": in_float(_of_adaptive_average),
    "max_pool{}d_with_indices_backward": _of_maximum,
    "adaptive_max_pool{}d_backward": _of_maximum,
}
RULES: Rules = {
    **{
        getattr(aten, name.format(rank)).default: partial(rule, rank)
        for name, rule in _POOLING.items()
        for rank in (2, 3)
    },
    **{getattr(aten, f"replication_pad{rank}d_backward").default: in_float(_of_replication) for rank in (1, 2, 3)},
}
