"""Views, copies and padding."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from turbine_te.dynamo.decompositions.tools import own_indices, positions, trailing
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


def _pad(x: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Any:
    return _pad_circular(x, pad) if mode == "circular" else NotImplemented


@own_indices
def _pad_circular(x: Tensor, pad: Sequence[int]) -> Tensor:
    x = torch.constant_pad_nd(x, [min(each, 0) for each in pad])
    for axis, before, after in zip(range(-1, -x.ndim - 1, -1), pad[::2], pad[1::2], strict=False):
        x = x.index_select(axis, torch.arange(-max(before, 0), x.shape[axis] + max(after, 0)) % x.shape[axis])
    return x


@own_indices
def _pad_or_cut(x: Tensor, pad: Sequence[int], value: Any) -> Tensor:
    """Given a negative amount at run time, IREE's own padding would write outside its result."""
    for axis, before, after in zip(range(-1, -x.ndim - 1, -1), pad[::2], pad[1::2], strict=False):
        size, places = x.shape[axis], torch.arange(x.shape[axis] + before + after) - before
        x = aten.constant_pad_nd(x, (0, 0) * (-axis - 1) + (0, 1), value)
        x = x.index_select(axis, torch.where((places >= 0) & (places < size), places, size))
    return x


def _pad_constant(x: Tensor, pad: Sequence[int], value: Any = 0) -> Any:
    """Negative padding becomes a slice."""
    if all(statically_known_true(each == 0) for each in pad):
        return x
    if all(statically_known_true(each >= 0) for each in pad):
        return NotImplemented
    if not all(statically_known_true(each >= 0) or statically_known_true(each < 0) for each in pad):
        return _pad_or_cut(x, pad, value)
    x = aten.constant_pad_nd(x, [0 if statically_known_true(each < 0) else each for each in pad], value)
    for axis, *sides in zip(range(-1, -x.ndim - 1, -1), pad[::2], pad[1::2], strict=False):
        before, after = (-each if statically_known_true(each < 0) else 0 for each in sides)
        x = aten.slice.Tensor(x, axis, before, x.shape[axis] - after)
    return x


RULES: Rules = {
    **dict.fromkeys((aten.view.default, aten.reshape.default, aten._unsafe_view.default), torch.reshape),
    **dict.fromkeys((aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims), _squeeze),
    **dict.fromkeys((aten.as_strided.default, aten.as_strided_copy.default), _as_strided),
    **dict.fromkeys((aten.unfold.default, aten.unfold_copy.default), _unfold),
    aten.detach_copy.default: torch.clone,
    aten.view_copy.default: torch.reshape,
    aten.copy.default: _copy,
    aten.cat.default: _concatenate,
    aten.roll.default: _roll,
    aten.flip.default: lambda x, dims: NotImplemented if x.ndim and dims else x,
    aten.diagonal.default: _diagonal,
    aten.diagonal_scatter.default: _diagonal_scatter,
    aten.as_strided_scatter.default: _as_strided_scatter,
    aten.pad.default: _pad,
    aten._pad_circular.default: _pad_circular,
    aten.constant_pad_nd.default: _pad_constant,
}
