"""Moves slots of a cache towards its start, in place."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from turbine_te.kernels.cpu import formats
from turbine_te.kernels.cpu.builder import Builder
from turbine_te.kernels.cpu.kernel import CpuKernel
from turbine_te.kernels.cpu.rotary import rotated


@dataclass(frozen=True)
class Eviction(CpuKernel):
    """Operands: the int64 target, source and count; float32 cosines and sines, if any channels are turned; the cache.

    A workgroup owns one head, and goes from front to back, so that no slot is written before it is read.
    """

    name: ClassVar[str] = "eviction"
    capacity: int
    heads: int
    depth: int
    turned: int  # leading channels
    dtype: torch.dtype

    @property
    def overwritten_operands(self) -> int:
        return 1

    def workgroups(self, *sizes: Any) -> Any:
        return self.heads

    def emit(self, b: Builder) -> None:
        move, width = b.buffer("i64", 3), self.heads * self.depth
        tables = [b.buffer("f32", self.turned) for _ in range(2 * bool(self.turned))]
        cache = b.buffer(formats.STORAGE[self.dtype], self.capacity * width)
        target, source, count = (move.load(place).convert("index_cast", "index").at_least(0) for place in range(3))
        for slot in b.range(0, count.at_most(self.capacity - source.at_least(target))):
            old, new = ((first + slot) * width + b.workgroup() * self.depth for first in (source, target))
            for start, depth, angles in ((0, self.turned, tables), (self.turned, self.depth - self.turned, [])):
                for column, part, value in rotated(cache, old + start, depth, angles, 0):
                    formats.store_floats(cache, new + start + column, value, part)
