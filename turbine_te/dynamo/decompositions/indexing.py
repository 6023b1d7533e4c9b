"""Reads by index. All come down to `gather`, `index_select`, `index` and `embedding`, whose indices are checked."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from turbine_te.dynamo.decompositions.scatters import reduce_rows
from turbine_te.dynamo.decompositions.tools import check, trailing
from turbine_te.dynamo.rewrite import Rules
from turbine_te.dynamo.sizes import static

aten = torch.ops.aten
_BAG_MODES = ("sum", "mean", "amax")


def _gather(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Any:
    if x.ndim and index.ndim:
        return NotImplemented
    return torch.atleast_1d(x).gather(0, torch.atleast_1d(index)).reshape(index.shape)


def _index_select(x: Tensor, dim: int, index: Tensor) -> Any:
    if x.ndim and index.ndim:
        return NotImplemented
    selected = torch.atleast_1d(x).index_select(dim, torch.atleast_1d(index))
    return selected if x.ndim else selected.reshape(())


def _one_hot(x: Tensor, num_classes: int = -1) -> Tensor:
    if static(num_classes) == -1:
        raise NotImplementedError("one_hot needs num_classes")
    check((x >= 0) & (x < num_classes), "a class is out of range for one_hot")
    return (x.unsqueeze(-1) == torch.arange(num_classes)).long()


def _embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> Sequence[Tensor | None]:
    """The other three results serve only the gradient."""
    count, length = offsets.shape[0] - include_last_offset, indices.shape[0]
    check((offsets[:1] == 0) & (offsets[1:] >= offsets[:-1]).all(), "a bag's offsets must start at 0 and never fall")
    starts = torch.zeros(length + 1, dtype=torch.int64).index_add(0, offsets, torch.ones_like(offsets).long())
    # What belongs to no bag goes to a spare one.
    bags = torch.where(indices == padding_idx, count, starts.cumsum(0)[:length] - 1)
    rows = torch.nn.functional.embedding(indices, weight).to(torch.promote_types(weight.dtype, torch.float32))
    rows = rows if per_sample_weights is None else rows * trailing(per_sample_weights, 1)
    reduced = reduce_rows(
        rows.new_zeros(count + 1, weight.shape[1]), 0, bags, rows, _BAG_MODES[mode], include_self=False
    )
    return reduced[:count].to(weight.dtype), None, None, None


def _limit_norms(weight: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Tensor:
    norms = torch.linalg.vector_norm(weight, norm_type, 1, keepdim=True)
    is_used = torch.zeros_like(norms, dtype=torch.bool).index_fill(0, indices.reshape(-1).long(), True)
    return torch.where(is_used & (norms > max_norm), weight * (max_norm / (norms + 1e-7)), weight)


RULES: Rules = {
    aten.embedding_renorm.default: _limit_norms,
    aten.gather.default: _gather,
    aten.index_select.default: _index_select,
    aten.one_hot.default: _one_hot,
    aten._embedding_bag.default: _embedding_bag,
    aten._embedding_bag_forward_only.default: _embedding_bag,
}
