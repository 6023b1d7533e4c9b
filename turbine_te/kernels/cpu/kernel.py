"""A CPU kernel, and its rendering as an IREE executable."""

from abc import abstractmethod
from dataclasses import dataclass

from turbine_te.kernels.cpu.builder import INDEX, Builder
from turbine_te.kernels.cpu.isa import Isa
from turbine_te.kernels.kernel import Kernel

# The stack of an IREE worker. Our kernels use at most 80 KiB of it.
STACK_LIMIT = 128 * 1024
# A worker claims so many workgroups at once, which would leave others idle. So all but one of each run are empty.
_CLAIMED = 8


@dataclass(frozen=True)
class CpuKernel(Kernel):
    """The function's arguments are the sizes, then the operands, then the results."""

    isa: Isa

    @abstractmethod
    def emit(self, b: Builder) -> None:
        """Declares the arguments and records one workgroup."""

    def render(self, symbol: str) -> str:
        b = Builder(self.isa)
        for _ in b.when(b.define("stream.dispatch.workgroup.id[0] : index", INDEX).equals(0)):
            self.emit(b)
        # The default pipeline lowers the code as it stands, with no tiling of its own.
        return f"""
stream.executable private @{symbol} {{
  stream.executable.export public @{symbol} workgroups(%count: index) -> (index, index, index) {{
    %one = arith.constant 1 : index
    %claimed = arith.constant {_CLAIMED} : index
    stream.return %claimed, %count, %one : index, index, index
  }}
  builtin.module {{
    func.func @{symbol}({", ".join(b.arguments)}) attributes {{
        translation_info = #iree_codegen.translation_info<pipeline = #iree_cpu.pipeline<Default>>}} {{
      {b.body()}
      return
    }}
  }}
}}"""
