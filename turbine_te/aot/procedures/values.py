"""Globals as a procedure sees them, and the checks of values against their types."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from turbine_te.aot.abstract import Abstract, AbstractScalar, type_of
from turbine_te.aot.declarations import Global
from turbine_te.aot.procedures.scalars import NUMBERS, Scalar
from turbine_te.aot.procedures.trace import current_trace
from turbine_te.errors import UsageError


def conformed(value: Any, kind: Abstract, label: str) -> Tensor:
    """The value as a tensor. A number that has no type of its own takes the one that is wanted, if it fits."""
    trace = current_trace(label)
    if isinstance(value, NUMBERS) and not isinstance(value, Scalar) and not kind.size:
        given = Scalar.of(value)
        if _category(given.dtype) == _category(kind.dtype) or (given.is_integer and kind.dtype.is_floating_point):
            value = Scalar(value, kind.dtype)
    tensor = value.tensor if isinstance(value, Scalar) else trace.resolved(value)
    shown = type_of(tensor) if isinstance(tensor, Tensor) and not isinstance(value, Scalar) else repr(value)
    message = f"{label} must be {kind}, but got {shown}"
    if not isinstance(tensor, Tensor) or (tensor.dtype, tensor.ndim) != (kind.dtype, len(kind.size)):
        raise UsageError(message)
    for size, wanted in zip(tensor.shape, kind.size, strict=True):
        trace.require(wanted is None or size == wanted, message)
    return tensor


def as_argument(tensor: Tensor, kind: Abstract) -> Any:
    return Scalar(tensor, kind.dtype) if isinstance(kind, AbstractScalar) else current_trace("it").equipped(tensor)


def paired(tree: Any, value: Any, path: str) -> Iterator[tuple[Any, Any, str]]:
    """Each leaf of `tree`, with the part of `value` in its place and its path. Lists and tuples pass for each other."""
    if pytree.tree_is_leaf(tree):
        yield tree, value, path
    elif isinstance(tree, dict):
        if not isinstance(value, dict) or value.keys() != tree.keys():
            raise UsageError(f"{path} must be a dict with the keys {list(tree)}")
        for key, child in tree.items():
            yield from paired(child, value[key], f"{path}[{key!r}]")
    else:
        children, given = (
            _children(tree),
            None if pytree.tree_is_leaf(value) or isinstance(value, dict) else _children(value),
        )
        if given is None or len(given) != len(children):
            raise UsageError(f"{path} must be a {type(tree).__name__} of {len(children)} items")
        for place, child in enumerate(children):
            yield from paired(child, given[place], f"{path}[{place}]")


def load(tree: Any) -> Any:
    """Each leaf is the global itself, so it shows what is stored later."""
    if isinstance(tree, Global):
        trace = current_trace(tree.name)
        return (
            _global_scalar(tree) if isinstance(tree.type, AbstractScalar) else trace.equipped(trace.stand_in(tree.key))
        )
    if isinstance(tree, dict) or type(tree) in (list, tuple):
        return current_trace("a tree of globals").view_of(tree, _GlobalDict if isinstance(tree, dict) else _GlobalList)
    return pytree.tree_map(load, tree, is_leaf=lambda each: each is not tree)


def store(tree: Any, value: Any, path: str) -> None:
    trace, stores = current_trace(path), []
    for target, leaf, label in paired(tree, value, path):
        if not trace.findings.closure.tensors[target.key].writable:
            raise UsageError(f"the global '{target.name}' is immutable", remedy="declare it with mutable=True")
        new = conformed(leaf, target.type, label)
        # The copies let leaves trade places.
        stores += [] if new is trace.stand_in(target.key) else [(target.key, new.detach().clone())]
    with torch.no_grad():
        for key, new in stores:
            trace.stand_in(key).copy_(new)


def plain(tree: Any) -> Any:
    """With ordinary containers in place of those of globals."""
    return pytree.tree_map(lambda leaf: leaf, tree)


def _global_scalar(target: Global) -> Scalar:
    scalar = Scalar(lambda: current_trace(target.name).stand_in(target.key), target.type.dtype)
    vars(scalar)["set"] = lambda value: store(target, value, target.name)
    return scalar


def _refuse(*_args: Any, **_kwargs: Any) -> Any:
    raise UsageError(
        "a tree of globals keeps its shape", remedy="assign to its leaves, or copy it with list() or dict()"
    )


class _GlobalDict(dict[Any, Any]):
    __delitem__ = __ior__ = clear = pop = popitem = setdefault = _refuse

    def __init__(self, tree: dict[Any, Any]) -> None:
        super().__init__({key: load(child) for key, child in tree.items()})
        self.tree = tree

    def __setitem__(self, key: Any, value: Any) -> None:
        store(self.tree[key], value, f"the global [{key!r}]")

    def update(self, *args: Any, **kwargs: Any) -> None:
        values = dict(*args, **kwargs)
        store({key: self.tree[key] for key in values}, values, "the global")


class _GlobalList(list[Any]):
    __delitem__ = __iadd__ = __imul__ = append = clear = extend = insert = pop = remove = reverse = sort = _refuse

    def __init__(self, tree: list[Any] | tuple[Any, ...]) -> None:
        super().__init__(map(load, tree))
        self.tree = tree

    def __setitem__(self, place: Any, value: Any) -> None:
        store(self.tree[place], value, f"the global [{place}]")


def _children(tree: Any) -> list[Any]:
    return list(pytree.tree_leaves(tree, is_leaf=lambda each: each is not tree))


def _category(dtype: torch.dtype) -> tuple[bool, bool]:
    return dtype == torch.bool, dtype.is_floating_point


# They flatten as the containers that they stand for.
pytree.register_pytree_node(
    _GlobalDict,
    lambda view: (list(view.values()), list(view)),
    lambda values, keys: dict(zip(keys, values, strict=True)),
    flatten_with_keys_fn=lambda view: ([(pytree.MappingKey(key), each) for key, each in view.items()], list(view)),
)
pytree.register_pytree_node(
    _GlobalList,
    lambda view: (list(view), type(view.tree)),
    lambda values, kind: kind(values),
    flatten_with_keys_fn=lambda view: (
        [(pytree.SequenceKey(at), each) for at, each in enumerate(view)],
        type(view.tree),
    ),
)
