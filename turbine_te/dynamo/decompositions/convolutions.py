"""Convolutions. Back ends get those with a fixed floating-point filter; the rest are products of gathered windows."""

import math
from typing import Any

import torch
from torch import Tensor

from turbine_te.dynamo.decompositions.pooling import Sizes, Windows, per_axis
from turbine_te.dynamo.decompositions.tools import trailing
from turbine_te.dynamo.rewrite import Rules
from turbine_te.dynamo.sizes import static

aten = torch.ops.aten


def as_product(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Tensor:
    rank, (batch, channels) = weight.ndim - 2, x.shape[:2]
    if transposed:
        weight = weight.unflatten(0, (groups, channels // groups)).transpose(1, 2).flatten(0, 1)
    settings, counts = per_axis(rank, stride, padding, dilation, output_padding), []
    for axis, step, margin, gap, extra in zip(range(-rank, 0), *settings, strict=True):
        size, reach, taps = x.shape[axis], gap * (weight.shape[axis] - 1), torch.arange(weight.shape[axis]) * gap
        if transposed:
            counts.append((size - 1) * step - 2 * margin + reach + extra + 1)
            spaced = trailing(torch.arange(counts[-1]), 1) + margin - taps
            places = torch.where(spaced % step == 0, spaced // step, -1)
        else:
            counts.append((size + 2 * margin - reach - 1) // step + 1)
            places = trailing(torch.arange(counts[-1]), 1) * step - margin + taps
        windows = Windows(axis, places)
        x = torch.where(windows.spread((places >= 0) & (places < size)), windows.read(x), 0)
        x = x.movedim(axis, 2).flatten(1, 2)  # the taps join the channels
    depth, filters = math.prod(weight.shape[1:]), weight.shape[0]
    product = weight.reshape(groups, filters // groups, depth) @ x.reshape(batch, groups, depth, math.prod(counts))
    product = product.reshape(batch, filters, *counts)
    return product if bias is None else product + trailing(bias, rank)


def _convolution(x: Tensor, weight: Tensor, *settings: Any) -> Any:
    bias, stride, padding, dilation, transposed, output_padding, groups = settings
    given = per_axis(weight.ndim - 2, stride, padding, dilation, output_padding)
    is_fixed = all(static(size) for size in (*weight.shape, groups, *(each + 1 for each in given[1])))
    overhangs = any(extra >= step for extra, step in zip(given[3], given[0], strict=True))
    if not is_fixed or overhangs or x.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return as_product(x, weight, *settings)
    if given != list(map(list, (stride, padding, dilation, output_padding))):
        return aten.convolution(x, weight, bias, *given[:3], transposed, given[3], groups)
    return NotImplemented


def _gradients(gradient: Tensor, x: Tensor, weight: Tensor, _bias_shape: Any, *settings: Any) -> tuple[Tensor, ...]:
    """Of the input, the weight and the bias. For the weight's, the batch and the channels change places."""
    stride, padding, dilation = per_axis(x.ndim - 2, *settings[:3])
    transposed, _, groups = settings[3:6]
    extra = [0 if transposed else step - 1 for step in stride]
    of_input = aten.convolution(gradient, weight, None, stride, padding, dilation, not transposed, extra, groups)
    large, small = (gradient, x) if transposed else (x, gradient)
    large = large.unflatten(1, (groups, weight.shape[1])).transpose(0, 2).flatten(1, 2)
    of_weight = aten.convolution(large, small.transpose(0, 1), None, dilation, padding, stride, False, [0], groups)
    of_input, of_weight = (
        each[tuple(map(slice, like.shape))] for each, like in ((of_input, x), (of_weight.transpose(0, 1), weight))
    )
    return of_input, of_weight, gradient.sum([0, *range(2, x.ndim)])


RULES: Rules = {
    aten.convolution_backward.default: _gradients,
    aten.convolution.default: _convolution,
    aten._convolution.default: lambda *args: aten.convolution(*args[:9]),
}
