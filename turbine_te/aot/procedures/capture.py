"""Traces a procedure to an entry point."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.fx.experimental.symbolic_shapes import canonicalize_bool_expr
from torch.utils import _pytree as pytree

from turbine_te.aot.abstract import AbstractScalar
from turbine_te.aot.procedures.example_sizes import GUESSES, Sizes, admits, breadth, nearest_sizes
from turbine_te.aot.procedures.gradients import below_autograd
from turbine_te.aot.procedures.procedure import Procedure, Receiver
from turbine_te.aot.procedures.reach import models_named_by
from turbine_te.aot.procedures.scalars import NUMBERS, Scalar
from turbine_te.aot.procedures.trace import TABLE, Findings, Restart, Trace
from turbine_te.dynamo.capture import ModuleCapture
from turbine_te.dynamo.logs import quietly
from turbine_te.dynamo.model_state import with_forward
from turbine_te.dynamo.program import EntryPoint, Function
from turbine_te.dynamo.sizes import Axis, expression
from turbine_te.dynamo.user_decompositions import apply_table
from turbine_te.errors import ExportError, TurbineError, UsageError

_DISCOVERIES = 4  # restarts for new tensors; after those, the body must be making them anew each time
_EMPTY_AXES = 4  # with up to so many dynamic axes, each may be empty, which costs a trace
_SCALAR_TYPES = (torch.bool, torch.int32, torch.int64, torch.float32, torch.float64)


@dataclass
class _Attempt:
    capture: ModuleCapture = field(init=False)
    entry: EntryPoint = field(init=False)
    is_general: bool = True
    scalar_results: list[tuple[pytree.TreeSpec, frozenset[int]]] = field(default_factory=list)


class ProcedureCapture:
    def __init__(self, procedure: Procedure, receiver: Receiver, findings: Findings) -> None:
        procedure.check_types()
        self._procedure, self._receiver, self._findings = procedure, receiver, findings
        self._kinds, self._structure = pytree.tree_flatten(tuple(procedure.types.values()))
        names = (path for each, tree in procedure.types.items() for path in [each] * len(pytree.tree_leaves(tree)))
        self._axes = [
            Axis(place, axis, name, sympy.nan)
            for place, (name, kind) in enumerate(zip(names, self._kinds, strict=True))
            for axis, size in enumerate(kind.size)
            if size is None
        ]

    def run(self) -> EntryPoint:
        findings, discoveries = self._findings, 0
        for model in models_named_by(self._procedure.function):
            findings.closure.add_model(model)
        while True:
            try:
                attempt = self._broadest()
                attempt.is_general = False
                entry = attempt.capture.complete(attempt.entry)
                break
            except Restart as restart:
                models, tensors = restart.args
                for model in models:
                    findings.closure.add_model(model)
                for tensor in tensors:
                    findings.closure.add_tensor(tensor)
                discoveries += bool(tensors) and not models
                findings.discovers = discoveries < _DISCOVERIES
        for function in entry.variants:
            self._finish(function, attempt)
        return entry

    def _broadest(self) -> _Attempt:
        """A guess may not suit the ops, or may lead them down a path that few other sizes take."""
        symbols, tried, attempts, errors = [axis.symbol for axis in self._axes], [], [], []  # type: ignore[var-annotated]
        for guess in GUESSES:
            sizes = nearest_sizes(guess, symbols, self._findings.conditions)
            if sizes is None or sizes in tried or any(admits(each.entry.variants[0], sizes) for each in attempts):
                continue
            tried.append(sizes)
            try:
                with quietly():
                    attempts.append(self._attempt(sizes))
            except UsageError:
                if not attempts:
                    raise
            except TurbineError as error:
                errors.append(error)
        if not attempts:
            unmet = UsageError(f"no sizes of 2 or more meet all the constraints in '{self._procedure.name}'")
            if len(errors) > 1:
                errors[0].add_note(
                    f"It failed with dynamic sizes of {[sorted(set(each.values())) for each in tried]}. "
                    "If it needs other sizes, state them in a jittable's dynamic_shapes=."
                )
            raise errors[0] if errors else unmet
        return max(attempts, key=lambda each: breadth(each.entry.variants[0], symbols))

    def _attempt(self, sizes: Sizes) -> _Attempt:
        attempt, name = _Attempt(), self._procedure.name
        host = with_forward(
            name, lambda host, /, *args: self._forward(attempt, host, keys, args), self._procedure.signature
        )
        keys = self._findings.closure.attach(host)
        shapes: list[Any] = [list(kind.size) for kind in self._kinds]
        dims: list[Any] = [{} for _ in self._kinds]
        for axis in self._axes:
            shapes[axis.input][axis.axis] = sizes[axis.symbol]
            dims[axis.input][axis.axis] = Dim.AUTO(min=0) if len(self._axes) <= _EMPTY_AXES else Dim.AUTO
        examples = [torch.zeros(shape, dtype=kind.dtype) for shape, kind in zip(shapes, self._kinds, strict=True)]
        args, dynamic_shapes = pytree.tree_unflatten(examples, self._structure), torch.export.ShapesCollection()
        for example, own in zip(examples, dims, strict=True):
            dynamic_shapes[example] = own
        attempt.capture = ModuleCapture(host, args, {}, dynamic_shapes if self._axes else None, strict=False)
        attempt.entry = attempt.capture.general(name, self._findings.closure.tensors, keys)

        dynamic = {axis.symbol for axis in attempt.entry.variants[0].sizes.axes}
        pinned = {
            symbol for each in self._findings.conditions if isinstance(each, sympy.Eq) for symbol in each.free_symbols
        }
        for axis in self._axes:
            if axis.symbol not in dynamic | pinned:
                raise ExportError(
                    f"{axis.label} is dynamic, but the procedure '{name}' works at one size only",
                    remedy="give it a fixed size, or do not turn its size into a Python int, as range() does",
                )
        return attempt

    def _forward(self, attempt: _Attempt, host: nn.Module, keys: Mapping[str, str], args: Any) -> Any:
        inputs = pytree.tree_leaves(args)
        axes = {axis.symbol: inputs[axis.input].shape[axis.axis] for axis in self._axes}
        trace = Trace(self._findings, host, keys, axes, is_general=attempt.is_general)
        before = {key: getattr(*slot) for key, slot in trace.slots.items()}

        for tensor in before.values() if torch.compiler.is_exporting() else ():
            tensor.grad = None  # no gradient is kept from before the export

        def body() -> tuple[Any, dict[str, Tensor]]:
            with trace.active():
                leaves, structure = pytree.tree_flatten(self._procedure(self._receiver, *args))
                results = pytree.tree_unflatten([self._result(trace, leaf) for leaf in leaves], structure)
            scalars = frozenset(place for place, leaf in enumerate(leaves) if isinstance(leaf, (Scalar, *NUMBERS)))
            attempt.scalar_results.append((pytree.tree_structure(results), scalars))
            return results, {
                key: now for key, slot in trace.slots.items() if (now := getattr(*slot)) is not before[key]
            }

        if not self._findings.differentiates:
            return body()[0]
        if not torch.compiler.is_exporting():
            with torch.enable_grad():
                return pytree.tree_map_only(Tensor, Tensor.detach, body()[0])
        results, assigned = below_autograd(body, [*inputs, *before.values()])
        for key, value in assigned.items():
            setattr(*trace.slots[key], value)
        return results

    def _result(self, trace: Trace, leaf: Any) -> Tensor | None:
        if isinstance(leaf, (Scalar, *NUMBERS)):
            tensor = Scalar.of(leaf).tensor
            widest = torch.float64 if tensor.is_floating_point() else torch.int64
            return tensor.clone() if tensor.dtype in _SCALAR_TYPES else tensor.to(widest)
        if not isinstance(leaf, Tensor | None):
            raise UsageError(
                f"the procedure '{self._procedure.name}' returns a {type(leaf).__name__}",
                remedy="return tensors, numbers, None, or tuples, lists and dicts of them",
            )
        return None if leaf is None else trace.resolved(leaf).clone()

    def _finish(self, function: Function, attempt: _Attempt) -> None:
        function.scalar_inputs = frozenset(
            at for at, kind in enumerate(self._kinds) if isinstance(kind, AbstractScalar)
        )
        function.scalar_results = next(found for spec, found in attempt.scalar_results if spec == function.result_spec)
        for check in function.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_scalar.default):
            key = (function.sizes.shape_env, canonicalize_bool_expr(expression(check.args[0])))
            check.update_arg(1, self._findings.messages.get(key, check.args[1]))
        nodes = list(function.graph.nodes)
        for place, table in enumerate(self._findings.tables):
            apply_table(function, table, [node for node in nodes if node.meta.get("custom", {}).get(TABLE, 0) == place])
