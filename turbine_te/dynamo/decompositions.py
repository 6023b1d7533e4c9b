"""The rules that reduce what torch.export captures to the few ops that back ends handle."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions
from torch._ops import OpOverload
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten

# Back ends have kernels or native spellings for these, and take them apart only where they have none.
KEPT_WHOLE = (
    aten.linear.default,
    aten.scaled_dot_product_attention.default,
    aten.layer_norm.default,
    aten.rms_norm.default,
    aten.silu.default,
    aten.max_pool1d.default,
    aten.max_pool2d.default,
    aten.max_pool3d.default,
)
_NEVER_DECOMPOSED = (aten.item.default, aten._assert_async.msg)


class Decompositions(Mapping[Any, Callable[..., Any]]):
    """The given rules, then ours, then torch's down to Core ATen."""

    def __init__(self, rules: Mapping[Any, Callable[..., Any]] | None = None, keep: Sequence[Any] = ()) -> None:
        self._rules = {**_torch_rules(), **_RULES, **(rules or {})}
        self._keep = {*keep, *_NEVER_DECOMPOSED}

    def __getitem__(self, op: Any) -> Callable[..., Any]:
        if isinstance(op, OpOverload) and op not in self._keep:
            if op in self._rules:
                return self._rules[op]
            if op._can_decompose() and not op._schema.is_mutable:
                return op.decompose
        raise KeyError(op)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._rules)

    def __len__(self) -> int:
        return len(self._rules)


@cache
def _torch_rules() -> dict[Any, Callable[..., Any]]:
    beyond_core = [
        aten._native_batch_norm_legit_functional,
        aten._native_batch_norm_legit_no_training,
        aten._native_batch_norm_legit,
        aten.native_group_norm,
        aten.addmv,
        aten.dist,
        aten.fmax,
        aten.fmin,
        aten.hypot,
        aten.narrow_copy,
        aten.permute_copy,
        aten.unbind_copy,
    ]
    core = {op: rule for op, rule in _core_aten_decompositions_post_autograd().items() if not op._schema.is_mutable}  # type: ignore[attr-defined]
    return {**core, **get_decompositions(beyond_core)}


def _matmul(left: Tensor, right: Tensor) -> Any:
    if right.ndim == 2 and left.is_floating_point():
        return torch.nn.functional.linear(left, right.t())
    return aten.matmul.default.decompose(left, right)


def _mm(left: Tensor, right: Tensor) -> Any:
    return torch.nn.functional.linear(left, right.t()) if left.is_floating_point() else NotImplemented


def _addmm(bias: Tensor, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    if (beta, alpha, bias.ndim) == (1, 1, 1) and left.is_floating_point():
        return torch.nn.functional.linear(left, right.t(), bias)
    product = torch.mm(left, right) * alpha
    return product + bias * beta if beta else product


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


def _lstm(*args: Any) -> Any:
    # With oneDNN on, torch would make it one opaque op.
    with torch.backends.mkldnn.flags(enabled=False, deterministic=None, allow_tf32=None, fp32_precision=None):
        return aten.lstm.input.decompose(*args)


def _roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    if not dims:
        return _roll(x.reshape(-1), shifts, [0]).reshape(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        x = x.index_select(dim, (torch.arange(x.shape[dim]) - shift) % x.shape[dim])
    return x


def _storage_positions(x: Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None) -> Tensor:
    if not x.is_contiguous():
        raise NotImplementedError("a strided view of a tensor that is not contiguous")
    positions = torch.full((), 0 if offset is None else offset - int(x.storage_offset()))
    for length, step in zip(size, stride, strict=True):
        positions = positions.unsqueeze(-1) + torch.arange(length) * step
    return positions.reshape(-1)


def _as_strided(x: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None) -> Tensor:
    return x.reshape(-1).index_select(0, _storage_positions(x, size, stride, storage_offset)).reshape(size)


def _as_strided_scatter(
    x: Tensor, source: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
) -> Tensor:
    positions = _storage_positions(x, size, stride, storage_offset)
    return x.reshape(-1).index_put([positions], source.reshape(-1)).reshape(x.shape)


def _select_scatter(x: Tensor, source: Tensor, dim: int, index: int) -> Tensor:
    start = index if statically_known_true(index >= 0) else index % x.shape[dim]
    return x.slice_scatter(source.unsqueeze(dim), dim, start, start + 1)


def _index_put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Any:
    """One value written through a mask needs no data-dependent size."""
    mask, *others = indices[next(axis for axis, index in enumerate(indices) if index is not None) :]
    if others or mask is None or mask.dtype != torch.bool or not statically_known_true(values.numel() == 1):
        return NotImplemented
    mask = mask.reshape(*mask.shape, *[1] * (x.ndim - (len(indices) - 1) - mask.ndim))
    value = values.reshape(()).to(x.dtype)
    return torch.where(mask, x + value if accumulate else value, x)


def _without_wrapping(op: OpOverload, x: Tensor, dim: int, index: Tensor, *args: Any, **kwargs: Any) -> Any:
    """These ops refuse a negative index, which the indexing that they are made of would count from the end."""
    return _torch_rules()[op](x, dim, torch.where(index < 0, x.shape[dim] if x.ndim else 1, index), *args, **kwargs)


def _scatter_mean(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True) -> Any:
    """One back end's own mean rounds integers the wrong way, and the other's is no mean at all."""
    if reduce != "mean":
        return NotImplemented
    hits = torch.zeros_like(x, dtype=torch.int64).scatter_add(dim, index, torch.ones_like(index, dtype=torch.int64))
    total = (x if include_self else torch.where(hits > 0, 0, x)).scatter_add(dim, index, source)
    count = hits + 1 if include_self else hits.clamp(min=1)
    return total / count if x.is_floating_point() else total // count


def _along_no_axis(op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """torch lets a tensor with no axes pass for one with axis 0, and the back ends do not."""
    if x.ndim:
        return _torch_rules()[op](x, *args, **kwargs) if op in _torch_rules() else NotImplemented
    result = op(*tree_map_only(Tensor, lambda each: each.reshape(-1), (x, *args)), **kwargs)
    return tree_map_only(Tensor, lambda each: each.reshape(()), result)


def _literal(value: Tensor) -> Any:
    return NotImplemented if isinstance(value, torch._subclasses.FakeTensor) else _spell_out(value)


def _spell_out(value: Tensor) -> Tensor:
    """Definitions of ops make small tensors of Python numbers."""
    with torch.utils._python_dispatch._disable_current_modes():
        numbers = value.reshape(-1).tolist()
    return torch.cat([torch.full((1,), number, dtype=value.dtype) for number in numbers]).reshape(value.shape)


_ALONG_AN_AXIS = (
    *(aten.sum.dim_IntList, aten.mean.dim, aten.prod.dim_int, aten.any.dim, aten.any.dims, aten.cumsum.default),
    *(aten._softmax.default, aten._log_softmax.default, aten.topk.default, aten.scatter_add.default),
)
_RULES: dict[Any, Callable[..., Any]] = {
    **{op: partial(_along_no_axis, op) for op in _ALONG_AN_AXIS},
    aten.matmul.default: _matmul,
    aten.mm.default: _mm,
    aten.addmm.default: _addmm,
    aten.view.default: torch.reshape,
    aten.reshape.default: torch.reshape,
    aten._unsafe_view.default: torch.reshape,
    aten.squeeze.default: _squeeze,
    aten.squeeze.dim: _squeeze,
    aten.squeeze.dims: _squeeze,
    aten.copy.default: _copy,
    aten.lstm.input: _lstm,
    aten.roll.default: _roll,
    aten.hardtanh.default: lambda x, min_val=-1, max_val=1: x.clamp(min_val, max_val),
    aten.view_copy.default: torch.reshape,
    aten.split_with_sizes.default: _split,
    aten.as_strided.default: _as_strided,
    aten.as_strided_scatter.default: _as_strided_scatter,
    aten.select_scatter.default: _select_scatter,
    aten.index_put.default: _index_put,
    aten.scatter_reduce.two: _scatter_mean,
    **{op: partial(_without_wrapping, op) for op in (aten.index_add.default, aten.index_copy.default)},
    aten.empty_permuted.default: lambda size, _layout, **options: torch.empty(size, **options),
    aten.lift_fresh.default: _literal,
}
