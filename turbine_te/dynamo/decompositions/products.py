"""Matrix products, which become `linear` where they can, and the layers and distances that are made of them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from turbine_te.dynamo.decompositions.tools import has_half_precision, in_float, own_indices, read_size
from turbine_te.dynamo.rewrite import Rules
from turbine_te.dynamo.sizes import same_shape, static

aten = torch.ops.aten


def _matmul(left: Tensor, right: Tensor) -> Any:
    return functional.linear(left, right.t()) if right.ndim == 2 and left.is_floating_point() else NotImplemented


def _addmm(bias: Tensor, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    if (beta, alpha) == (1, 1) and same_shape(bias.shape, right.shape[1:]) and left.is_floating_point():
        return functional.linear(left, right.t(), bias)
    return _scaled_sum(bias, left, right, beta, alpha)


def _addbmm(bias: Tensor, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    return _scaled_sum(bias, left.transpose(0, 1).flatten(1), right.flatten(0, 1), beta, alpha)


def _scaled_sum(bias: Tensor, left: Tensor, right: Tensor, beta: Any, alpha: Any) -> Tensor:
    if has_half_precision(left):  # the product must not be rounded before the sum
        return _scaled_sum(bias.float(), left.float(), right.float(), beta, alpha).to(left.dtype)
    product = torch.mm(left, right)
    if not product.is_floating_point():
        beta, alpha = int(beta), int(alpha)
    return product * alpha + bias * beta if beta else product * alpha  # type: ignore[no-any-return]


def _bilinear(left: Tensor, right: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if has_half_precision(left):
        return _bilinear(left.float(), right.float(), weight.float(), None if bias is None else bias.float()).to(
            left.dtype
        )
    return functional.linear((left.unsqueeze(-1) * right.unsqueeze(-2)).flatten(-2), weight.flatten(1), bias)


def _lstm(*args: Any) -> Any:
    # With oneDNN on, torch would make it one opaque op.
    with torch.backends.mkldnn.flags(enabled=False, deterministic=None, allow_tf32=None, fp32_precision=None):
        return aten.lstm.input.decompose(*args)


def _distances(left: Tensor, right: Tensor, p: float, compute_mode: int | None = None) -> Tensor:
    return torch.linalg.vector_norm(left.unsqueeze(-2) - right.unsqueeze(-3), p, -1)  # type: ignore[no-any-return]


@own_indices
def _distances_of_pairs(x: Tensor, p: float = 2) -> Tensor:
    count = x.shape[0]
    # Counted from the end, the pairs of the last rows fill a triangle, whose side follows from its area.
    from_end = count * (count - 1) // 2 - 1 - torch.arange(count * (count - 1) // 2)
    side = (((8 * from_end.double() + 1).sqrt() - 1) / 2).long()
    first, second = count - 2 - side, count - 1 - (from_end - side * (side + 1) // 2)
    return torch.linalg.vector_norm(x.index_select(0, first) - x.index_select(0, second), p, -1)  # type: ignore[no-any-return]


@own_indices
def _grouped_product(
    x: Tensor, weights: Tensor, offs: Tensor | None = None, bias: Tensor | None = None, out_dtype: Any = None
) -> Tensor:
    """Each run of rows times its own matrix, as in a mixture of experts. Rows past the last run yield zeros."""
    if offs is None or bias is not None or (x.ndim, weights.ndim) != (2, 3) or static(weights.shape[0]) is None:
        raise NotImplementedError("it takes a matrix with offsets, a fixed number of weight matrices and no bias")
    counts = offs.long().clamp(0, x.shape[0]).cummax(0)[0].diff(prepend=torch.zeros(1, dtype=torch.int64))
    parts, start = [], 0
    for group in range(weights.shape[0]):
        count = read_size(counts[group])
        parts.append(functional.linear(x.index_select(0, torch.arange(count) + start), weights[group].t()))
        start += count
    torch._check(start <= x.shape[0])
    return torch.cat([*parts, x.new_zeros(x.shape[0] - start, weights.shape[2])]).to(out_dtype or x.dtype)


def _linear_cross_entropy(x: Tensor, matrix: Tensor, target: Tensor, bias: Tensor | None, *settings: Any) -> Any:
    """The other three results serve only the gradient."""
    weight, reduction, ignored, smoothing = settings[:4]
    options = {"ignore_index": ignored, "reduction": reduction, "label_smoothing": smoothing}
    return functional.cross_entropy(functional.linear(x, matrix, bias), target, weight, **options), None, None, None


def _each_cross_entropy(x: Tensor, matrix: Tensor, target: Tensor, bias: Tensor | None, *settings: Any) -> Any:
    weight, ignored = settings[:2]
    return _linear_cross_entropy(x, matrix, target, bias, weight, "none", ignored, 0.0)[0]


RULES: Rules = {
    aten.matmul.default: _matmul,
    aten.mm.default: _matmul,
    aten._int_mm.default: lambda left, right: left.int() @ right.int(),
    aten.addmm.default: _addmm,
    aten.addbmm.default: _addbmm,
    aten.bilinear.default: _bilinear,
    aten.lstm.input: _lstm,
    aten._cdist_forward.default: in_float(_distances),
    aten._pdist_forward.default: in_float(_distances_of_pairs),
    aten._grouped_mm.default: _grouped_product,
    "transformers::grouped_mm_fallback": _grouped_product,
    "torch_nn::_linear_cross_entropy_batch_chunked": _linear_cross_entropy,
    "torch_nn::_linear_cross_entropy_batch_chunked_no_reduction": _each_cross_entropy,
}
