"""Views, copies, padding and constants."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, guard_or_false, statically_known_true

from turbine_te.dynamo.decompositions.tools import example_of, own_indices, positions, read_size, trailing
from turbine_te.dynamo.rewrite import Rules
from turbine_te.dynamo.sizes import static

aten = torch.ops.aten


def _squeeze(x: Tensor, dims: int | Sequence[int] | None = None) -> Tensor:
    listed = range(x.ndim) if dims is None else [dims] if isinstance(dims, int) else dims
    axes = {axis % max(x.ndim, 1) for axis in listed}
    return x.reshape([size for axis, size in enumerate(x.shape) if not (axis in axes and guard_or_false(size == 1))])


def _copy(target: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
    if not isinstance(source, Tensor):
        return torch.full_like(target, source)
    return source.to(target.dtype).reshape(source.shape[max(0, source.ndim - target.ndim) :]).expand(target.shape)


def _split(x: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    starts = [sum(sizes[:index]) for index in range(len(sizes))]
    return [aten.slice.Tensor(x, dim, start, start + size) for start, size in zip(starts, sizes, strict=True)]


def _concatenate(tensors: Sequence[Tensor], dim: int = 0) -> Any:
    """torch promotes the types, and passes over an empty vector whatever the others' rank."""
    dtype = tensors[0].dtype
    for each in tensors:
        dtype = torch.promote_types(dtype, each.dtype)
    parts = [each for each in tensors if static(each.shape[dim if each.ndim > 1 else 0]) != 0] or tensors[:1]
    if len(parts) == len(tensors) > 1 and all(each.dtype == dtype for each in parts):
        return NotImplemented
    return torch.cat([each.to(dtype) for each in parts], dim) if len(parts) > 1 else parts[0].to(dtype)


@own_indices
def _roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    if not dims:
        return _roll(x.reshape(-1), shifts, [0]).reshape(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        x = x.index_select(dim, (torch.arange(x.shape[dim]) - shift) % x.shape[dim])
    return x


@own_indices
def _unfold(x: Tensor, dim: int, size: int, step: int) -> Any:
    if not x.ndim:
        return x.reshape(1)[:size]
    dim %= x.ndim
    index = trailing(torch.arange((x.shape[dim] - size) // step + 1), 1) * step + torch.arange(size)
    return x.index_select(dim, index.reshape(-1)).unflatten(dim, index.shape).movedim(dim + 1, -1)


def _diagonal_length(rows: int, columns: int, offset: int) -> int:
    length: int = torch.sym_max(torch.sym_min(rows + min(offset, 0), columns - max(offset, 0)), 0)
    return length


@own_indices
def _diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    steps = torch.arange(_diagonal_length(x.shape[dim1], x.shape[dim2], offset))
    return x.movedim((dim1, dim2), (-2, -1))[..., steps - min(offset, 0), steps + max(offset, 0)]


@own_indices
def _diagonal_scatter(x: Tensor, source: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    if static(source.shape[-1]) == 0:
        return x
    x = x.movedim((dim1, dim2), (-2, -1))
    rows, columns = positions(x, -2), positions(x, -1)
    steps = (torch.arange(x.shape[-1]) - max(offset, 0)).clamp(0, source.shape[-1])
    line = torch.nn.functional.pad(source.to(x.dtype), (0, 1)).index_select(-1, steps).unsqueeze(-2)
    return torch.where(columns - rows == offset, line, x).movedim((-2, -1), (dim1, dim2))


def _storage_positions(x: Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None) -> Tensor:
    if not x.is_contiguous():
        raise NotImplementedError("a strided view of a tensor that is not contiguous")
    found = torch.full((), 0 if offset is None else offset - int(x.storage_offset()))
    for length, step in zip(size, stride, strict=True):
        found = found.unsqueeze(-1) + torch.arange(length) * step
    return found.reshape(-1)


def _as_strided(x: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None) -> Tensor:
    return x.reshape(-1).index_select(0, _storage_positions(x, size, stride, storage_offset)).reshape(size)


def _as_strided_scatter(
    x: Tensor, source: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
) -> Tensor:
    return x.reshape(-1).scatter(0, _storage_positions(x, size, stride, storage_offset), source.reshape(-1)).view_as(x)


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


def _pad(x: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Any:
    return _pad_circular(x, pad) if mode == "circular" else NotImplemented


@own_indices
def _pad_circular(x: Tensor, pad: Sequence[int]) -> Tensor:
    x = torch.constant_pad_nd(x, [min(each, 0) for each in pad])
    for axis, before, after in zip(range(-1, -x.ndim - 1, -1), pad[::2], pad[1::2], strict=False):
        x = x.index_select(axis, torch.arange(-max(before, 0), x.shape[axis] + max(after, 0)) % x.shape[axis])
    return x


def _pad_constant(x: Tensor, pad: Sequence[int], value: Any = 0) -> Any:
    """Negative padding becomes a slice."""
    if all(statically_known_true(each == 0) for each in pad):
        return x
    if not any(statically_known_true(each < 0) for each in pad):
        return NotImplemented
    x = aten.constant_pad_nd(x, [0 if statically_known_true(each < 0) else each for each in pad], value)
    for axis, *sides in zip(range(-1, -x.ndim - 1, -1), pad[::2], pad[1::2], strict=False):
        before, after = (-each if statically_known_true(each < 0) else 0 for each in sides)
        x = aten.slice.Tensor(x, axis, before, x.shape[axis] - after)
    return x


def _literal(value: Tensor) -> Any:
    """Definitions of ops make small tensors of Python numbers."""
    if isinstance(value, torch._subclasses.FakeTensor):
        return NotImplemented
    with torch.utils._python_dispatch._disable_current_modes():
        numbers = value.reshape(-1).tolist()
    parts = [torch.full((1,), number, dtype=value.dtype) for number in numbers]
    return torch.cat(parts).reshape(value.shape) if parts else torch.zeros(value.shape, dtype=value.dtype)


def _zeros(size: Sequence[int], *_layout: Any, dtype: torch.dtype | None = None, **_placement: Any) -> Tensor:
    return torch.zeros(size, dtype=dtype)


def _full_like(x: Tensor, value: Any, *, dtype: torch.dtype | None = None, **_placement: Any) -> Tensor:
    return torch.full(x.shape, value, dtype=dtype or x.dtype)


RULES: Rules = {
    **dict.fromkeys((aten.view.default, aten.reshape.default, aten._unsafe_view.default), torch.reshape),
    **dict.fromkeys((aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims), _squeeze),
    **dict.fromkeys((aten.empty.memory_format, aten.empty_permuted.default, aten.empty_strided.default), _zeros),
    **dict.fromkeys((aten.as_strided.default, aten.as_strided_copy.default), _as_strided),
    **dict.fromkeys((aten.unfold.default, aten.unfold_copy.default), _unfold),
    aten.detach_copy.default: torch.clone,
    aten.select_copy.int: torch.select,
    aten.slice_copy.Tensor: aten.slice.Tensor,
    aten.split_copy.Tensor: aten.split.Tensor,
    aten.view_copy.default: torch.reshape,
    aten.copy.default: _copy,
    aten.cat.default: _concatenate,
    aten.roll.default: _roll,
    aten.flip.default: lambda x, dims: NotImplemented if x.ndim and dims else x,
    aten.split_with_sizes.default: _split,
    aten.diagonal.default: _diagonal,
    aten.diagonal_scatter.default: _diagonal_scatter,
    aten.as_strided_scatter.default: _as_strided_scatter,
    aten.slice.Tensor: _slice,
    aten.narrow.default: _narrow,
    aten.select.int: _select,
    aten.select_scatter.default: _select_scatter,
    aten.pad.default: _pad,
    aten._pad_circular.default: _pad_circular,
    aten.constant_pad_nd.default: _pad_constant,
    aten.lift_fresh.default: _literal,
    aten.full_like.default: _full_like,
    aten.fill.Scalar: _full_like,
    aten.scalar_tensor.default: lambda value, dtype=None, **_: torch.full((), value, dtype=dtype or torch.float32),
}
