"""What rules have in common."""

import math
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode_temporarily
from torch.utils._pytree import tree_leaves, tree_map_only

from turbine_te.dynamo.rewrite import Recorder
from turbine_te.dynamo.sizes import expression, static

aten = torch.ops.aten
IN_RANGE = "in_range"  # in a node's meta: its indices and divisors need no check
_LONGEST_AXIS = 2**31
_Rule = TypeVar("_Rule", bound=Callable[..., Any])


def recorder() -> Recorder:
    """The one under which a rule runs."""
    return cast(Recorder, _get_current_dispatch_mode())


def own_indices(rule: _Rule) -> _Rule:
    """For code that computes every index that it uses, and keeps each in range whatever the inputs."""

    @wraps(rule)
    def marked(*args: Any, **kwargs: Any) -> Any:
        added = recorder().added
        start, result = len(added), rule(*args, **kwargs)
        for node in added[start:]:
            node.meta[IN_RANGE] = True
        return result

    return cast(_Rule, marked)


def check(condition: Tensor, message: str) -> None:
    aten._assert_async.msg(condition.all(), message)


def example_of(op: Any, *args: Any, **kwargs: Any) -> Tensor:
    """The shape and type that an op would give. Nothing is recorded."""
    with _pop_mode_temporarily():
        return cast(Tensor, op(*args, **kwargs))


def read_size(count: Tensor) -> int:
    size = count.item()
    torch._check(size >= 0)
    return cast(int, size)


def largest(size: int) -> int | None:
    """The most that a size can be, if that is known."""
    if (known := static(size)) is not None:
        return known
    upper = cast(Any, size).node.shape_env.bound_sympy(expression(size)).upper
    return int(upper) if upper.is_Integer and upper < _LONGEST_AXIS else None


def halvings(size: int) -> int:
    """How often a size can at most be halved before it is zero. A search is written out with that many steps."""
    bound = largest(size)
    return (_LONGEST_AXIS - 1 if bound is None else bound).bit_length()


def is_one(size: int) -> bool:
    return statically_known_true(size == 1)


def positions(x: Tensor, dim: int) -> Tensor:
    """0, 1, 2, ... along an axis of x, in a shape that broadcasts with it."""
    return trailing(torch.arange(x.shape[dim]), x.ndim - 1 - dim % x.ndim)


def trailing(x: Tensor, count: int) -> Tensor:
    """With more axes of size 1 at the end."""
    return x[(..., *[None] * count)] if count else x


def axes_of(x: Tensor, dim: int | Sequence[int] | None) -> list[int]:
    """The axes that a reduction's `dim` stands for. None and an empty list mean all."""
    listed = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return sorted({axis % x.ndim for axis in listed}) if x.ndim else []


def limits(dtype: torch.dtype) -> tuple[Any, Any]:
    """The values that lose every comparison for the maximum, and for the minimum."""
    if dtype == torch.bool:
        return False, True
    return (-math.inf, math.inf) if dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def is_negative(x: Tensor) -> Tensor:
    return (x < 0) | (1 / x < 0)  # the second test finds -0.0


def in_float(rule: Callable[..., Any], least: torch.dtype = torch.float32) -> Callable[..., Any]:
    """Runs a rule on floating-point tensors at least as wide as `least`, and gives its results torch's type."""

    @wraps(rule)
    def widened(*args: Any, **kwargs: Any) -> Any:
        tensors = [each for each in args if isinstance(each, Tensor)]
        dtype = torch.result_type(tensors[0], tensors[-1])
        if dtype.is_complex:
            return NotImplemented
        dtype = dtype if dtype.is_floating_point else torch.get_default_dtype()
        wide = torch.promote_types(dtype, least)
        result = rule(*(each.to(wide) if isinstance(each, Tensor) else each for each in args), **kwargs)
        return tree_map_only(Tensor, lambda each: each.to(dtype) if each.is_floating_point() else each, result)

    return widened


def with_an_axis(rule: Callable[..., Any]) -> Callable[..., Any]:
    """torch lets a tensor with no axes pass for one with axis 0, and rules and back ends do not."""

    @wraps(rule)
    def lifted(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if x.ndim:
            return NotImplemented if isinstance(rule, torch._ops.OpOverload) else rule(x, *args, **kwargs)
        result = rule(*tree_map_only(Tensor, torch.atleast_1d, (x, *args)), **kwargs)
        return result if result is NotImplemented else tree_map_only(Tensor, lambda each: each.reshape(()), result)

    return lifted


def has_half_precision(*arguments: Any) -> bool:
    halves = (torch.bfloat16, torch.float16)
    return any(isinstance(each, Tensor) and each.dtype in halves for each in tree_leaves(arguments))
