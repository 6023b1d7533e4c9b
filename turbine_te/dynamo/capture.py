"""The front ends for an `nn.Module` and for an `ExportedProgram`."""

import inspect
import itertools
import warnings
from collections.abc import Hashable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import sympy
import torch
from torch.export import Dim, ExportedProgram

from turbine_te.dynamo import small_sizes
from turbine_te.dynamo.equivalence import covers, shapes_hold
from turbine_te.dynamo.examples import Examples, Place
from turbine_te.dynamo.from_exported import ambient_autocast, read_exported
from turbine_te.dynamo.hidden_state import refuse_hidden_state, watching
from turbine_te.dynamo.logs import quietly
from turbine_te.dynamo.model_state import enter_tensors, lent
from turbine_te.dynamo.program import STORED, EntryPoint, Function
from turbine_te.dynamo.proofs import drop_proven_assertions
from turbine_te.dynamo.respelling import respell
from turbine_te.dynamo.sizes import Axis
from turbine_te.dynamo.tensors import Member, TensorTable
from turbine_te.errors import ExportError, TurbineError, UsageError
from turbine_te.runtime.manifest import Argument


def enter_exported(program: ExportedProgram, name: str, tensors: TensorTable) -> dict[str, str]:
    """Returns the key of each parameter and buffer, by its name in the program."""
    hidden, values = program.graph_signature.non_persistent_buffers, {**program.constants, **program.state_dict}
    names = dict.fromkeys([*program.state_dict, *hidden])
    return tensors.add_model((Member(each, values[each], each not in hidden) for each in names), name)


def capture_exported(program: ExportedProgram, name: str, tensors: TensorTable) -> EntryPoint:
    function, arguments = read_exported(program, name, tensors, enter_exported(program, name, tensors))
    sizes, served, refusals = function.sizes, [], []
    ordinary = {symbol: int(sizes.shape_env.optimization_hint(symbol)) for symbol in sizes.dimensions}  # type: ignore[union-attr]
    # The model's code is out of reach, so the program is taken at its word wherever its own shapes add up.
    for pattern in small_sizes.patterns(sizes):
        if shapes_hold(function, {**ordinary, **pattern}):
            served.append(small_sizes.fixed_axes(sizes, pattern))
        else:
            reason = "the program was traced for larger sizes; export the nn.Module itself"
            refusals.append(small_sizes.refusal(sizes, pattern, reason))
    sizes.added += [*refusals, small_sizes.only(sizes, served)]
    return EntryPoint(name, arguments, [function])


class ModuleCapture:
    """Traces a call of a module. It keeps the traces, so a later `run` gives the module as the first one saw it."""

    def __init__(
        self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], shapes: Any, *, strict: bool
    ) -> None:
        self._module, self._strict, self._autocast = module, strict, ambient_autocast()
        if isinstance(module, torch.jit.ScriptModule):
            raise UsageError(
                "a TorchScript module cannot be exported", remedy="export the nn.Module that it was made from"
            )
        self._forward = inspect.signature(module.forward)
        self._check_call(args, kwargs)
        try:
            self._examples = Examples.of(module, args, kwargs, shapes)
        except Exception as error:
            raise UsageError(f"dynamic_shapes does not fit the examples: {error}") from error
        self._changed: set[str] = set()
        self._traces: dict[Hashable, ExportedProgram | TurbineError] = {}

    def run(self, name: str, tensors: TensorTable, keys: Mapping[str, str] | None = None) -> EntryPoint:
        return self.complete(self.general(name, tensors, keys))

    def general(self, name: str, tensors: TensorTable, keys: Mapping[str, str] | None = None) -> EntryPoint:
        """The entry point for sizes of 2 or more. Without `keys`, the module's tensors are entered here."""
        self._name, self._tensors = name, tensors
        self._keys = enter_tensors(self._module, tensors, name) if keys is None else keys
        function, arguments = self._trace_general()
        return EntryPoint(name, arguments, [function])

    def complete(self, entry: EntryPoint) -> EntryPoint:
        """Adds the small sizes to what `general` gave."""
        (general,) = entry.variants
        written = {old.meta.get(STORED) for old, _ in general.outputs.updates}
        names = {name for name, key in self._keys.items() if key in written}
        refuse_hidden_state(self._module, self._examples.inputs, self._changed, names)
        entry.variants = self._with_small_sizes(general)
        self._changed.clear()
        return entry

    @property
    def program(self) -> ExportedProgram:
        """The general trace, once there is one."""
        return self._program({})

    def _check_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        model = type(self._module).__name__
        if type(self._module).forward is torch.nn.Module.forward and "forward" not in vars(self._module):
            raise UsageError(f"{model} has no forward method")
        try:
            self._forward.bind(*args, **kwargs)
        except TypeError as error:
            raise UsageError(
                f"the example inputs do not fit {model}.forward: {error}",
                remedy="give an example of each required input, positionally or with args= and kwargs=",
            ) from error

    def _trace_general(self) -> tuple[Function, list[Argument]]:
        self._sizes, cautious = (self._examples.enlarged(automatic=automatic) for automatic in (True, False))
        if self._sizes != cautious:
            # An automatic axis of size 1 may be one that broadcasts, and then it must stay 1.
            try:
                with quietly():
                    traced = self._trace({})
                if self._admits_example(traced[0]):
                    return traced
            except TurbineError:
                pass
            self._sizes = cautious
        return self._trace({})

    def _trace(self, fixed: Mapping[Place, int], name: str | None = None) -> tuple[Function, list[Argument]]:
        function, arguments = read_exported(
            self._program(fixed), name or self._name, self._tensors, self._keys, self._forward, self._autocast
        )
        self._name_dimensions(function)
        return function, arguments

    def _program(self, fixed: Mapping[Place, int]) -> ExportedProgram:
        sizes = (frozenset(self._sizes.items()), frozenset(fixed.items()))
        if sizes not in self._traces:
            try:
                self._traces[sizes] = self._export_with_proofs(fixed)
            except TurbineError as error:
                self._traces[sizes] = error
        if isinstance(trace := self._traces[sizes], TurbineError):
            raise trace
        return trace

    def _export_with_proofs(self, fixed: Mapping[Place, int]) -> ExportedProgram:
        try:
            return self._export(fixed, defer=False)
        except ExportError as error:
            # torch refuses a Dim over conditions that always hold but that it cannot prove, as after some reshapes.
            if "Constraints violated" not in str(error):
                raise
            program = self._export(fixed, defer=True)
            if not drop_proven_assertions(program):
                raise
            return program

    def _export(self, fixed: Mapping[Place, int], *, defer: bool) -> ExportedProgram:
        args, kwargs, shapes = self._examples.variation(self._sizes, fixed)
        options = {"strict": self._strict, "prefer_deferred_runtime_asserts_over_guards": defer}
        # TorchDynamo would trace the watching hooks too. It warns of side effects itself.
        watcher: AbstractContextManager[set[str]] = nullcontext(set()) if self._strict else watching(self._module)
        try:
            with lent(self._module), torch.no_grad(), watcher as changed:
                if not self._strict:
                    respell(self._module)
                program = torch.export.export(self._module, args, kwargs, dynamic_shapes=shapes, **options)  # type: ignore[arg-type]
            self._changed |= changed
            return program
        except TurbineError:
            raise
        except Exception as error:
            remedy = None if args or kwargs else "if the model needs inputs, give examples of them"
            if "Cache" in str(error):
                remedy = "this kind of cache cannot be passed or returned: pass use_cache=False"
            elif "fake tensor in the exported program constant" in str(error):
                remedy = "use the parameter or buffer itself, or its .detach(), in place of its .data"
            model = type(self._module).__name__
            raise ExportError(
                f"torch.export cannot capture {model}: {type(error).__name__}: {error}", remedy=remedy
            ) from error

    def _name_dimensions(self, function: Function) -> None:
        for symbol, dimension in function.sizes.dimensions.items():
            dim = self._examples.dims.get(_place(function, dimension.source))  # type: ignore[arg-type]
            if isinstance(dim, Dim) and getattr(dim, "fn", sympy.sympify)(symbol) == dimension.source.size:
                dimension.given_name = getattr(dim, "root", dim).__name__
            # torch raises a lower bound to where it assumes all sizes to be; the user's own bound is what holds.
            if dim is not None and dimension.lower == small_sizes.ordinary_from(function.sizes, symbol):
                least = 1 if dim.min is None else dim.min
                dimension.lower = next(value for value in itertools.count() if dimension.size_at(value) >= least)

    def _admits_example(self, function: Function) -> bool:
        shapes, sizes = self._examples.shapes, function.sizes
        places = {axis.symbol: place for axis in sizes.axes if (place := _place(function, axis))}
        given = {symbol: sympy.Integer(shapes[index][axis]) for symbol, (index, axis) in places.items()}
        stayed_dynamic = all(place in places.values() for place in self._sizes)
        return stayed_dynamic and all(
            each.condition.xreplace(given) is not sympy.false for each in sizes.requirements()
        )

    def _with_small_sizes(self, general: Function) -> list[Function]:
        """Traces the model again at each small size, and keeps the graphs that differ from those before."""
        sizes, refusals = general.sizes, []
        served: list[tuple[Function, list[Mapping[sympy.Symbol, int]]]] = [(general, [])]
        for pattern in small_sizes.patterns(sizes):
            fixed = small_sizes.fixed_axes(sizes, pattern)
            places = {_place(general, axis): fixed[axis.symbol] for axis in sizes.axes if axis.symbol in fixed}
            try:
                with quietly(), warnings.catch_warnings(action="ignore"):
                    special, _ = self._trace(places, f"{self._name}${len(served)}")  # type: ignore[arg-type]
            except TurbineError as error:
                reason = f"the model raised {type(error.__cause__ or error).__name__} when traced at that size"
                is_plain = isinstance(error, UsageError)
                refusals.append(
                    small_sizes.refusal(sizes, pattern, str(error).partition("\n")[0] if is_plain else reason)
                )
                continue
            covered = next((known for function, known in served if covers(function, special, fixed)), None)
            if covered is not None:
                covered.append(fixed)
            elif small_sizes.is_empty(sizes, pattern):
                refusals.append(small_sizes.refusal(sizes, pattern, "the model takes another path for empty inputs"))
            else:
                served.append((special, []))
                special.serves.append({axis: fixed[axis.symbol] for axis in sizes.axes if axis.symbol in fixed})
                reason = f"the model takes another path there, which is the function '{special.name}'"
                refusals.append(small_sizes.refusal(sizes, pattern, reason))
        sizes.added += refusals
        for function, known in served:
            function.sizes.added.append(small_sizes.only(function.sizes, known))
            function.serves += [
                {axis: each[axis.symbol] for axis in sizes.axes if axis.symbol in each} for each in known
            ]
        return [function for function, _ in served]


def _place(function: Function, axis: Axis) -> Place | None:
    """Where an axis is among the example tensors, which leave out the integer inputs."""
    tensors_before = sum(isinstance(node.meta["val"], torch.Tensor) for node in function.inputs[: axis.input])
    return None if axis.axis is None else (tensors_before, axis.axis)
