"""A number in a procedure."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from turbine_te.dynamo.sizes import SYMBOLIC, number_as_tensor

NUMBERS = (bool, int, float, *SYMBOLIC)
_ON_TENSORS = (operator.truediv, operator.pow, operator.and_, operator.or_, operator.xor)
_DTYPES = {torch.SymBool: torch.bool, torch.SymFloat: torch.float64, bool: torch.bool, float: torch.float64}


def _arithmetic(op: Callable[[Any, Any], Any], *, swapped: bool = False) -> Callable[[Scalar, Any], Any]:
    def method(self: Scalar, other: Any) -> Any:
        apply = (lambda right, left: op(left, right)) if swapped else op
        if isinstance(other, Tensor):
            return apply(self.operand, other)
        if not isinstance(other, (Scalar, *NUMBERS)):
            return NotImplemented
        typed = Scalar.of(other)
        if self.is_integer and typed.is_integer and op not in _ON_TENSORS:
            # Sizes stay formulas, so that tracing can tell which are equal.
            result = apply(self.operand, typed.operand)
            dtype = torch.promote_types(self.dtype, typed.dtype) if typed is other else self.dtype
            return result if isinstance(result, bool | torch.SymBool) else Scalar(result, dtype)
        result = apply(self.tensor, typed.tensor if typed is other else other)
        return Scalar(result, result.dtype)

    return method


class Scalar:
    """Torch operations take it as they take a Python number. An integer also serves as a size or an index."""

    def __new__(cls, value: Any, dtype: torch.dtype) -> Scalar:
        return object.__new__(_NonInteger if dtype.is_floating_point or dtype == torch.bool else _Integer)

    def __init__(self, value: Any, dtype: torch.dtype) -> None:
        """`value` is a tensor with no axes, a Python or symbolic number, or a function that gives one at each use."""
        self._value, self.dtype = value, dtype

    @staticmethod
    def of(number: Any) -> Scalar:
        return number if isinstance(number, Scalar) else Scalar(number, _DTYPES.get(type(number), torch.int64))

    @property
    def value(self) -> Any:
        return self._value() if callable(self._value) else self._value

    @property
    def is_integer(self) -> bool:
        return isinstance(self, _Integer)

    @property
    def tensor(self) -> Tensor:
        return value if isinstance(value := self.value, Tensor) else number_as_tensor(value, self.dtype)

    @property
    def operand(self) -> Any:
        """What torch gets in its place."""
        value = self.value
        return value.item() if self.is_integer and isinstance(value, Tensor) else value

    def item(self) -> Any:
        return value.item() if isinstance(value := self.value, Tensor) else value

    def __index__(self) -> int:
        return operator.index(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __bool__(self) -> bool:
        return bool(self.item())

    def __neg__(self) -> Scalar:
        return Scalar(-self.operand, self.dtype)

    def __abs__(self) -> Scalar:
        return Scalar(abs(self.operand), self.dtype)

    def __invert__(self) -> Scalar:
        return Scalar(~self.tensor, self.dtype)

    def __repr__(self) -> str:
        return f"a scalar of {self.dtype}"

    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, swapped=True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, swapped=True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, swapped=True)
    __mod__, __rmod__ = _arithmetic(operator.mod), _arithmetic(operator.mod, swapped=True)
    __pow__, __rpow__ = _arithmetic(operator.pow), _arithmetic(operator.pow, swapped=True)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv), _arithmetic(operator.truediv, swapped=True)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv), _arithmetic(operator.floordiv, swapped=True)
    __and__, __or__, __xor__ = map(_arithmetic, (operator.and_, operator.or_, operator.xor))
    __lt__, __le__, __gt__, __ge__ = map(_arithmetic, (operator.lt, operator.le, operator.gt, operator.ge))
    __eq__, __ne__ = _arithmetic(operator.eq), _arithmetic(operator.ne)
    __hash__ = object.__hash__


class _Integer(Scalar, torch.SymInt):
    """Only a `SymInt` passes torch's signatures for a size. The procedure's mode replaces it before torch reads it."""

    @property
    def node(self) -> Any:
        return self.operand.node


class _NonInteger(Scalar):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """It lets torch's signatures take this for a tensor. The procedure's mode comes first, and makes it one."""
        return NotImplemented
