"""Work along each row of a matrix: a norm, FP8 quantization, or one after the other while the row is at hand."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from turbine_te.kernels.kernel import Kernel, ceil_div


@dataclass(frozen=True)
class Norm:
    centered: bool  # layer norm subtracts the mean; RMS norm does not
    eps: float
    weight: bool
    bias: bool


@dataclass(frozen=True)
class Quantization:
    """Yields the FP8 codes' values in the type that the product reads them in."""

    format: torch.dtype
    dtype: torch.dtype
    width: int  # of the result, whose rows may be padded with zeros
    block: int  # the columns under one scale
    dynamic: bool  # the scales are computed here, not given
    power_of_two: bool = False
    amax_bound: float | None = None
    single_scale: bool = False  # one is given, not `[rows, blocks]`


@dataclass(frozen=True)
class RowKernel(Kernel):
    """Operands: x, then those of the norm's float32 weight and bias and of the given scales that are used.

    Results: the normalized x, the quantized values and the computed scales, each if the kernel makes it.
    """

    name: ClassVar[str] = "rows"
    rows: int | None
    width: int
    dtype: torch.dtype
    norm: Norm | None = None
    quantization: Quantization | None = None
    stores_norm: bool = True  # if not, the normalized x is no result

    @property
    def can_hold_a_row(self) -> bool:
        return True

    @property
    def blocks(self) -> int:
        return ceil_div(self.width, self.quantization.block) if self.quantization else 0
