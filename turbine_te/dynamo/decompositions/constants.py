"""Tensors that are made of numbers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from turbine_te.dynamo.decompositions.tools import example_of
from turbine_te.dynamo.rewrite import Rules
from turbine_te.dynamo.sizes import static

aten = torch.ops.aten


def _literal(value: Tensor) -> Any:
    """Definitions of ops make small tensors of Python numbers."""
    if isinstance(value, torch._subclasses.FakeTensor):
        return NotImplemented
    with torch.utils._python_dispatch._disable_current_modes():
        numbers = value.reshape(-1).tolist()
    parts = [torch.full((1,), number, dtype=value.dtype) for number in numbers]
    return torch.cat(parts).reshape(value.shape) if parts else torch.zeros(value.shape, dtype=value.dtype)


def _linspace(start: Any, end: Any, steps: int, *, dtype: torch.dtype | None = None, **_placement: Any) -> Any:
    """For integers, eager cuts the ends to whole numbers first, and counts from the nearer end in float64."""
    if dtype is None or dtype.is_floating_point or dtype.is_complex:
        return NotImplemented
    ends = (each if isinstance(each, Tensor) else torch.full((), each, dtype=torch.float64) for each in (start, end))
    first, last = (each.double().trunc() for each in ends)
    places, step = torch.arange(steps), (last - first) / torch.sym_max(steps - 1, 1)
    is_early = (places < steps // 2) | (places == 0)
    return torch.where(is_early, first + step * places.double(), last - step * (steps - 1 - places).double()).to(dtype)


def _arange(start: Any, end: Any, step: Any = 1, *, dtype: torch.dtype | None = None, **_placement: Any) -> Any:
    """Engines get the length wrong for some steps, let rounding errors add up, and lack narrow types."""
    is_whole = all(isinstance(each, int | torch.SymInt) for each in (start, end, step))
    if is_whole and dtype in (None, torch.int64) and static(step) == 1:
        return NotImplemented
    counts = torch.arange(example_of(aten.arange.start_step, start, end, step, dtype=dtype).shape[0])
    dtype = dtype or (torch.int64 if is_whole else torch.get_default_dtype())
    return ((counts if is_whole else counts.double()) * step + start).to(dtype)


def _zeros(size: Sequence[int], *_layout: Any, dtype: torch.dtype | None = None, **_placement: Any) -> Tensor:
    return torch.zeros(size, dtype=dtype)


def _full_like(x: Tensor, value: Any, *, dtype: torch.dtype | None = None, **_placement: Any) -> Tensor:
    return torch.full(x.shape, value, dtype=dtype or x.dtype)


RULES: Rules = {
    **dict.fromkeys((aten.empty.memory_format, aten.empty_permuted.default, aten.empty_strided.default), _zeros),
    **{getattr(aten.linspace, form): _linspace for form in aten.linspace.overloads() if "out" not in form},
    aten.arange.start_step: _arange,
    aten.lift_fresh.default: _literal,
    aten.full_like.default: _full_like,
    aten.fill.Scalar: _full_like,
    aten.scalar_tensor.default: lambda value, dtype=None, **_: torch.full((), value, dtype=dtype or torch.float32),
}
