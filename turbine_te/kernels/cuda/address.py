"""A kernel whose result is its own address, from which the runtime learns which pool IREE allocates from."""

from dataclasses import dataclass
from typing import Any, ClassVar

import triton
import triton.language as tl

from turbine_te.kernels.cuda.binary import Buffer, Launch
from turbine_te.kernels.cuda.kernel import CudaKernel


@dataclass(frozen=True)
class Address(CudaKernel):
    name: ClassVar[str] = "address"

    def workgroups(self, *sizes: Any) -> Any:
        return 1

    def launch(self) -> Launch:
        return Launch(_address, (Buffer("i64", written=True, aligned=True),), warps=1)


@triton.jit
def _address(result: tl.tensor) -> None:
    tl.store(result, result.to(tl.int64))
