"""Parts of a tensor, whose bounds may be known only at run time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from turbine_te.dynamo.decompositions.tools import example_of, own_indices, read_size
from turbine_te.dynamo.rewrite import Rules
from turbine_te.dynamo.sizes import static

aten = torch.ops.aten


def _split(x: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    starts = [sum(sizes[:index]) for index in range(len(sizes))]
    return [aten.slice.Tensor(x, dim, start, start + size) for start, size in zip(starts, sizes, strict=True)]


def _select_scatter(x: Tensor, source: Tensor, dim: int, index: int) -> Tensor:
    if statically_known_true(index >= 0) and statically_known_true(index < x.shape[dim]):
        return x.slice_scatter(source.unsqueeze(dim), dim, index, index + 1)
    if static(index) is not None:  # tracing has made it a condition on the sizes that this one is in range
        start = index if index >= 0 else index + x.shape[dim]
        return x.slice_scatter(source.unsqueeze(dim), dim, start, start + 1)
    return aten.index_put(x, [*[None] * (dim % x.ndim), torch.full((1,), index)], source.unsqueeze(dim))  # type: ignore[no-any-return]


def _select(x: Tensor, dim: int, index: int) -> Any:
    """An index that is known only at run time may be negative, or out of range."""
    if static(index) is not None or (statically_known_true(index >= 0) and statically_known_true(index < x.shape[dim])):
        return NotImplemented
    return aten.index(x, [*[None] * (dim % x.ndim), torch.full((1,), index)]).squeeze(dim)


@own_indices
def _slice(x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    """Where tracing cannot tell a slice's length it makes one up, and may go on to assume what that is."""
    known = set(free_unbacked_symbols((x.shape[dim], 0 if start is None else start, 0 if end is None else end)))
    if not known or known.issuperset(
        free_unbacked_symbols(example_of(aten.slice.Tensor, x, dim, start, end, step).shape[dim])
    ):
        return NotImplemented
    first, last = (
        torch.full((), each) for each in (0 if start is None else start, x.shape[dim] if end is None else end)
    )
    first, last = (torch.where(each < 0, each + x.shape[dim], each).clamp(0, x.shape[dim]) for each in (first, last))
    return x.index_select(dim, first + torch.arange(read_size(((last - first).clamp(min=0) + step - 1) // step)) * step)


def _narrow(x: Tensor, dim: int, start: Any, length: int) -> Any:
    """A slice would be cut short where this is an error."""
    if not isinstance(start, Tensor):
        is_inside = statically_known_true(start >= 0) and statically_known_true(start + length <= x.shape[dim])
        if is_inside or not free_unbacked_symbols((start, length)):
            return NotImplemented
        start = torch.full((), start)
    return x.index_select(dim, torch.where(start < 0, start + x.shape[dim], start) + torch.arange(length))


RULES: Rules = {
    aten.select_copy.int: torch.select,
    aten.slice_copy.Tensor: aten.slice.Tensor,
    aten.split_copy.Tensor: aten.split.Tensor,
    aten.split_with_sizes.default: _split,
    aten.slice.Tensor: _slice,
    aten.narrow.default: _narrow,
    aten.select.int: _select,
    aten.select_scatter.default: _select_scatter,
}
