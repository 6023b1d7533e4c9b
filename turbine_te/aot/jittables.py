"""`jittable`: a function of tensors for procedures to call."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.export import Dim
from torch.export.dynamic_shapes import _combine_args, _tree_map_with_path
from torch.utils import _pytree as pytree

from turbine_te.aot.constraints import Constraint, Use, refuse_both, to_dynamic_shapes
from turbine_te.aot.decompositions import current_aot_decompositions, registered
from turbine_te.aot.procedures.reach import models_named_by
from turbine_te.aot.procedures.trace import Trace, current_trace
from turbine_te.aot.procedures.values import plain
from turbine_te.dynamo.model_state import show_in_errors
from turbine_te.dynamo.user_decompositions import Table
from turbine_te.errors import UsageError

_PASSES = ("functorch_functionalize",)


class jittable:
    """Each call is traced into the procedure that makes it. The function's writes to its arguments stay inside it.

    Args:
        wrapped_f: A function with no `self`, a bound method or an `nn.Module`.
        decompose_ops: Ops to decompose, besides those of the table.
        decomposition_table: By default, the one that is current now.
        dynamic_shapes: Bounds and equalities that each call checks, by parameter name or as `arg0_1`, `arg1_1`, ... for
            the flattened tensors. A call may also give them.
        constraints: The same, in the deprecated form.
        function_name: Its name in messages.
        passes: Writes are always functionalized.
    """

    def __init__(
        self,
        wrapped_f: Callable[..., Any],
        *,
        decompose_ops: Sequence[Any] | None = None,
        decomposition_table: Table | None = None,
        dynamic_shapes: Mapping[str, Any] | None = None,
        constraints: Sequence[Constraint] | None = None,
        function_name: str | None = None,
        passes: Sequence[str] = _PASSES,
    ) -> None:
        if not callable(wrapped_f):
            raise UsageError(f"jittable takes a function, but got a {type(wrapped_f).__name__}")
        if unknown := [each for each in passes if each not in _PASSES]:
            raise UsageError(f"unknown pass {unknown[0]!r}; the only one is {_PASSES[0]!r}")
        refuse_both(constraints, dynamic_shapes)
        self.wrapped_f, self.dynamic_shapes, self.constraints = wrapped_f, dynamic_shapes, constraints
        show_in_errors(wrapped_f)
        self.function_name = function_name or getattr(wrapped_f, "__name__", type(wrapped_f).__name__)
        table = current_aot_decompositions() if decomposition_table is None else dict(decomposition_table)
        self.decomposition_table = table | registered(decompose_ops or ())
        self._use = None if constraints is None else Use.by_caller(2)

    def __repr__(self) -> str:
        return f"<jittable {self.function_name}>"

    def __call__(
        self,
        /,
        *args: Any,
        dynamic_shapes: Mapping[str, Any] | None = None,
        constraints: Sequence[Constraint] | None = None,
        **kwargs: Any,
    ) -> Any:
        trace, (args, kwargs) = current_trace(f"the jittable '{self.function_name}'"), plain((args, kwargs))
        for model in models_named_by(self.wrapped_f):
            trace.note_module(model)
        trace.reach.add(self.wrapped_f)
        use = self._use if constraints is None else Use.by_caller(2)
        refuse_both(use, dynamic_shapes or self.dynamic_shapes)
        if use:
            given = [*_listed(self.constraints), *_listed(constraints)]
            dynamic_shapes = to_dynamic_shapes(given, self._described(), args, kwargs)
            trace.findings.uses.setdefault(use, dynamic_shapes)
        shapes = {**self._by_name(self.dynamic_shapes, args, kwargs), **self._by_name(dynamic_shapes, args, kwargs)}
        self._enforce(trace, list(self._dimensions(shapes, args, kwargs)))

        with trace.decomposing_by(self.decomposition_table):
            args, kwargs = _copied(trace, (args, kwargs))
            return _copied(trace, self.wrapped_f(*args, **kwargs))

    def _described(self) -> Callable[..., Any]:
        """The function, or for one of torch's own, which have no signature, another that takes anything."""
        return (lambda *args, **kwargs: None) if inspect.isbuiltin(self.wrapped_f) else self.wrapped_f

    def _by_name(self, shapes: Any, args: Any, kwargs: Any) -> Mapping[str, Any]:
        if isinstance(shapes, tuple | list):
            return dict(zip(_combine_args(self._described(), args, kwargs), shapes, strict=False))
        return shapes or {}

    def _dimensions(self, shapes: Mapping[str, Any], args: Any, kwargs: Any) -> Iterator[tuple[str, Any, Any]]:
        """Each dimension that `shapes` describes: its label, its size and its `Dim`."""
        found: list[tuple[str, Tensor, Any]] = []
        arguments = _combine_args(self._described(), args, kwargs) if shapes else {}
        leaves = pytree.tree_leaves((args, kwargs))
        for name, spec in shapes.items():
            flat = re.fullmatch(r"arg(\d+)_1", name)
            if name not in arguments and not (flat and int(flat[1]) < len(leaves)):
                raise UsageError(f"dynamic_shapes names '{name}', which is no argument of '{self.function_name}'")
            if spec is not None:
                _tree_map_with_path(
                    lambda path, leaf, dims, name=name: found.append((name + pytree.keystr(path), leaf, dims)),
                    arguments[name] if name in arguments else leaves[int(flat[1])],  # type: ignore[index]
                    spec,
                    tree_name="inputs",
                )
        for name, tensor, dims in found:
            for axis, dim in dims.items() if isinstance(dims, dict) else enumerate(dims or ()):
                if not isinstance(tensor, Tensor) or not -tensor.ndim <= axis < tensor.ndim:
                    raise UsageError(f"dynamic_shapes names dimension {axis} of '{name}', which has none")
                yield f"dimension {axis} of '{name}' in '{self.function_name}'", tensor.shape[axis], dim

    def _enforce(self, trace: Trace, dimensions: list[tuple[str, Any, Any]]) -> None:
        named: dict[str, tuple[str, Any]] = {}
        for label, size, dim in sorted(dimensions, key=lambda each: hasattr(each[2], "root")):
            if isinstance(dim, int):
                trace.require(size == dim, f"{label} must be {dim}")
            elif isinstance(dim, Dim):
                root, derive = getattr(dim, "root", dim), getattr(dim, "fn", lambda size: size)
                factor, offset = derive(1) - derive(0), derive(0)
                first, value = named.setdefault(root.__name__, (label, (size - offset) // factor))
                trace.require(size == derive(value), f"{label} must be {dim.__name__}, in agreement with {first}")
            if isinstance(lower := getattr(dim, "min", None), int):
                trace.require(size >= lower, f"{label} must be at least {lower}")
            if isinstance(upper := getattr(dim, "max", None), int):
                trace.require(size <= upper, f"{label} must be at most {upper}")


def _listed(constraints: Any) -> Sequence[Any]:
    return () if constraints is None else constraints if isinstance(constraints, list | tuple) else [constraints]


def _copied(trace: Trace, tree: Any) -> Any:
    """Values pass in and out, so a later write on one side does not show on the other. Most copies are dropped."""
    return pytree.tree_map(
        lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, pytree.tree_map(trace.resolved, tree)
    )
