"""Pooling as strided slices, one axis at a time. Both engines' own differ from eager in the less usual forms."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from turbine_te.dynamo.decompositions.pooling import Slide, averaging, slides
from turbine_te.dynamo.decompositions.tools import has_half_precision, limits
from turbine_te.dynamo.rewrite import Rules

aten = torch.ops.aten


def _combine(x: Tensor, slide: Slide, how: Callable[[Tensor, Tensor], Tensor], filler: float) -> Tensor:
    # In ceil mode the last window may start inside the input and end past the padding.
    padded = pad(x, (0, 0) * (-slide.axis - 1) + (slide.padding, slide.padding + slide.stride - 1), value=filler)
    reach, starts = (slide.steps - 1) * slide.stride + 1, range(0, slide.size * slide.dilation, slide.dilation)
    slices: list[Tensor] = [aten.slice.Tensor(padded, slide.axis, at, at + reach, slide.stride) for at in starts]
    return reduce(how, slices)


def _max_pool(rank: int, x: Tensor, *settings: Any) -> Tensor:
    for slide in slides(rank, x, *settings):
        x = _combine(x, slide, torch.maximum, limits(x.dtype)[0])
    return x


def _average_pool(rank: int, x: Tensor, *settings: Any) -> Tensor:
    total, (each_axis, divisor) = x.float() if has_half_precision(x) else x, averaging(rank, x, *settings)
    for slide in each_axis:
        total = _combine(total, slide, torch.add, 0)
    return (total / divisor).to(x.dtype) if x.is_floating_point() else total.div(divisor, rounding_mode="trunc")


RULES: Rules = {
    aten.max_pool1d.default: partial(_max_pool, 1),
    aten.max_pool2d.default: partial(_max_pool, 2),
    aten.max_pool3d.default: partial(_max_pool, 3),
    aten.avg_pool2d.default: partial(_average_pool, 2),
    aten.avg_pool3d.default: partial(_average_pool, 3),
}
