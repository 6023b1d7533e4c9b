"""The geometry of advanced indexing."""

from collections.abc import Sequence

import torch
from torch import Tensor


def axis_indices(x: Tensor, indices: Sequence[Tensor | None]) -> list[Tensor]:
    """An index tensor for each axis up to the last indexed one. Together they broadcast to the shape selected."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    rank = max(given) + 1
    whole = [axis for axis in range(rank) if axis not in given]
    # The index tensors' axes stay where they are if they are adjacent, and otherwise come first.
    are_adjacent = rank - min(given) == len(given)
    index_rank = max(index.ndim for index in given.values())
    terms = {axis: index[(..., *[None] * (0 if are_adjacent else len(whole)))] for axis, index in given.items()}
    for place, axis in enumerate(whole):
        later = len(whole) - 1 - place + (index_rank if are_adjacent else 0)
        terms[axis] = torch.arange(x.shape[axis])[(..., *[None] * later)]
    return [terms[axis] for axis in range(rank)]
