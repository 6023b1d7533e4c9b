"""`IREE`: the tensor operations of iree-turbine's procedures. None of them writes to an argument."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from turbine_te.aot.abstract import AbstractScalar
from turbine_te.aot.procedures.scalars import Scalar
from turbine_te.aot.procedures.trace import current_trace
from turbine_te.aot.procedures.values import conformed
from turbine_te.errors import UsageError
from turbine_te.ops.iree import trace_tensors
from turbine_te.ops.windows import read_window, write_window


class IREE:
    """Sizes and offsets are Python integers or integer scalars."""

    @staticmethod
    def tensor_dim(source: Tensor, index: int, *, dtype: torch.dtype | None = None) -> Scalar:
        source = _tensor("tensor_dim", source)
        if not isinstance(index, int) or not 0 <= index < source.ndim:
            raise UsageError(f"the index of a dimension must be a Python int below {source.ndim}, but got {index!r}")
        size = Scalar(source.shape[index], dtype or torch.int64)
        if not size.is_integer:
            raise UsageError(f"a dimension can only be cast to an integer type, but got {dtype}")
        return size

    @staticmethod
    def tensor_empty(*dims: Any, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.zeros(_sizes("tensor_empty", dims), dtype=dtype)

    @staticmethod
    def tensor_splat(*dims: Any, value: Any, dtype: torch.dtype) -> Tensor:
        sizes = _sizes("tensor_splat", dims)
        if isinstance(value, Scalar) and value.is_integer and Scalar(0, dtype).is_integer:
            value = value.tensor.to(dtype)
        return conformed(value, AbstractScalar(f"a scalar of {dtype}", dtype), "the value").expand(sizes).clone()

    @staticmethod
    def tensor_reshape(source: Tensor, *result_dims: Any) -> Tensor:
        source, sizes = _tensor("tensor_reshape", source), _sizes("tensor_reshape", result_dims)
        message = "tensor_reshape must keep the number of elements"
        trace, fixed = current_trace("IREE"), math.prod(size for size in sizes if isinstance(size, int))
        if fixed and isinstance(source.numel(), int):
            trace.require(source.numel() % fixed == 0, message)
        trace.require(math.prod(sizes) == source.numel(), message)
        return source.clone(memory_format=torch.contiguous_format).reshape(sizes)

    @staticmethod
    def tensor_slice(source: Tensor, *indices: Any) -> Tensor:
        """Each index is a start, for a length of 1, or `(start, length)`. The rank stays."""
        source = _tensor("tensor_slice", source)
        pairs = [each if isinstance(each, tuple | list) else (each, 1) for each in indices]
        if len(pairs) != source.ndim or any(len(each) != 2 for each in pairs):
            raise UsageError(f"tensor_slice needs a start or a (start, length) for each of {source.ndim} dimensions")
        starts = [_integer("tensor_slice", start) for start, _ in pairs]
        lengths = _sizes("tensor_slice", [length for _, length in pairs])
        _require_room("tensor_slice", source, starts, lengths)
        return read_window(source, starts, lengths)  # type: ignore[no-any-return]

    @staticmethod
    def tensor_update(target: Tensor, update: Tensor, *start_indices: Any) -> Tensor:
        """`target` with the block at those offsets replaced by `update`."""
        target, update = _tensor("tensor_update", target), _tensor("tensor_update", update)
        if not target.ndim == update.ndim == len(start_indices):
            raise UsageError(
                f"tensor_update's target has rank {target.ndim}, which its update and offsets must match, "
                f"but got rank {update.ndim} and {len(start_indices)} offsets"
            )
        if target.dtype != update.dtype:
            raise UsageError(f"tensor_update's target is {target.dtype}, but its update is {update.dtype}")
        starts = [_integer("tensor_update", each) for each in start_indices]
        _require_room("tensor_update", target, starts, update.shape)
        return write_window(target, update, starts)  # type: ignore[no-any-return]

    @staticmethod
    def tensor_trace(key: str, *tensors: Tensor) -> None:
        trace_tensors(key, [_tensor("tensor_trace", each) for each in tensors])


def _require_room(name: str, tensor: Tensor, starts: Sequence[Any], lengths: Sequence[Any]) -> None:
    for axis, (start, length, size) in enumerate(zip(starts, lengths, tensor.shape, strict=True)):
        for end in (length, start + length):
            current_trace(name).steer(end <= size, f"{name} reaches outside dimension {axis}")


def _tensor(name: str, value: Any) -> Tensor:
    tensor = current_trace(f"IREE.{name}").resolved(value)
    if not isinstance(value, Tensor):
        raise UsageError(f"{name} takes a tensor, but got {value!r}")
    return tensor  # type: ignore[no-any-return]


def _integer(name: str, value: Any) -> Any:
    number = current_trace(f"IREE.{name}").resolved(value)
    if isinstance(number, Tensor) and not number.ndim:
        number = Scalar(number, number.dtype).operand
    if isinstance(number, bool) or not isinstance(number, int | torch.SymInt):
        raise UsageError(f"the sizes and offsets of {name} must be integers, but got {value!r}")
    return number


def _sizes(name: str, values: Any) -> list[Any]:
    trace, sizes = current_trace(f"IREE.{name}"), [_integer(name, each) for each in values]
    for size in sizes:
        trace.require(size >= 0, f"a size of {name} cannot be negative")
        trace.note_length(size)
    return sizes
