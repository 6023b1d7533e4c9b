"""Element types, and moving between torch tensors and NumPy arrays without a copy or an import of torch."""

import sys
from functools import cache
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
DTYPES = frozenset(
    {
        *("bool", "bfloat16", "float16", "float32", "float64", "complex64", "complex128"),
        *(f"float8_{name}" for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")),
        *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    }
)


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    """Types go by torch's names, which NumPy and ml_dtypes share."""
    return np.dtype(getattr(ml_dtypes, name, name))


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def is_torch_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def from_torch(tensor: Any) -> Array:
    stand_in = _integer_stand_in(dtype_name(tensor.dtype))
    if stand_in is None:
        return tensor.numpy(force=True)  # type: ignore[no-any-return]
    bits: Array = tensor.detach().view(getattr(sys.modules["torch"], stand_in)).numpy(force=True)
    return bits.view(numpy_dtype(dtype_name(tensor.dtype)))


def to_torch(array: Array, name: str) -> Any:
    torch, stand_in = sys.modules["torch"], _integer_stand_in(name)
    if stand_in is None:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(stand_in)).view(getattr(torch, name))


def as_bytes(array: Array) -> Array:
    """The memory of a contiguous array, in a type that the buffer protocol accepts."""
    return array.reshape(-1).view(np.uint8)


@cache
def _integer_stand_in(name: str) -> str | None:
    """For a type that torch cannot hand to NumPy, an integer type of the same width."""
    return f"int{8 * numpy_dtype(name).itemsize}" if hasattr(ml_dtypes, name) else None


def footprint(value: Any) -> Any:
    """For a tensor on a GPU, an array with its address and strides. It shows overlaps, and must not be read."""
    if not is_torch_tensor(value) or not value.numel():
        return np.empty(0) if is_torch_tensor(value) else value
    strides = tuple(stride * value.itemsize for stride in value.stride())
    layout = {"data": (value.data_ptr(), False), "shape": tuple(value.shape), "strides": strides}
    return np.asarray(SimpleNamespace(__array_interface__={"version": 3, "typestr": f"|V{value.itemsize}", **layout}))
