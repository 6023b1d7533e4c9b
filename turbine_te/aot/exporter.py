"""`export`: the one call that captures a model."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from turbine_te.aot.arguments import checked_examples, checked_function_name, checked_module_name
from turbine_te.aot.assembly import assemble
from turbine_te.aot.compiled_module import CompiledModule, bind, members_of
from turbine_te.aot.constraints import Constraint, Use, refuse_both, to_dynamic_shapes
from turbine_te.aot.decompositions import current_aot_decompositions
from turbine_te.aot.output import ExportOutput
from turbine_te.aot.programs import FxPrograms, decomposed, read_program
from turbine_te.dynamo.capture import ModuleCapture
from turbine_te.dynamo.pipeline import optimize, without_collections
from turbine_te.dynamo.program import EntryPoint, Program
from turbine_te.dynamo.tensors import TensorTable
from turbine_te.errors import UsageError
from turbine_te.nn.fp8_layer import inspect_scales


def export(
    mdl: torch.nn.Module | ExportedProgram | FxPrograms | type[CompiledModule],
    /,
    *example_args: Any,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    constraints: Sequence[Constraint] | None = None,
    external_params: bool = False,
    module_name: str | None = None,
    function_name: str | None = None,
    strict_export: bool = False,
    import_symbolic_shape_expressions: bool = False,
) -> ExportOutput:
    """Captures a model, which is left as it was, for compilation.

    Args:
        mdl: An `nn.Module`; or an `ExportedProgram`, `FxPrograms` or a subclass of `CompiledModule`, which have their
            own examples and dynamic shapes.
        example_args: Example inputs. Only their types and shapes matter; Python values among them are fixed.
        args: The same, as a tuple.
        kwargs: Example inputs by keyword.
        dynamic_shapes: The sizes that may vary, in any form that `torch.export.export` takes.
        constraints: The same, in the deprecated form that `dynamic_dim` gives.
        external_params: Keep parameters and persistent buffers in a file of their own.
        module_name: The name of the IREE module; `module` by default, or a CompiledModule's own.
        function_name: The name of the entry point; `main` by default.
        strict_export: Trace with TorchDynamo, as `torch.export.export(strict=True)` does.
        import_symbolic_shape_expressions: State the ranges and relations of dynamic sizes in `mlir_module`.
    """
    is_class = isinstance(mdl, type) and issubclass(mdl, CompiledModule) and mdl is not CompiledModule
    if not is_class and not isinstance(mdl, torch.nn.Module | ExportedProgram | FxPrograms):
        shown = f"the class {mdl.__name__}" if isinstance(mdl, type) else f"a {type(mdl).__name__}"
        raise UsageError(
            f"export takes an nn.Module, an ExportedProgram, FxPrograms or a CompiledModule subclass, but got {shown}"
        )
    kind: Any = mdl if is_class else CompiledModule
    name = checked_module_name(getattr(kind, "__export_name__", "module") if module_name is None else module_name)
    main = checked_function_name("main" if function_name is None else function_name)
    tensors = TensorTable(external=external_params)

    with without_collections():
        if isinstance(mdl, torch.nn.Module):
            if example_args and args is not None:
                raise UsageError("example inputs were given both positionally and as args=")
            examples = checked_examples(example_args if args is None else args, kwargs)
            refuse_both(constraints, dynamic_shapes)
            if constraints is not None:
                dynamic_shapes = to_dynamic_shapes(constraints, mdl, *examples)
                Use.by_caller(2).warn(dynamic_shapes)
            inspect_scales(mdl)
            entry = ModuleCapture(mdl, *examples, dynamic_shapes, strict=strict_export).run(main, tensors)
            entries = [decomposed(entry, current_aot_decompositions())]
        else:
            options = {"args": args, "kwargs": kwargs, "dynamic_shapes": dynamic_shapes, "constraints": constraints}
            options |= {"example inputs": example_args or None, "strict_export": strict_export or None}
            options |= {} if isinstance(mdl, ExportedProgram) else {"function_name": function_name}
            _refuse_given(options, mdl)
            entries = _traced(mdl, main, tensors)
        program = Program(name, entries, tensors, import_symbolic_shape_expressions)
        optimize(program)
    return bind(object.__new__(kind), ExportOutput(program))


def _traced(
    mdl: ExportedProgram | FxPrograms | type[CompiledModule], main: str, tensors: TensorTable
) -> list[EntryPoint]:
    if isinstance(mdl, ExportedProgram):
        return [read_program(mdl, main, tensors)]
    if isinstance(mdl, FxPrograms):
        return assemble({name: each.target for name, each in mdl.programs.items()}, tensors)
    return assemble(members_of(mdl), tensors, mdl)


def _refuse_given(options: Mapping[str, Any], mdl: object) -> None:
    if given := " and ".join(name for name, value in options.items() if value is not None):
        if isinstance(mdl, ExportedProgram):
            raise UsageError(
                f"an ExportedProgram is already traced, so {given} cannot apply to it",
                remedy="pass them to torch.export.export, or export the nn.Module itself",
            )
        raise UsageError(f"{given} cannot apply to a set of functions, each of which has its own name and input types")
