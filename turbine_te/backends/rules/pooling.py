"""Pooling as strided slices, one axis at a time. Both engines' own differ from eager in the less usual forms."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce

import torch
from torch import Tensor
from torch._meta_registrations import pooling_output_shape
from torch.nn.functional import pad

from turbine_te.dynamo.decompositions.pooling import Sizes, per_axis
from turbine_te.dynamo.decompositions.tools import limits
from turbine_te.dynamo.rewrite import Rules

aten = torch.ops.aten


@dataclass(frozen=True)
class _Windows:
    axis: int  # counted from the end
    size: int
    stride: int
    padding: int
    dilation: int
    count: int

    def combine(self, x: Tensor, how: Callable[[Tensor, Tensor], Tensor], filler: float) -> Tensor:
        # In ceil mode the last window may start inside the input and end past the padding.
        padded = pad(x, (0, 0) * (-self.axis - 1) + (self.padding, self.padding + self.stride - 1), value=filler)
        reach = (self.count - 1) * self.stride + 1
        starts = range(0, self.size * self.dilation, self.dilation)
        slices: list[Tensor] = [aten.slice.Tensor(padded, self.axis, at, at + reach, self.stride) for at in starts]
        return reduce(how, slices)


def _windows(
    rank: int, x: Tensor, size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil: bool
) -> list[_Windows]:
    settings = per_axis(rank, size, stride or size, padding, dilation)
    return [
        _Windows(axis, size, step, margin, gap, pooling_output_shape(x.shape[axis], size, margin, step, gap, ceil))
        for axis, size, step, margin, gap in zip(range(-rank, 0), *settings, strict=True)
    ]


def _max_pool(
    rank: int,
    x: Tensor,
    size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> Tensor:
    for windows in _windows(rank, x, size, stride, padding, dilation, ceil_mode):
        x = windows.combine(x, torch.maximum, limits(x.dtype)[0])
    return x


def _average_pool(
    rank: int,
    x: Tensor,
    size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    total, divisor = x.to(torch.promote_types(x.dtype, torch.float32)), torch.ones((), dtype=torch.int64)
    for windows in _windows(rank, x, size, stride, padding, (1,), ceil_mode):
        margin = windows.padding if count_include_pad else 0
        starts = torch.arange(windows.count) * windows.stride - windows.padding
        covered = (starts + windows.size).clamp(max=x.shape[windows.axis] + margin) - starts.clamp(min=-margin)
        total, divisor = windows.combine(total, torch.add, 0), divisor.unsqueeze(-1) * covered
    return (total / (divisor_override or divisor)).to(x.dtype)


RULES: Rules = {
    aten.max_pool1d.default: partial(_max_pool, 1),
    aten.max_pool2d.default: partial(_max_pool, 2),
    aten.max_pool3d.default: partial(_max_pool, 3),
    aten.avg_pool2d.default: partial(_average_pool, 2),
    aten.avg_pool3d.default: partial(_average_pool, 3),
}
