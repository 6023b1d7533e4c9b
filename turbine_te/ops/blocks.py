"""The geometry of scales that each cover a block of elements."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from turbine_te.errors import UsageError

Block = Sequence[int] | None


def scale_shape(shape: Sequence[int], block: Block) -> list[int]:
    """One entry for each block; the last block along an axis may be partial."""
    pairs = zip(shape, per_axis(block, len(shape)), strict=True)
    return [1 if length == 0 else size if length == 1 else (size + length - 1) // length for size, length in pairs]


def per_axis(block: Block, rank: int) -> list[int]:
    block = list(block or ())
    if len(block) > rank or any(length < 0 for length in block):
        raise UsageError(f"block {block} does not fit a tensor of rank {rank}")
    return [1] * (rank - len(block)) + block


def check_scale(scale: Tensor, shape: Sequence[int], block: Block) -> None:
    expected = scale_shape(shape, block)
    pairs = zip(reversed(scale.shape), reversed(expected), strict=False)
    if scale.ndim > len(expected) or any(
        not guard_or_false(size == 1) and guard_or_false(size != wanted) for size, wanted in pairs
    ):
        raise UsageError(
            f"a scale of shape {list(scale.shape)} does not fit a tensor of shape {list(shape)} with block {block}: "
            f"it must broadcast to {expected}"
        )


def spread(scale: Tensor, shape: Sequence[int], block: Block) -> Tensor:
    """A float32 scale that broadcasts against a tensor of that shape."""
    scale = scale.float()
    for axis, length in enumerate(block or (), start=-len(block or ())):
        if length > 1 and scale.ndim >= -axis and not guard_or_false(scale.shape[axis] == 1):
            scale = scale.repeat_interleave(length, axis).narrow(axis, 0, shape[axis])
    return scale


def finite_amax(x: Tensor, block: Block) -> Tensor:
    """The largest finite magnitude in each block, so that one NaN or infinity does not spoil its neighbours."""
    magnitude = x.float().abs()
    magnitude = torch.where(magnitude < torch.inf, magnitude, 0.0)
    counts = scale_shape(x.shape, block)
    if guard_or_false(x.numel() == 0):
        return magnitude.new_zeros(counts)
    for axis, length in reversed(list(enumerate(per_axis(block, x.ndim)))):
        if length == 0:
            magnitude = magnitude.amax(axis, keepdim=True)
        elif length > 1:
            padding = (0, 0) * (x.ndim - 1 - axis) + (0, counts[axis] * length - x.shape[axis])
            padded = torch.nn.functional.pad(magnitude, padding)
            magnitude = padded.unflatten(axis, (counts[axis], length)).amax(axis + 1)
    return magnitude
