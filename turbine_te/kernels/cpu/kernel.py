"""A CPU kernel, and its rendering as an IREE executable."""

from abc import abstractmethod
from dataclasses import dataclass

from turbine_te.kernels.cpu.builder import Builder
from turbine_te.kernels.cpu.isa import Isa
from turbine_te.kernels.kernel import Kernel

# The stack of an IREE worker. Our kernels use at most 80 KiB of it.
STACK_LIMIT = 128 * 1024


@dataclass(frozen=True)
class CpuKernel(Kernel):
    """The function's arguments are the sizes, then the operands, then the results."""

    isa: Isa

    @abstractmethod
    def emit(self, b: Builder) -> None:
        """Declares the arguments and records one workgroup."""

    def render(self, symbol: str) -> str:
        b = Builder(self.isa)
        self.emit(b)
        # The default pipeline lowers the code as it stands, with no tiling of its own.
        return f"""
stream.executable private @{symbol} {{
  stream.executable.export public @{symbol} workgroups(%count: index) -> (index, index, index) {{
    %one = arith.constant 1 : index
    stream.return %count, %one, %one : index, index, index
  }}
  builtin.module {{
    func.func @{symbol}({", ".join(b.arguments)}) attributes {{
        translation_info = #iree_codegen.translation_info<pipeline = #iree_cpu.pipeline<Default>>}} {{
      {b.body()}
      return
    }}
  }}
}}"""
