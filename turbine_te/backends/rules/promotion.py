"""Converts the operands of elementwise ops to one type that engines compute in. Neither promotes as torch does."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from turbine_te.backends.rules.primitives import COMPARISONS, ELEMENTWISE_OVERLOADS, LOGICAL
from turbine_te.dynamo.decompositions.tools import example_of
from turbine_te.dynamo.rewrite import Rules

aten = torch.ops.aten
HALVES = (torch.bfloat16, torch.float16)
_NARROW_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16)
_ON_BOOLEANS: dict[Any, Any] = {
    **dict.fromkeys((aten.add, aten.maximum, aten.bitwise_or), torch.logical_or),
    **dict.fromkeys((aten.mul, aten.minimum, aten.bitwise_and), torch.logical_and),
    **dict.fromkeys((aten.ne, aten.bitwise_xor), torch.logical_xor),
    aten.bitwise_not: torch.logical_not,
}


def rules(*, widen_halves: bool) -> Rules:
    """With `widen_halves`, half precision is computed in float32, as in eager."""
    table = {op: partial(_elementwise, widen_halves, op) for op in ELEMENTWISE_OVERLOADS}
    wide_only = (aten.amax.default, aten.amin.default, aten.mm.default, aten.bmm.default)
    table |= {op: partial(_on_wide_integers, op) for op in wide_only}
    return {**table, aten.cumsum.default: _running_sum, aten.index_put.default: _accumulate_booleans}


def _elementwise(widen_halves: bool, op: Any, *args: Any, **kwargs: Any) -> Any:
    packet = op.overloadpacket
    if packet in LOGICAL:
        return NotImplemented if all(each.dtype == torch.bool for each in args) else op(*(x.bool() for x in args))
    conditions, operands = (args[:1], args[1:]) if packet is aten.where else ((), args)
    if all(isinstance(each, Tensor) and each.dtype == torch.float32 for each in operands):
        return NotImplemented
    result_type = example_of(op, *args, **kwargs).dtype
    dtype = torch.result_type(operands[0], operands[-1]) if packet in COMPARISONS else result_type
    tensors = [each for each in operands if isinstance(each, Tensor)]
    if packet in COMPARISONS and (number := _wrapped(operands[-1], dtype)) is not None:
        return op(operands[0], number)
    if dtype == torch.bool and packet in _ON_BOOLEANS and kwargs.get("alpha", 1):
        return _ON_BOOLEANS[packet](*(_as_tensor(each, dtype) for each in operands))
    wide = torch.int32 if dtype in _NARROW_INTEGERS else torch.float32 if widen_halves and dtype in HALVES else dtype
    numbers = [each for each in operands if each is not None and not isinstance(each, Tensor)]
    # Eager rounds a number to the tensor's type before it compares, but not before it computes.
    rounds_numbers = packet in COMPARISONS and dtype.is_floating_point
    is_rare = "rounding_mode" in kwargs or "bitwise" in op.name()  # these lack forms that take a number
    takes_numbers = isinstance(operands[0], Tensor) and not (is_rare or rounds_numbers)
    if numbers and not (takes_numbers and all(type(each) in (int, float) for each in numbers)):
        operands = tuple(
            None if each is None else _as_tensor(each, dtype if rounds_numbers else wide) for each in operands
        )
        op = packet
    elif all(each.dtype == wide for each in tensors):
        return NotImplemented
    operands = tuple(each.to(wide) if isinstance(each, Tensor) else each for each in operands)
    return op(*conditions, *operands, **{name: _as_number(value) for name, value in kwargs.items()}).to(result_type)


def _wrapped(number: Any, dtype: torch.dtype) -> int | None:
    """What eager compares with in place of an integer that the type cannot hold, such as 255 for -1 in uint8."""
    if type(number) is not int or dtype.is_floating_point or dtype.is_complex:
        return None
    info = torch.iinfo(dtype)
    return None if info.min <= number <= info.max else int((number - info.min) % 2**info.bits + info.min)


def _as_tensor(operand: Any, dtype: torch.dtype) -> Tensor:
    return operand.to(dtype) if isinstance(operand, Tensor) else torch.full((), operand, dtype=dtype)


def _as_number(operand: Any) -> Any:
    return int(operand) if isinstance(operand, bool) else operand


def _on_wide_integers(op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    if x.dtype not in _NARROW_INTEGERS:
        return NotImplemented
    return op(*(each.int() if isinstance(each, Tensor) else each for each in (x, *args)), **kwargs).to(x.dtype)


def _accumulate_booleans(x: Tensor, indices: Any, values: Tensor, accumulate: bool = False) -> Any:
    is_sum = accumulate and x.dtype == torch.bool
    return aten.index_put(x.int(), indices, values.int(), True) > 0 if is_sum else NotImplemented


def _running_sum(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Any:
    wanted = dtype or (x.dtype if x.is_floating_point() else torch.int64)
    wide = wanted if wanted.is_floating_point else torch.int64
    return NotImplemented if x.dtype == wide and dtype is None else x.to(wanted).to(wide).cumsum(dim).to(wanted)
