"""The deprecated `constraints=`, and its translation to `dynamic_shapes=`."""

from __future__ import annotations

import inspect
import operator
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.export import Dim, ShapesCollection
from torch.export.dynamic_shapes import _combine_args
from torch.utils import _pytree as pytree

from turbine_te.errors import UsageError


@dataclass(frozen=True, eq=False)
class Constraint:
    """Some dimensions are dynamic, equal to each other, and within bounds."""

    dimensions: tuple[tuple[torch.Tensor, int], ...]
    lower: int = 0
    upper: int | None = None

    def __le__(self, bound: int) -> Constraint:
        return self._joined(Constraint((), upper=_integer(bound)))

    def __ge__(self, bound: int) -> Constraint:
        return self._joined(Constraint((), lower=_integer(bound)))

    def __lt__(self, bound: int) -> Constraint:
        return self <= _integer(bound) - 1

    def __gt__(self, bound: int) -> Constraint:
        return self >= _integer(bound) + 1

    def __eq__(self, other: Any) -> Constraint:  # type: ignore[override]
        return self._joined(other) if isinstance(other, Constraint) else (self >= other) <= other

    def __bool__(self) -> bool:
        raise UsageError("a constraint has no truth value", remedy="write `2 <= d <= 9` as the two constraints")

    def _joined(self, other: Constraint) -> Constraint:
        uppers = [each for each in (self.upper, other.upper) if each is not None]
        return Constraint(self.dimensions + other.dimensions, max(self.lower, other.lower), min(uppers, default=None))


def dynamic_dim(tensor: torch.Tensor, index: int) -> Constraint:
    """Marks a dimension as dynamic. Compare the result with an integer, or by `==` with another such."""
    if not isinstance(tensor, torch.Tensor) or not isinstance(index, int) or not -tensor.ndim <= index < tensor.ndim:
        shown = f"a tensor of rank {tensor.ndim}" if isinstance(tensor, torch.Tensor) else f"a {type(tensor).__name__}"
        raise UsageError(f"{shown} has no dimension {index!r}")
    return Constraint(((tensor, index % tensor.ndim),))


def to_dynamic_shapes(
    constraints: Iterable[Constraint], function: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    paths = pytree.tree_flatten_with_path(_combine_args(function, args, kwargs))[0]
    names = {id(leaf): "_".join(re.findall(r"\w+", pytree.keystr(path))) for path, leaf in reversed(paths)}
    shapes: dict[int, tuple[torch.Tensor, dict[int, Any]]] = {}
    taken = set()
    for group in _merged(constraints):
        if any(id(tensor) not in names for tensor, _ in group.dimensions):
            raise UsageError("a constraint is on a tensor that is not an argument of this call")
        first, axis = group.dimensions[0]
        name = f"{names[id(first)]}_{axis}"
        while name in taken:
            name += "_"
        taken.add(name)
        if group.upper is not None and group.lower > group.upper:
            raise UsageError(f"no size of dimension {axis} of '{names[id(first)]}' meets its constraints")
        dim = group.lower if group.lower == group.upper else Dim(name, min=group.lower, max=group.upper)
        for tensor, axis in group.dimensions:
            shapes.setdefault(id(tensor), (tensor, {}))[1][axis] = dim
    collection = ShapesCollection()
    for tensor, dims in shapes.values():
        collection[tensor] = dims
    return dict(collection.dynamic_shapes(function, args, kwargs))


def refuse_both(constraints: object, dynamic_shapes: object) -> None:
    if constraints is not None and dynamic_shapes:
        raise UsageError("constraints= and dynamic_shapes= cannot both be given", remedy="keep dynamic_shapes=")


@dataclass(frozen=True)
class Use:
    """A line that gave the keyword."""

    file: str
    line: int
    module: str

    @staticmethod
    def by_caller(depth: int) -> Use:
        """`depth` counts as the `stacklevel` of a warning does."""
        frame: Any = inspect.currentframe()
        for _ in range(depth):
            frame = frame.f_back
        return Use(frame.f_code.co_filename, frame.f_lineno, frame.f_globals.get("__name__", ""))

    def warn(self, dynamic_shapes: object) -> None:
        message = f"constraints= is deprecated; with torch.export.Dim, write dynamic_shapes={dynamic_shapes}"
        warnings.warn_explicit(message, DeprecationWarning, self.file, self.line, self.module)


def _merged(constraints: Iterable[Constraint]) -> list[Constraint]:
    """One constraint for each set of equal dimensions."""
    if not isinstance(constraints, list | tuple) or not all(isinstance(each, Constraint) for each in constraints):
        raise UsageError("constraints must be a list of what dynamic_dim gives, or of comparisons with that")
    groups: dict[tuple[int, int], Constraint] = {}
    for constraint in constraints:
        known = {
            id(group): group
            for tensor, axis in constraint.dimensions
            if (group := groups.get((id(tensor), axis))) is not None
        }
        for group in known.values():
            constraint = group._joined(constraint)
        places = {(id(tensor), axis): (tensor, axis) for tensor, axis in constraint.dimensions}
        groups.update(dict.fromkeys(places, replace(constraint, dimensions=tuple(places.values()))))
    return list({id(group): group for group in groups.values()}.values())


def _integer(bound: Any) -> int:
    if isinstance(bound, Constraint | torch.SymInt) or not hasattr(bound, "__index__"):
        raise UsageError("a dimension's bound must be a fixed integer; two dimensions can only be compared with ==")
    return operator.index(bound)
