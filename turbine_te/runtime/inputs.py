"""Checks a call's values against the exported types. This runs on every call, so what can be is worked out before."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from turbine_te.errors import InputError
from turbine_te.runtime import arrays
from turbine_te.runtime.manifest import ValueSpec, Variant
from turbine_te.runtime.session import NUMBERS


class NumberInput:
    def __init__(self, spec: ValueSpec) -> None:
        self.name, self._kind = spec.name, NUMBERS[spec.dtype]
        self._limits: tuple[int, int] | None = None
        self._accepted: Any = (float, numbers.Real) if self._kind is float else (bool, np.bool)
        self._wanted = f"a {self._kind.__name__}"
        if self._kind is int:
            limits = np.iinfo(spec.dtype)
            self._limits, self._accepted = (limits.min, limits.max), (int, numbers.Integral)
            self._wanted = f"a {limits.bits}-bit integer"

    def fits(self, value: Any) -> bool:
        return True

    def checked(self, value: Any) -> Any:
        limits = self._limits
        if not isinstance(value, self._accepted) or (limits and not limits[0] <= int(value) <= limits[1]):
            raise InputError(f"argument '{self.name}' must be {self._wanted}, but got {value!r}")
        return self._kind(value)


class TensorInput:
    def __init__(self, name: str, dtype: str, shape: Sequence[int | str], *, on_gpu: bool) -> None:
        self.name, self._shape, self._on_gpu = name, shape, on_gpu
        self._dtype_name, self._dtype = dtype, arrays.numpy_dtype(dtype)
        self._fixed = [(axis, size) for axis, size in enumerate(shape) if isinstance(size, int)]

    def fits(self, value: Any) -> bool:
        """Whether it has the rank and the fixed sizes."""
        shape = value.shape
        if len(shape) != len(self._shape):
            return False
        for axis, size in self._fixed:  # noqa: SIM110 (`all` takes three times as long)
            if shape[axis] != size:
                return False
        return True

    def checked(self, value: Any) -> Any:
        """As an array, or a CUDA tensor."""
        if type(value) is not np.ndarray:
            value = self._converted(value)
        if value.dtype != self._dtype if type(value) is np.ndarray else self._is_other_type(value):
            got = arrays.dtype_name(value.dtype)
            raise InputError(f"argument '{self.name}' must have dtype {self._dtype_name}, but got {got}")
        if not self.fits(value):
            rank, shape = len(self._shape), f"[{', '.join(map(str, self._shape))}]"
            expected = f"shape {shape}" if value.ndim == rank else f"rank {rank}, with shape {shape}"
            raise InputError(f"argument '{self.name}' must have {expected}, but got shape {list(value.shape)}")
        return value

    def _is_other_type(self, tensor: Any) -> bool:
        return arrays.dtype_name(tensor.dtype) != self._dtype_name

    def _converted(self, value: Any) -> Any:
        if arrays.is_torch_tensor(value):
            is_placed = value.is_cpu or (self._on_gpu and value.is_cuda)
            if not is_placed or value.is_nested or str(value.layout) != "torch.strided":
                place = "CPU or CUDA" if self._on_gpu else "CPU"
                raise InputError(f"argument '{self.name}' must be a dense {place} tensor, but got a {value.type()}")
            return arrays.from_torch(value) if value.is_cpu else value
        if isinstance(value, np.ndarray | np.generic):
            return np.asarray(value)
        shown = "None" if value is None else f"a {type(value).__name__}"
        raise InputError(f"argument '{self.name}' must be a torch tensor or a NumPy array, but got {shown}")


def inputs_of(variant: Variant, *, on_gpu: bool) -> list[NumberInput | TensorInput]:
    return [
        NumberInput(spec) if spec.shape is None else TensorInput(spec.name, spec.dtype, spec.shape, on_gpu=on_gpu)
        for spec in variant.inputs
    ]


def check_mutable(variant: Variant, values: Sequence[Any]) -> None:
    for index in variant.mutated_inputs:
        array, name = arrays.footprint(values[index]), variant.inputs[index].name
        repeats = any(stride == 0 and size > 1 for stride, size in zip(array.strides, array.shape, strict=True))
        if not array.flags.writeable or (repeats and array.size):
            raise InputError(f"the model writes to argument '{name}', which is read-only or broadcast")
        for other, value in enumerate(values):
            if other != index and np.shares_memory(array, arrays.footprint(value)):
                raise InputError(
                    f"the model writes to argument '{name}', which shares memory with '{variant.inputs[other].name}'",
                    remedy="pass a copy of one of them",
                )
