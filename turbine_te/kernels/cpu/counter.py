"""Writes an int64 over another."""

from dataclasses import dataclass
from typing import Any, ClassVar

from turbine_te.kernels.cpu.builder import Builder
from turbine_te.kernels.cpu.kernel import CpuKernel


@dataclass(frozen=True)
class Counter(CpuKernel):
    """Operands: the new value, and the old."""

    name: ClassVar[str] = "counter"

    @property
    def overwritten_operands(self) -> int:
        return 1

    def workgroups(self, *sizes: Any) -> int:
        return 1

    def emit(self, b: Builder) -> None:
        new, old = b.buffer("i64", 1), b.buffer("i64", 1)
        old.store(0, new.load(0))
