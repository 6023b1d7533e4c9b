"""Pooling over windows that differ in size, or that reports positions. Each axis is gathered and reduced in turn."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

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


class Slide(NamedTuple):
    """Windows of one size, at even steps along an axis."""

    axis: int  # counted from the end
    length: int  # of the axis
    size: int
    stride: int
    padding: int
    dilation: int
    ceil_mode: bool

    @property
    def steps(self) -> int:
        count: int = pooling_output_shape(
            self.length, self.size, self.padding, self.stride, self.dilation, self.ceil_mode
        )
        return count

    def starts(self) -> Tensor:
        return torch.arange(self.steps) * self.stride - self.padding

    def windows(self) -> tuple[Windows, Tensor]:
        """And which of their places are inside."""
        places = trailing(self.starts(), 1) + torch.arange(self.size) * self.dilation
        return Windows(self.axis, places), (places >= 0) & (places < self.length)


def slides(
    rank: int,
    x: Tensor,
    size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> list[Slide]:
    """After `rank`, it takes the arguments of max pooling."""
    settings = zip(
        range(-rank, 0), x.shape[-rank:], *per_axis(rank, size, stride or size, padding, dilation), strict=True
    )
    return [Slide._make((*each, ceil_mode)) for each in settings]


def averaging(
    rank: int,
    x: Tensor,
    size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> tuple[list[Slide], Tensor | int]:
    """The windows of average pooling, whose arguments it takes, and what each window's sum is divided by."""
    each_axis, divisor = slides(rank, x, size, stride, padding, (1,), ceil_mode), torch.ones((), dtype=torch.int64)
    for slide in each_axis:
        starts, margin = slide.starts(), slide.padding if count_include_pad else 0
        covered = (starts + slide.size).clamp(max=slide.length + margin) - starts.clamp(min=-margin)
        divisor = divisor.unsqueeze(-1) * covered
    return each_axis, divisor_override or divisor


def adaptive_windows(axis: int, size: int, count: int) -> tuple[Windows, Tensor]:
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
            windows, is_inside = adaptive_windows(axis, size, count)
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
        x, [adaptive_windows(axis, x.shape[axis], count) for axis, count in enumerate(output_size, -len(output_size))]
    )


def _sliding_maxima(rank: int, x: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    return _maxima(x, [slide.windows() for slide in slides(rank, x, *settings)])


RULES: Rules = {
    aten._adaptive_avg_pool2d.default: in_float(_adaptive_average),
    aten._adaptive_avg_pool3d.default: in_float(_adaptive_average),
    aten.adaptive_max_pool2d.default: _adaptive_maxima,
    aten.adaptive_max_pool3d.default: _adaptive_maxima,
    aten.max_pool2d_with_indices.default: partial(_sliding_maxima, 2),
    aten.max_pool3d_with_indices.default: partial(_sliding_maxima, 3),
}
