"""`export`: the one call that captures a model."""

import gc
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.export import ExportedProgram

from turbine_te.aot.output import ExportOutput
from turbine_te.dynamo.capture import ModuleCapture, capture_exported
from turbine_te.dynamo.pipeline import optimize
from turbine_te.dynamo.program import Program
from turbine_te.dynamo.tensors import TensorTable
from turbine_te.errors import UsageError
from turbine_te.nn.fp8_layer import inspect_scales


@contextmanager
def _without_collections() -> Iterator[None]:
    """Tracing makes many objects that stay alive, and searching them for garbage would take an eighth of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collections()
def export(
    mdl: torch.nn.Module | ExportedProgram,
    /,
    *example_args: Any,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    external_params: bool = False,
    module_name: str | None = None,
    function_name: str | None = None,
    strict_export: bool = False,
) -> ExportOutput:
    """Captures a model, which is left as it was, for compilation.

    Args:
        mdl: An `nn.Module`, or an `ExportedProgram`, which has its own examples and dynamic shapes.
        example_args: Example inputs. Only their types and shapes matter; Python values among them are fixed.
        args: The same, as a tuple.
        kwargs: Example inputs by keyword.
        dynamic_shapes: The sizes that may vary, in any form that `torch.export.export` takes.
        external_params: Keep parameters and persistent buffers in a file of their own.
        module_name: The name of the IREE module; `module` by default.
        function_name: The name of the entry point; `main` by default.
        strict_export: Trace with TorchDynamo, as `torch.export.export(strict=True)` does.
    """
    module_name, function_name = (
        _name("module_name", module_name, "module"),
        _name("function_name", function_name, "main"),
    )
    if "$" in function_name:
        raise UsageError("function_name cannot contain '$'")
    if module_name in ("hal", "io_parameters") or "." in module_name:
        raise UsageError("module_name cannot contain '.', or be 'hal' or 'io_parameters', which are IREE's own modules")

    tensors = TensorTable(external=external_params)
    if isinstance(mdl, ExportedProgram):
        options = {"args": args, "kwargs": kwargs, "dynamic_shapes": dynamic_shapes}
        options |= {"example inputs": example_args or None, "strict_export": strict_export or None}
        if given := [name for name, value in options.items() if value is not None]:
            raise UsageError(
                f"an ExportedProgram is already traced, so {' and '.join(given)} cannot apply to it",
                remedy="pass them to torch.export.export, or export the nn.Module itself",
            )
        entry = capture_exported(mdl, function_name, tensors)
    elif isinstance(mdl, torch.nn.Module):
        if example_args and args is not None:
            raise UsageError("example inputs were given both positionally and as args=")
        if not isinstance(args, tuple | list | None) or not isinstance(kwargs, Mapping | None):
            raise UsageError("args must be a tuple and kwargs a dict", remedy="for a single input, write args=(x,)")
        inspect_scales(mdl)
        capture = ModuleCapture(
            mdl, tuple(args or example_args), dict(kwargs or {}), dynamic_shapes, strict=strict_export
        )
        entry = capture.run(function_name, tensors)
    else:
        shown = f"the class {mdl.__name__}" if isinstance(mdl, type) else f"a {type(mdl).__name__}"
        raise UsageError(f"export takes an nn.Module or an ExportedProgram, but got {shown}")

    program = Program(module_name, [entry], tensors)
    optimize(program)
    return ExportOutput(program)


def _name(option: str, value: object, default: str) -> str:
    if value is None:
        return default
    if not isinstance(value, str) or not value or "\0" in value:
        raise UsageError(f"{option} must be a non-empty string, but got {value!r}")
    return value
