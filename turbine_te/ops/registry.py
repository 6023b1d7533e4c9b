"""Registers an op from its meaning, which is written once in torch operations."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar, cast

import torch
from torch._ops import OpOverload

from turbine_te.ops.lowering import register_lowering

_P = ParamSpec("_P")
_R = TypeVar("_R")

NAMESPACE = "turbine_te"
# A pure op's body: its eager implementation, and its lowering wherever no kernel takes over.
BODIES: dict[OpOverload, Callable[..., Any]] = {}


def is_ours(op: OpOverload) -> bool:
    return op.namespace == NAMESPACE


def pure_op(result_like: Callable[..., torch.Tensor]) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """`result_like` checks the arguments and returns an empty result, far faster than tracing the body."""

    def register(body: Callable[_P, _R]) -> Callable[_P, _R]:
        @wraps(body)
        def run(first: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            result_like(first, *args, **kwargs)
            with torch.autocast(first.device.type, enabled=False):
                return cast(Any, body)(first, *args, **kwargs).contiguous()

        BODIES[_define(run, result_like, ())] = body
        return _caller(body)

    return register


def mutating_op(
    pure_form: Callable[..., tuple[torch.Tensor, ...]], mutates: tuple[str, ...]
) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """`pure_form` returns the result, and then the new value of each mutated argument."""

    def register(body: Callable[_P, _R]) -> Callable[_P, _R]:
        register_lowering(_define(body, lambda *args, **kwargs: pure_form(*args, **kwargs)[0], mutates), body)
        return _caller(body)

    return register


def _define(run: Callable[..., Any], fake: Callable[..., Any], mutates: tuple[str, ...]) -> OpOverload:
    torch.library.custom_op(f"{NAMESPACE}::{run.__name__}", run, mutates_args=mutates).register_fake(fake)
    return _overload(run)


def _overload(body: Callable[..., Any]) -> OpOverload:
    return cast(OpOverload, getattr(getattr(torch.ops, NAMESPACE), body.__name__).default)


def _caller(body: Callable[_P, _R]) -> Callable[_P, _R]:
    overload = _overload(body)

    @wraps(body)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        return cast(_R, overload(*args, **kwargs))

    return call
