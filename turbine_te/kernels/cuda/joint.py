"""Products of the same few rows in one launch. A narrow one alone would leave most of a GPU idle."""

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, ClassVar

import triton
import triton.language as tl

from turbine_te.kernels.cuda.binary import Launch
from turbine_te.kernels.cuda.kernel import CudaKernel
from turbine_te.kernels.cuda.matmul import Matmul, multiply_tile

MAX_PARTS = 3  # a dispatch has at most 16 buffers


@dataclass(frozen=True)
class JointMatmul(CudaKernel):
    """Operands: x and its scales, then each part's weight, scales and bias. Each part has a result of its own.

    The parts have static rows, the same tile and no epilogue.
    """

    name: ClassVar[str] = "matmul"
    parts: tuple[Matmul, ...]

    def workgroups(self, *sizes: Any) -> Any:
        return sum(part.tiles(part.rows) for part in self.parts)

    def launch(self) -> Launch:
        ends = list(accumulate(part.tiles(part.rows) for part in self.parts))
        weights, results = [], []
        for part, start, end in zip(self.parts, [0, *ends], ends, strict=False):
            x, weight, (x_scale, weight_scale), (bias, _, result), _, _ = replace(
                part, aligned=self.aligned
            ).arguments()
            weights.append((weight, weight_scale, bias))
            results.append((result, start, end, part))
        tile = self.parts[0].tile
        return Launch(_joint_matmul, (x, x_scale, tuple(weights), tuple(results)), tile.warps, tile.stages)


@triton.jit
def _joint_matmul(x: tl.tensor, x_scale: tl.tensor, weights: tl.tuple, results: tl.tuple) -> None:
    for part in tl.static_range(len(results)):
        _part(x, x_scale, *weights[part], *results[part])


@triton.jit
def _part(
    x: tl.tensor,
    x_scale: tl.tensor,
    weight: tl.tensor,
    weight_scale: tl.tensor,
    bias: tl.tensor,
    result: tl.tensor,
    START: tl.constexpr,
    END: tl.constexpr,
    K: tl.constexpr,
) -> None:
    if (tl.program_id(0) >= START) & (tl.program_id(0) < END):
        multiply_tile(tl.program_id(0) - START, x, weight, (x_scale, weight_scale), (bias, (), result), K.rows, K)
