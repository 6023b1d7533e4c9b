"""`register_lowering`, which tells export what an op means."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch._library.custom_ops import OPDEFS, CustomOpDef
from torch._library.utils import has_fake_kernel
from torch._ops import OpOverload, OpOverloadPacket

from turbine_te.errors import UsageError
from turbine_te.ops.schemas import by_name, by_position

_Body = TypeVar("_Body", bound=Callable[..., Any])


@dataclass(frozen=True)
class Lowering:
    body: Callable[..., Any] | None = None
    mlir: Callable[..., str] | None = None
    onnx: Callable[..., Any] | None = None


@dataclass(frozen=True)
class Operand:
    """What an `mlir` override gets for a tensor, or for a number that is known only at run time."""

    type: str  # as MLIR spells it, such as tensor<?x4xf32> or i64
    element_type: str
    shape: tuple[int | None, ...] | None  # None for a dynamic size; a number has no shape

    def __str__(self) -> str:
        return self.type


LOWERINGS: dict[OpOverload, Lowering] = {}


def register_lowering(
    op: Any,
    body: Callable[..., Any] | None = None,
    *,
    mlir: Callable[..., str] | None = None,
    onnx: Callable[..., Any] | None = None,
) -> Callable[[_Body], _Body]:
    """Makes a `torch.library` op exportable. Each function takes the op's arguments; a later call replaces those given.

    Args:
        op: A `custom_op`, or an entry of `torch.ops`.
        body: The op in torch operations. It writes to its arguments as the op does. With nothing else given either,
            a `custom_op`'s own implementation serves. The result of this call is a decorator that supplies a body.
        mlir: Overrides the body for IREE. It gets an `Operand` for each value that is known only at run time, and
            returns the text of an MLIR function that takes those values in order.
        onnx: Overrides the body for ONNX. It gets onnxscript values, and computes on them with onnxscript's opsets.

    An override writes to nothing. It returns the op's results, and then the new value of each argument that the op
    writes to.
    """
    overload = _overload_of(op)
    given = {name: each for name, each in {"body": body, "mlir": mlir, "onnx": onnx}.items() if each is not None}
    for name, function in given.items():
        if not callable(function):
            raise UsageError(f"{name} must be a function, but got a {type(function).__name__}")
    if not given and overload.name() in OPDEFS:
        given = {"body": OPDEFS[overload.name()]._init_fn}
    if given:
        LOWERINGS[overload] = replace(LOWERINGS.get(overload, Lowering()), **given)
    if "body" in given and not has_fake_kernel(overload):
        # torch needs the shapes of the results, which the body gives.
        torch.library.register_fake(OPDEFS.get(overload.name(), overload), partial(run_body, overload))

    def decorate(function: _Body) -> _Body:
        register_lowering(overload, function)
        return function

    return decorate


def run_body(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    positional, keywords = by_position(op, by_name(op, args, kwargs))
    return LOWERINGS[op].body(*positional, **keywords)  # type: ignore[misc]


def _overload_of(op: Any) -> OpOverload:
    if isinstance(op, CustomOpDef):
        return op._opoverload
    if isinstance(op, OpOverloadPacket):
        if len(names := op.overloads()) > 1:
            raise UsageError(f"{op} has several overloads", remedy=f"name one, such as torch.ops.{op}.{names[0]}")
        op = getattr(op, names[0])
    if not isinstance(op, OpOverload):
        raise UsageError(f"expected a torch.library op, but got {op!r}")
    return op
