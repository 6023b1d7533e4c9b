"""Extremes and their positions."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from turbine_te.dynamo.decompositions.tools import positions
from turbine_te.dynamo.rewrite import Rules

aten = torch.ops.aten


def _with_position(reduce: Any, x: Tensor, dim: int | None = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """The extreme and where it first occurs. A NaN is the extreme, which both engines' own searches overlook."""
    source = x.reshape(-1) if dim is None or not x.ndim else x
    axis = (dim or 0) % source.ndim
    extreme = reduce(source, axis, keepdim=True)
    first = torch.where((source == extreme) | (source != source), positions(source, axis), source.shape[axis]).amin(
        axis
    )
    reduced = range(x.ndim) if dim is None else [axis]
    shape = [1 if each in reduced else size for each, size in enumerate(x.shape) if keepdim or each not in reduced]
    return extreme.reshape(shape), first.reshape(shape)


RULES: Rules = {
    aten.max.dim: partial(_with_position, torch.amax),
    aten.min.dim: partial(_with_position, torch.amin),
    aten.argmax.default: lambda *args, **options: _with_position(torch.amax, *args, **options)[1],
    aten.argmin.default: lambda *args, **options: _with_position(torch.amin, *args, **options)[1],
    aten.max.default: torch.amax,
    aten.min.default: torch.amin,
}
