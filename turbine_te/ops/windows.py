"""Reading and writing a block of a tensor, at offsets that may be known only at run time.

Unlike torch's slices, a block is never clamped, and tracing assumes nothing of its bounds: each call checks them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from turbine_te.errors import UsageError
from turbine_te.ops.lowering import Operand, register_lowering
from turbine_te.ops.registry import NAMESPACE

aten = torch.ops.aten


@torch.library.custom_op(f"{NAMESPACE}::read_window", mutates_args=())
def read_window(source: Tensor, starts: Sequence[int], lengths: Sequence[int]) -> Tensor:
    _check_bounds("tensor_slice", source, starts, lengths)
    for axis, (start, length) in enumerate(zip(starts, lengths, strict=True)):
        if not _is_whole(source.shape[axis], start, length):
            source = aten.slice.Tensor(source, axis, start, start + length)
    return source.clone(memory_format=torch.contiguous_format)


@torch.library.custom_op(f"{NAMESPACE}::write_window", mutates_args=())
def write_window(target: Tensor, update: Tensor, starts: Sequence[int]) -> Tensor:
    """Back ends do each of these two kinds of write in place."""
    _check_bounds("tensor_update", target, starts, update.shape)
    partial = [
        axis for axis, each in enumerate(zip(target.shape, starts, update.shape, strict=True)) if not _is_whole(*each)
    ]
    if not partial:
        return update.clone(memory_format=torch.contiguous_format)
    last = partial[-1]
    if len(partial) == 1:
        return target.slice_scatter(update, last, starts[last], starts[last] + update.shape[last])
    positions = [
        (torch.arange(update.shape[axis], device=target.device) + starts[axis])[(..., *[None] * (last - axis))]
        for axis in range(last + 1)
    ]
    return target.index_put(tuple(positions), update)


@read_window.register_fake
def _(source: Tensor, starts: Sequence[int], lengths: Sequence[int]) -> Tensor:
    return source.new_empty(lengths)


@write_window.register_fake
def _(target: Tensor, update: Tensor, starts: Sequence[int]) -> Tensor:
    return target.new_empty(target.shape)


def _is_whole(size: int, start: int, length: int) -> bool:
    return statically_known_true(start == 0) and statically_known_true(length == size)


def _check_bounds(name: str, tensor: Tensor, starts: Sequence[int], lengths: Sequence[int]) -> None:
    for axis, (size, start, length) in enumerate(zip(tensor.shape, starts, lengths, strict=True)):
        message = f"{name} reaches outside dimension {axis}" + (f", of size {size}" if isinstance(size, int) else "")
        for condition in (start >= 0, start + length <= size):
            if condition is False:
                raise UsageError(message)
            if condition is not True:
                aten._assert_scalar.default(condition, message)


def _read_in_mlir(source: Operand, starts: Sequence[Any], lengths: Sequence[Any]) -> str:
    numbers = {f"%number{place}": each for place, each in enumerate([*starts, *lengths])}
    dynamic = [name for name, each in numbers.items() if isinstance(each, Operand)]
    terms, rank = [f"{name}_index" if name in dynamic else str(each) for name, each in numbers.items()], len(starts)
    sizes = ["?" if isinstance(each, Operand) else str(each) for each in lengths]
    result = f"tensor<{'x'.join([*sizes, source.element_type])}>"
    window = "".join(f"[{', '.join(each)}]" for each in (terms[:rank], terms[rank:], ["1"] * rank))
    return "\n".join(
        [
            f"func.func @read(%source: {source}{''.join(f', {name}: i64' for name in dynamic)}) -> {result} {{",
            *(f"{name}_index = arith.index_cast {name} : i64 to index" for name in dynamic),
            f"%window = tensor.extract_slice %source{window} : {source} to {result}",
            f"return %window : {result}",
            "}",
        ]
    )


register_lowering(read_window)
register_lowering(read_window, mlir=_read_in_mlir)
register_lowering(write_window)
