"""The scaled matrix product."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from turbine_te.errors import UsageError
from turbine_te.ops import blocks
from turbine_te.ops.registry import pure_op


def _product_like(
    x: Tensor,
    weight: Tensor,
    x_scale: Tensor | None = None,
    weight_scale: Tensor | None = None,
    bias: Tensor | None = None,
    x_block: blocks.Block = None,
    weight_block: blocks.Block = None,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    if x.ndim == 0 or weight.ndim != 2 or x.shape[-1] != weight.shape[1]:
        raise UsageError(f"cannot multiply an input of shape {list(x.shape)} by a weight of shape {list(weight.shape)}")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise UsageError(f"a bias of shape {list(bias.shape)} does not fit a weight of shape {list(weight.shape)}")
    for operand, scale, block in ((x, x_scale, x_block), (weight, weight_scale, weight_block)):
        if scale is not None:
            blocks.check_scale(scale, operand.shape, block)
    return x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=dtype)


@pure_op(_product_like)
def scaled_matmul(
    x: Tensor,
    weight: Tensor,
    x_scale: Tensor | None = None,
    weight_scale: Tensor | None = None,
    bias: Tensor | None = None,
    x_block: Sequence[int] | None = None,
    weight_block: Sequence[int] | None = None,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """`(x * x_scale) @ (weight * weight_scale).T + bias`, summed in float32 and returned as `dtype`.

    `x` is `[..., in]` and `weight` is `[out, in]`; each holds FP8 codes or ordinary floats.
    """
    left, row_scale = _factor(x, x_scale, x_block)
    right, column_scale = _factor(weight, weight_scale, weight_block)
    result = torch.nn.functional.linear(left, right)
    if row_scale is not None:
        result = result * row_scale
    if column_scale is not None:
        result = result * column_scale.reshape(-1)
    return (result if bias is None else result + bias.float()).to(dtype)


def _factor(operand: Tensor, scale: Tensor | None, block: blocks.Block) -> tuple[Tensor, Tensor | None]:
    """A scale that is constant along the sum is applied after it, which keeps each product exact."""
    if scale is None:
        return operand.float(), None
    scale = blocks.spread(scale, operand.shape, block)
    if scale.ndim == 0 or guard_or_false(scale.shape[-1] == 1):
        return operand.float(), scale
    return operand.float() * scale, None
