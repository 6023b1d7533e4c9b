"""Chooses the tiles of a product from its shape."""

from dataclasses import replace

import torch

from turbine_te.kernels.cuda.hopper import specialized
from turbine_te.kernels.cuda.matmul import Matmul, Tile
from turbine_te.kernels.kernel import ceil_div

FEW_ROWS = 16


def tiled(product: Matmul, most_rows: int | None) -> list[Matmul]:
    """One kernel for static rows. For dynamic ones, a kernel for each range of them up to `most_rows`."""
    few, small, large = (_fitted(each) for each in (_few_rows(product), _small(product), _large(product)))
    # Large tiles pay once they occupy half of the multiprocessors.
    many = (ceil_div(product.gpu.multiprocessors // 2, large.column_tiles) - 1) * large.tile.rows
    ranges = [(few, FEW_ROWS), (small, max(many, small.tile.rows)), (large, None)]
    if product.rows is not None:
        return [next(kernel for kernel, up_to in ranges if up_to is None or product.rows <= up_to)]
    kernels, above = [], 0
    for kernel, up_to in ranges:
        if up_to is None or (most_rows is not None and most_rows <= up_to):
            break
        kernels.append(replace(kernel, above=above, up_to=up_to))
        above = up_to
    return [*kernels, replace(kernel, above=above)]


def _few_rows(product: Matmul) -> Matmul:
    """Each weight is used once, so all that counts is to have many bytes on their way from memory."""
    if product.common_dtype == torch.float32:
        return replace(product, tile=Tile(FEW_ROWS, 16, 64, 2, 5))
    if product.is_fp8 and product.columns >= 48 * product.gpu.multiprocessors:
        return replace(product, tile=Tile(FEW_ROWS, 64, 256, 4, 5))
    return replace(product, tile=Tile(FEW_ROWS, 32, 512 // product.weight_dtype.itemsize, 4, 4))


def _small(product: Matmul) -> Matmul:
    return replace(product, tile=Tile(64, 64, _step(product), 4, 4))


def _large(product: Matmul) -> Matmul:
    if special := specialized(product):
        return special
    if product.common_dtype == torch.float32 and product.x_dtype != product.weight_dtype:
        return _small(product)  # the conversions leave no registers for more
    # A tile that is summed in parts needs registers for two sums.
    is_heavy = product.is_fp8 or product.scale_block or product.common_dtype == torch.float32
    return replace(product, tile=Tile(128, 128, _step(product), 4 if product.gpu.is_hopper and not is_heavy else 8, 3))


def _step(product: Matmul) -> int:
    """Tensor cores take 128 bytes of a row. Without them, a whole step of both operands must fit in registers."""
    if product.common_dtype == torch.float32:
        return 16
    return 128 if product.is_fp8 else 64


def _fitted(kernel: Matmul) -> Matmul:
    """No step reaches over two scales, or far past the end."""
    depth = min(kernel.tile.depth, kernel.scale_block or max(32, 1 << (kernel.depth - 1).bit_length()))
    return replace(kernel, tile=replace(kernel.tile, depth=depth))
