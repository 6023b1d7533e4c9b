"""Finds norms: torch's own, and the RMS norm as language models spell it out."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from turbine_te.dynamo.nodes import arguments, value_of
from turbine_te.dynamo.sizes import same_shape

aten = torch.ops.aten


@dataclass(frozen=True)
class NormCall:
    last: Node  # it has the result
    x: Node
    eps: float
    rank: int = 1
    centered: bool = False
    weight: Node | None = None
    bias: Node | None = None


def find_norm(node: Any) -> NormCall | None:
    if node.target in (aten.layer_norm.default, aten.rms_norm.default):
        given = arguments(node)
        # RMS norm takes its default from the type that it computes in.
        eps = torch.finfo(torch.float32).eps if given["eps"] is None else given["eps"]
        rank, centered = len(given["normalized_shape"]), node.target is aten.layer_norm.default
        return NormCall(node, given["input"], eps, rank, centered, given["weight"], given.get("bias"))
    if node.target is aten.mul.Tensor:
        for x, factor in (node.args, node.args[::-1]):
            if (found := _reciprocal_rms(factor)) and isinstance(x, Node) and _unwidened(x) is _unwidened(found[0]):
                # The kernel rounds to its operand's type, so it takes the widened one if either is.
                wide = found[0] if x is _unwidened(x) else x
                return _with_weight(NormCall(node, wide, found[1]))
    return None


def _reciprocal_rms(node: Any) -> tuple[Node, float] | None:
    """The tensor and the epsilon of `rsqrt(mean(x ** 2, -1, keepdim=True) + eps)`."""
    if not (_is(node, aten.rsqrt.default) or _is_power(node, -0.5)) or not _is(total := node.args[0], aten.add.Tensor):
        return None
    mean, eps = total.args[:2]
    if not _is(mean, aten.mean.dim) or not isinstance(eps, float) or arguments(total)["alpha"] != 1:
        return None
    given = arguments(mean)
    square, rank = given["self"], value_of(given["self"]).ndim
    is_square = _is_power(square, 2) or (_is(square, aten.mul.Tensor) and square.args[0] is square.args[1])
    is_by_row = rank and given["keepdim"] and not given["dtype"] and list(given["dim"] or ()) in ([-1], [rank - 1])
    return (square.args[0], eps) if is_square and is_by_row else None


def _with_weight(call: NormCall) -> NormCall:
    """Takes in the weight, and the casts to float32 and back that surround the norm of a narrower type."""
    narrow = _unwidened(call.x)
    example, best = value_of(narrow), call
    while len(call.last.users) == 1:
        (user,) = call.last.users
        others = [each for each in user.all_input_nodes if each is not call.last]
        if user.target is aten._to_copy.default and value_of(user).dtype == example.dtype:
            call = replace(call, last=user)
        elif user.target is aten.mul.Tensor and not call.weight and others and _is_gain(others[0], user, example):
            call = replace(call, last=user, weight=others[0])
        else:
            break
        if value_of(user).dtype == example.dtype:
            best = replace(call, x=narrow)
        elif best.x is not narrow:
            best = call
    return best


def _is_gain(weight: Node, product: Node, example: torch.Tensor) -> bool:
    return same_shape(value_of(weight).shape, example.shape[-1:]) and value_of(product).dtype in (
        example.dtype,
        torch.float32,
    )


def _unwidened(node: Any) -> Any:
    is_widened = _is(node, aten._to_copy.default) and value_of(node).dtype == torch.float32
    return node.args[0] if is_widened and value_of(node.args[0]).dtype in (torch.bfloat16, torch.float16) else node


def _is(node: Any, op: Any) -> bool:
    return isinstance(node, Node) and node.target is op


def _is_power(node: Any, exponent: float) -> bool:
    return _is(node, aten.pow.Tensor_Scalar) and isinstance(node.args[1], int | float) and node.args[1] == exponent
