"""Sampling at given coordinates, and antialiased resizing."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial, reduce

import torch
from torch import Tensor

from turbine_te.dynamo.decompositions.pooling import Windows
from turbine_te.dynamo.decompositions.tools import in_float, own_indices, trailing
from turbine_te.dynamo.rewrite import Rules

aten = torch.ops.aten
_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def _triangle(distance: Tensor) -> Tensor:
    return (1 - distance.abs()).clamp(min=0)


def _cubic(slope: float, distance: Tensor) -> Tensor:
    x = distance.abs()
    near, far = ((slope + 2) * x - (slope + 3)) * x * x + 1, (((x - 5) * x + 8) * x - 4) * slope
    return torch.where(x < 1, near, torch.where(x < 2, far, 0))


def _padded(place: Tensor, size: int, padding: int, align_corners: bool) -> Tensor:
    if padding == _REFLECTION:
        start, span = (0, place.new_full((), size - 1)) if align_corners else (-0.5, place.new_full((), size))
        phase = (place - start).abs().fmod(2 * span)
        place = torch.where(span == 0, 0, torch.minimum(phase, 2 * span - phase) + start)
    return place if padding == _ZEROS else place.clamp(0, size - 1)


def _taps(unit: Tensor, size: int, mode: int, padding: int, align_corners: bool) -> list[tuple[Tensor, Tensor]]:
    """The positions along one axis that a sample is made of, each with its weight."""
    place = (unit + 1) / 2 * (size - 1) if align_corners else ((unit + 1) * size - 1) / 2
    if mode == _CUBIC:
        near = [place.floor() + offset for offset in range(-1, 3)]
        return [(_padded(each, size, padding, align_corners), _cubic(-0.75, place - each)) for each in near]
    place = _padded(place, size, padding, align_corners)
    if mode == _NEAREST:
        return [(place.round(), torch.ones_like(place))]
    return [(place.floor(), 1 - (place - place.floor())), (place.floor() + 1, place - place.floor())]


@own_indices
def _sample(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    sizes, points = x.shape[2:], grid.flatten(1, -2).unsqueeze(1)
    each_axis = [_taps(points[..., -1 - axis], size, mode, padding, align_corners) for axis, size in enumerate(sizes)]
    terms = []
    for corner in itertools.product(*each_axis):
        index, is_inside = torch.zeros((), dtype=torch.int64), torch.full((), True)
        for (place, _), size in zip(corner, sizes, strict=True):
            is_inside = is_inside & (place >= 0) & (place < size)
            index = index * size + torch.where(is_inside, place, 0).long().clamp(0, size - 1)
        values = x.flatten(2).gather(2, index.expand(-1, x.shape[1], -1))
        terms.append(torch.where(is_inside, values, 0) * reduce(torch.mul, (weight for _, weight in corner)))
    return torch.unflatten(reduce(torch.add, terms), 2, grid.shape[1:-1])


def _antialiased(
    weigh: Callable[[Tensor], Tensor],
    radius: int,
    x: Tensor,
    output_size: Sequence[int],
    align_corners: bool,
    scales_h: float | None = None,
    scales_w: float | None = None,
) -> Tensor:
    dtype, x = x.dtype, x.to(torch.promote_types(x.dtype, torch.float32))
    for axis, count, factor in ((-1, output_size[1], scales_w), (-2, output_size[0], scales_h)):
        size, steps = x.shape[axis], trailing(torch.arange(count, dtype=x.dtype), 1)
        if align_corners:
            scale = x.new_full((), size - 1) / torch.sym_max(count - 1, 1) * torch.sym_min(count - 1, 1)
        else:
            scale = x.new_full((), 1 / factor) if factor else x.new_full((), size) / count
        stretch, centres = scale.clamp(min=1), scale * (steps + 0.5)
        widest = math.ceil(1 / factor) if factor and not align_corners else size // torch.sym_max(count - 1, 1) + 1
        places = (centres - radius * stretch + 0.5).long().clamp(min=0) + torch.arange(2 * radius * widest + 1)
        is_inside = places < (centres + radius * stretch + 0.5).long().clamp(max=size)
        weights = torch.where(is_inside, weigh((places - centres + 0.5) / stretch), 0)
        total, windows = weights.sum(1, keepdim=True), Windows(axis, places)
        weights = windows.spread(weights / torch.where(total == 0, 1, total))
        x = torch.where(windows.spread(is_inside), windows.read(x) * weights, 0).sum(axis)
        x = (x + 0.5).floor().clamp(0, 255) if dtype == torch.uint8 else x
    return x.to(dtype)


RULES: Rules = {
    aten.grid_sampler_2d.default: in_float(_sample),
    aten.grid_sampler_3d.default: in_float(_sample),
    aten._upsample_bilinear2d_aa.default: partial(_antialiased, _triangle, 1),
    aten._upsample_bicubic2d_aa.default: partial(_antialiased, partial(_cubic, -0.5), 2),
}
