"""A CUDA kernel, and its rendering as an IREE executable."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

import torch

from turbine_te.kernels.cuda.binary import Buffer, Launch, build
from turbine_te.kernels.cuda.gpu import Gpu
from turbine_te.kernels.kernel import Kernel

ELEMENTS = {
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.float8_e5m2: "fp8e5",
    torch.uint8: "u8",
}


@dataclass(frozen=True)
class CudaKernel(Kernel):
    """Its Triton function takes the kernel itself as a constant, `K`."""

    size_type: ClassVar[str] = "i32"
    gpu: Gpu
    aligned: bool = field(default=True, kw_only=True)  # every buffer starts on a multiple of 16 bytes

    @abstractmethod
    def launch(self) -> Launch: ...

    def buffer(self, dtype: torch.dtype, *, written: bool = False) -> Buffer:
        """Without FP8 instructions Triton has no E4M3 type, so such codes are passed as bytes."""
        is_raw = dtype == torch.float8_e4m3fn and not self.gpu.has_fp8
        return Buffer(ELEMENTS[torch.uint8 if is_raw else dtype], written, self.aligned)

    def render(self, symbol: str) -> str:
        launch = self.launch()
        binary = build(launch, self.gpu, symbol, self.scratch_bytes())
        written = [*(buffer.written for buffer in launch.buffers), *([True] if self.scratch_bytes() else [])]
        bindings = ", ".join(f"#hal.pipeline.binding<storage_buffer{'' if each else ', ReadOnly'}>" for each in written)
        layout = f"#hal.pipeline.layout<constants = {launch.size_count}, bindings = [{bindings}]>"
        data = f'dense<"0x{binary.image.hex()}"> : vector<{len(binary.image)}xi8>'
        return f"""
hal.executable.source private @{symbol} <objects = <{{
    #hal.executable.target<"cuda", "cuda-nvptx-fb"> =
    [#hal.executable.object<{{path = "{symbol}", data = {data}}}>]}}>> {{
  hal.executable.export public @{symbol} ordinal(0) layout({layout})
      count(%device: !hal.device, %count: index) -> (index, index, index) {{
    %one = arith.constant 1 : index
    hal.return %count, %one, %one : index, index, index
  }} <workgroup_size = [{binary.threads} : index, 1 : index, 1 : index], workgroup_local_memory = {binary.shared_bytes}>
}}"""
