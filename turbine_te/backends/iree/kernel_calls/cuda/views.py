"""Follows ops that only rearrange a tensor back to the memory that they read, so that a kernel needs no copy."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from turbine_te.dynamo.nodes import arguments
from turbine_te.dynamo.sizes import same_shape, static

aten = torch.ops.aten


@dataclass(frozen=True)
class View:
    """Elements of a contiguous base. The numbers may be symbolic, and an axis of size 1 has stride 0."""

    base: Node
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    offset: Any = 0

    @staticmethod
    def whole(node: Node) -> View:
        shape = tuple(node.meta["val"].shape)
        return View(node, shape, dense_strides(shape))

    @staticmethod
    def of(node: Node) -> View:
        if node.target not in _STEPS:
            return View.whole(node)
        source: Any = node.args[0]
        shape = tuple(node.meta["val"].shape)
        view = _STEPS[node.target](View.of(source), shape, node)
        return View.whole(node) if view is None else replace(view, shape=shape, strides=_plain(shape, view.strides))


def dense_strides(shape: Sequence[Any]) -> tuple[Any, ...]:
    return _plain(shape, [math.prod(shape[axis + 1 :]) for axis in range(len(shape))])


def start_of(given: dict[str, Any]) -> Any:
    """Of a slice or a selection with these arguments. Testing a symbolic number's truth would be a condition on it."""
    start = given.get("index", given.get("start"))
    return 0 if start is None else start


def _plain(shape: Sequence[Any], strides: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(0 if static(size) == 1 else stride for size, stride in zip(shape, strides, strict=True))


def _permute(view: View, _shape: Sequence[Any], node: Node) -> View:
    return replace(view, strides=tuple(view.strides[axis] for axis in arguments(node)["dims"]))


def _expand(view: View, shape: Sequence[Any], _node: Node) -> View:
    return replace(view, strides=(0,) * (len(shape) - len(view.shape)) + view.strides)


def _slice(view: View, _shape: Sequence[Any], node: Node) -> View | None:
    given, strides = arguments(node), list(view.strides)
    axis, start = given["dim"], static(start_of(given))
    if start is None or (start < 0 and static(view.shape[axis]) is None):
        return None
    offset = view.offset + (max(start + view.shape[axis], 0) if start < 0 else start) * strides[axis]
    if node.target is aten.select.int:
        del strides[axis]
    else:
        strides[axis] = strides[axis] * given["step"]
    return replace(view, strides=tuple(strides), offset=offset)


def _reshape(view: View, shape: Sequence[Any], _node: Node) -> View | None:
    """The new axes must divide up the runs of evenly spaced elements, none reaching over two."""
    runs: list[tuple[Any, Any]] = []  # the length and stride of each, the innermost last
    for size, stride in zip(view.shape, view.strides, strict=True):
        if static(size) != 1:
            continues = runs and same_shape([runs[-1][1]], [size * stride])
            runs.append((runs.pop()[0] * size if continues else size, stride))
    strides, covered = [], 1
    for size in reversed(shape):
        strides.append(covered * runs[-1][1] if runs else 0)
        covered = covered * size
        if runs and same_shape([covered], [runs[-1][0]]):
            runs.pop()
            covered = 1
    return None if runs else replace(view, strides=tuple(reversed(strides)))


_STEPS = {
    aten.permute.default: _permute,
    aten.expand.default: _expand,
    aten.slice.Tensor: _slice,
    aten.select.int: _slice,
    aten.reshape.default: _reshape,
}
