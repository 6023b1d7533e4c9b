"""What a back end needs of a kernel, on any processor."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, overload

SCALE_BLOCKS = (16, 32, 64, 128)  # the depths that one scale of a product may cover, besides all of it
MAX_HEAD_DEPTH = 256  # attention keeps a block of queries and their sums on the stack, or in registers


class Kernel(ABC):
    """A frozen dataclass; equal kernels share their code. A size field is None when it is known only at run time.

    A call passes those sizes and the operands, and gets the results.
    """

    name: ClassVar[str]
    size_type: ClassVar[str] = "index"

    @property
    def overwritten_operands(self) -> int:
        """So many of the first results take the memory of the last operands, and start out with their values."""
        return 0

    @abstractmethod
    def workgroups(self, *sizes: Any) -> Any:
        """How many independent pieces the work has, for sizes that may be symbolic."""

    def scratch_bytes(self) -> int:
        """Memory for the kernel's own use. If it needs any, that is one more result."""
        return 0

    @abstractmethod
    def render(self, symbol: str) -> str:
        """An IREE executable of that name, which exports a function of the same name."""


@overload
def ceil_div(numerator: int, denominator: int) -> int: ...
@overload
def ceil_div(numerator: Any, denominator: Any) -> Any: ...
def ceil_div(numerator: Any, denominator: Any) -> Any:
    """Serves Python integers, kernel values and torch's symbolic sizes alike."""
    return (numerator + (denominator - 1)) // denominator


def round_up(number: Any, multiple: int) -> Any:
    return ceil_div(number, multiple) * multiple
