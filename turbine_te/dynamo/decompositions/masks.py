"""Indexing by masks. A read comes down to `nonzero`. A write needs no data-dependent size."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from turbine_te.dynamo.decompositions.tools import check, is_one, own_indices, trailing
from turbine_te.dynamo.rewrite import Rules, as_is
from turbine_te.dynamo.unbacked import fitted

aten = torch.ops.aten
Indices = Sequence[Tensor | None]
_MISFIT = "the values that are assigned through a mask are not as many as it selects"


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def where_true(mask: Tensor) -> Tensor:
    """Flat positions."""
    return mask.reshape(-1).nonzero().reshape(-1)


@own_indices
def coordinates(flat: Tensor, shape: Sequence[int]) -> list[Tensor]:
    return [flat // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]


def _nonzero(x: Tensor) -> Any:
    """Back ends get a vector of booleans."""
    if x.ndim == 1 and x.dtype == torch.bool:
        return as_is(aten.nonzero.default, x)
    flat = where_true(x if x.dtype == torch.bool else x != 0)
    return torch.stack(coordinates(flat, x.shape), 1) if x.ndim else flat.new_zeros(flat.shape[0], 0)


@own_indices
def first_true(mask: Tensor, count: int) -> Tensor:
    """The first `count` positions at which a vector is true, and then -1."""
    ranks = mask.long().cumsum(0) - 1
    slots = torch.where(mask & (ranks < count), ranks, count)  # the rest go to a spare slot
    return torch.full((count + 1,), -1).scatter(0, slots, torch.arange(mask.shape[0]))[:count]


def _nonzero_static(x: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    flat = first_true(x.reshape(-1) != 0, size)
    return torch.where(trailing(flat < 0, 1), fill_value, torch.stack(coordinates(flat, x.shape), 1))


@own_indices
def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return x.reshape(-1).index_select(0, where_true(mask))


def _with_fitting_masks(x: Tensor, indices: Indices) -> Indices:
    """Tracing does not compare a mask's shape with that of the axes that it indexes."""
    axis, found = 0, list(indices)
    for place, index in enumerate(indices):
        if index is not None and _is_mask(index):
            shape = x.shape[axis : axis + index.ndim]
            if not all(guard_or_false(own == wanted) for own, wanted in zip(index.shape, shape, strict=True)):
                found[place] = fitted(index, shape, "a mask's shape differs from that of the tensor that it indexes")
        axis += index.ndim if index is not None and _is_mask(index) else 1
    return found


def _only_mask(indices: Indices) -> tuple[int, Tensor] | None:
    """The first axis and the mask, if nothing else is indexed."""
    (axis, index), *others = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    return (axis, index.bool()) if _is_mask(index) and not others else None


def _without_masks(indices: Indices) -> list[Tensor | None]:
    """Each mask becomes an index for each of its axes. These must be as long as the other indices, or of length 1."""
    lengths = [each.shape[-1] for each in indices if each is not None and each.ndim and not _is_mask(each)]
    lengths = [length for length in lengths if not is_one(length)]
    plain: list[Tensor | None] = []
    for index in indices:
        if index is None or not _is_mask(index):
            plain.append(index)
            continue
        flat = where_true(index.bool())
        lengths.append(flat.shape[0])
        flat = _stretched(flat, 0, lengths[0], "a mask selects another number of elements than the indices beside it")
        plain += coordinates(flat, index.shape)
    return plain


@own_indices
def _stretched(x: Tensor, dim: int, length: int, message: str) -> Tensor:
    """Broadcasts an axis whose size is known only at run time."""
    if is_one(x.shape[dim]) or statically_known_true(x.shape[dim] == length):
        return x
    return _spread(x, dim, torch.arange(length), torch.full((), length), message)


def _spread(x: Tensor, dim: int, ranks: Tensor, count: Tensor, message: str) -> Tensor:
    size = torch.full((), x.shape[dim])
    check((size == count) | (size == 1), message)
    return _padded(x, dim).index_select(dim, torch.minimum(ranks, size - 1).clamp(min=0))


def _padded(x: Tensor, dim: int) -> Tensor:
    """With one more element, so that there is one to read."""
    return torch.nn.functional.pad(x, (0, 0) * (x.ndim - 1 - dim) + (0, 1))


def _index(x: Tensor, indices: Indices) -> Any:
    if not any(map(_is_mask, indices)):
        return NotImplemented
    indices = _with_fitting_masks(x, indices)
    if found := _only_mask(indices):
        return _select(x, *found)
    return aten.index(x, _without_masks(indices))


def _merged(x: Tensor, axis: int, mask: Tensor) -> Tensor:
    return x.reshape(*x.shape[:axis], mask.numel(), *x.shape[axis + mask.ndim :])


@own_indices
def _select(x: Tensor, axis: int, mask: Tensor) -> Tensor:
    return _merged(x, axis, mask).index_select(axis, where_true(mask))


def _index_put(x: Tensor, indices: Indices, values: Tensor, accumulate: bool = False) -> Any:
    if not any(map(_is_mask, indices)):
        return NotImplemented
    indices = _with_fitting_masks(x, indices)
    if found := _only_mask(indices):
        return _assign(x, *found, values.to(x.dtype), accumulate=accumulate)
    plain = _without_masks(indices)
    shape = aten.index(x, plain).shape
    values = values.reshape(values.shape[max(0, values.ndim - len(shape)) :])
    for axis in range(values.ndim):
        values = _stretched(values, axis, shape[axis - values.ndim], _MISFIT)
    return aten.index_put(x, plain, values, accumulate)


@own_indices
def _assign(x: Tensor, axis: int, mask: Tensor, values: Tensor, *, accumulate: bool) -> Tensor:
    merged, flat = _merged(x, axis, mask), mask.reshape(-1)
    values = values.reshape([*[1] * merged.ndim, *values.shape][-merged.ndim :])
    if not is_one(values.shape[axis]):
        values = _spread(values, axis, flat.long().cumsum(0) - 1, flat.sum(), _MISFIT)
    chosen = trailing(flat, merged.ndim - 1 - axis)
    return torch.where(chosen, merged + values if accumulate else values, merged).reshape(x.shape)


@own_indices
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    check(mask.sum() <= source.numel(), "masked_scatter has fewer values than its mask selects")
    ranks = (mask.reshape(-1).long().cumsum(0) - 1).clamp(0, source.numel())
    return torch.where(mask, _padded(source.reshape(-1), 0).index_select(0, ranks).reshape(x.shape), x)


RULES: Rules = {
    aten.nonzero.default: _nonzero,
    aten.nonzero_static.default: _nonzero_static,
    aten.masked_select.default: _masked_select,
    aten.masked_scatter.default: _masked_scatter,
    aten.index.Tensor: _index,
    aten.index_put.default: _index_put,
}
