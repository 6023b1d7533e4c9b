"""Pooling over windows that differ in size, or that reports positions. Each axis is gathered and reduced in turn."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch._meta_registrations import pooling_output_shape

from turbine_te.dynamo.decompositions.tools import in_float, is_one, limits, own_indices, trailing
from turbine_te.dynamo.rewrite import Rules
from turbine_te.dynamo.sizes import static

aten = torch.ops.aten
Sizes = Sequence[int]


class Windows(NamedTuple):
    axis: int  # counted from the end
    places: Tensor  # a row of positions for each window, which may reach outside the input

    @own_indices
    def read(self, x: Tensor) -> Tensor:
        """The axis becomes two: the windows, and their elements."""
        inside = self.places.clamp(0, x.shape[self.axis] - 1)
        return torch.unflatten(x.index_select(self.axis, inside.reshape(-1)), self.axis, inside.shape)

    def spread(self, table: Tensor) -> Tensor:
        """Makes a tensor of the places' shape broadcast with what `read` gives."""
        return trailing(table, -self.axis - 1)


def per_axis(rank: int, *settings: Sizes) -> list[list[int]]:
    """One value stands for all axes."""
    return [list(each) * (rank // len(each)) for each in settings]


def _adaptive(axis: int, size: int, count: int) -> tuple[Windows, Tensor]:
    steps = trailing(torch.arange(count), 1)
    starts, ends = steps * size // count, ((steps + 1) * size + count - 1) // count
    places = starts + torch.arange(size // count + (0 if static(size % count) == 0 else 2))
    return Windows(axis, places), places < ends


def _adaptive_average(x: Tensor, output_size: Sizes) -> Tensor:
    for axis, count in enumerate(output_size, -len(output_size)):
        size = x.shape[axis]
        if is_one(count) or static(size % count) == 0:
            x = x.unflatten(axis, (count, size // count)).mean(axis)
        else:
            windows, is_inside = _adaptive(axis, size, count)
            x = torch.where(windows.spread(is_inside), windows.read(x), 0).sum(axis) / windows.spread(is_inside.sum(1))
    return x


def _maxima(x: Tensor, each_axis: Sequence[tuple[Windows, Tensor]]) -> tuple[Tensor, Tensor]:
    """With the flat position of the first maximum, or of the last NaN."""
    plane = x.shape[-len(each_axis) :]
    area = math.prod(plane)
    places = torch.arange(area).reshape(plane).expand(x.shape)
    for windows, is_inside in reversed(each_axis):
        values, places, is_inside = windows.read(x), windows.read(places), windows.spread(is_inside)
        x = torch.where(is_inside, values, limits(x.dtype)[0]).amax(windows.axis)
        first = torch.where(is_inside & (values == x.unsqueeze(windows.axis)), places, area).amin(windows.axis)
        places = torch.where(x != x, torch.where(is_inside & (values != values), places, 0).amax(windows.axis), first)
    return x, places


def _adaptive_maxima(x: Tensor, output_size: Sizes) -> tuple[Tensor, Tensor]:
    return _maxima(
        x, [_adaptive(axis, x.shape[axis], count) for axis, count in enumerate(output_size, -len(output_size))]
    )


def _sliding_maxima(
    rank: int,
    x: Tensor,
    size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> tuple[Tensor, Tensor]:
    each_axis = []
    settings = per_axis(rank, size, stride or size, padding, dilation)
    for axis, length, step, margin, gap in zip(range(-rank, 0), *settings, strict=True):
        count = pooling_output_shape(x.shape[axis], length, margin, step, gap, ceil_mode)
        places = trailing(torch.arange(count), 1) * step - margin + torch.arange(length) * gap
        each_axis.append((Windows(axis, places), (places >= 0) & (places < x.shape[axis])))
    return _maxima(x, each_axis)


RULES: Rules = {
    aten._adaptive_avg_pool2d.default: in_float(_adaptive_average),
    aten._adaptive_avg_pool3d.default: in_float(_adaptive_average),
    aten.adaptive_max_pool2d.default: _adaptive_maxima,
    aten.adaptive_max_pool3d.default: _adaptive_maxima,
    aten.max_pool2d_with_indices.default: partial(_sliding_maxima, 2),
    aten.max_pool3d_with_indices.default: partial(_sliding_maxima, 3),
}
