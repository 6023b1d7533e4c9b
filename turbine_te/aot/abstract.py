"""Types that stand for a procedure's arguments, and for globals that have no value yet."""

from dataclasses import dataclass

import torch

from turbine_te.errors import UsageError


class AbstractTensor:
    """A size of None is dynamic."""

    def __init__(self, *size: int | None, dtype: torch.dtype = torch.float32) -> None:
        if not all(each is None or (isinstance(each, int) and each >= 0) for each in size):
            raise UsageError(f"each size must be None or an integer from 0 up, but got {size}")
        if not isinstance(dtype, torch.dtype):
            raise UsageError(f"dtype must be a torch.dtype, but got {dtype!r}")
        if dtype in (torch.qint8, torch.quint8, torch.qint32):
            raise UsageError(f"{dtype} is not supported", remedy="pass the integer codes and their scale")
        self.size, self.dtype = size, dtype

    def __repr__(self) -> str:
        return f"AbstractTensor({''.join(f'{each}, ' for each in self.size)}dtype={self.dtype})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AbstractTensor) and (self.size, self.dtype) == (other.size, other.dtype)

    def __hash__(self) -> int:
        return hash((self.size, self.dtype))


@dataclass(frozen=True)
class AbstractScalar:
    """A number, which callers pass and get as one."""

    name: str
    dtype: torch.dtype
    size: tuple[()] = ()

    def __repr__(self) -> str:
        return self.name


Abstract = AbstractTensor | AbstractScalar

AbstractIndex = AbstractScalar("AbstractIndex", torch.int64)
AbstractI32 = AbstractScalar("AbstractI32", torch.int32)
AbstractI64 = AbstractScalar("AbstractI64", torch.int64)
AbstractF32 = AbstractScalar("AbstractF32", torch.float32)
AbstractF64 = AbstractScalar("AbstractF64", torch.float64)
AbstractBool = AbstractScalar("AbstractBool", torch.bool)


def type_of(tensor: torch.Tensor) -> AbstractTensor:
    return AbstractTensor(*(size if isinstance(size, int) else None for size in tensor.shape), dtype=tensor.dtype)
