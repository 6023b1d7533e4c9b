"""`FxProgramsBuilder`, and reading an `ExportedProgram` as an entry point."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn
from torch.export import ExportedProgram

from turbine_te.aot.arguments import checked_examples, checked_function_name
from turbine_te.aot.decompositions import current_aot_decompositions
from turbine_te.dynamo.capture import ModuleCapture, capture_exported
from turbine_te.dynamo.model_state import enter_tensors, members, show_in_errors, with_forward
from turbine_te.dynamo.program import EntryPoint
from turbine_te.dynamo.tensors import TensorTable
from turbine_te.dynamo.user_decompositions import Table, apply_table
from turbine_te.errors import UsageError
from turbine_te.nn.fp8_layer import inspect_scales

_ORIGIN = "_turbine_te_origin"  # on a program from a builder


@dataclass
class ExportTarget:
    target: ExportedProgram


class FxPrograms:
    """Programs that share weights and state. Each becomes a function, which is private if its name starts with `_`."""

    def __init__(self) -> None:
        self.programs: dict[str, ExportTarget] = {}


class FxProgramsBuilder(FxPrograms):
    def __init__(self, root_module: nn.Module) -> None:
        super().__init__()
        if not isinstance(root_module, nn.Module):
            raise UsageError(f"root_module must be an nn.Module, but got a {type(root_module).__name__}")
        self.root_module = root_module

    def export_program(
        self,
        f: Callable[..., Any] | None = None,
        *,
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        dynamic_shapes: Any = None,
        strict: bool = False,
        name: str | None = None,
    ) -> Any:
        """Exports `f(root_module, *args, **kwargs)` now, and returns the program. Without `f`, a decorator."""
        if f is None:
            return partial(
                self.export_program, args=args, kwargs=kwargs, dynamic_shapes=dynamic_shapes, strict=strict, name=name
            )
        name = checked_function_name(getattr(f, "__name__", None) if name is None else name)
        if name in self.programs:
            raise UsageError(f"there is already a program named '{name}'", remedy="pass another name=")
        show_in_errors(f)
        signature = inspect.signature(partial(f, self.root_module))
        caller = with_forward(name, lambda module, /, *args, **kwargs: f(module.root, *args, **kwargs), signature)
        caller.root = self.root_module
        inspect_scales(caller)
        capture = ModuleCapture(caller, *checked_examples(args, kwargs), dynamic_shapes, strict=strict)
        capture.run(name, TensorTable(external=True))

        program = capture.program
        # A tensor that is not on the CPU was traced as a stand-in.
        program.state_dict.update({each: value for each, value, _ in members(caller) if each in program.state_dict})
        setattr(program, _ORIGIN, _Origin(self.root_module, capture, current_aot_decompositions()))
        self.programs[name] = ExportTarget(program)
        return program


@dataclass
class _Origin:
    """It has the traces at small sizes too, which the program itself lacks."""

    root: nn.Module
    capture: ModuleCapture
    decompositions: Table

    def __deepcopy__(self, _memo: object) -> None:
        return None  # a copy of the program has tensors of its own


def read_program(program: ExportedProgram, name: str, tensors: TensorTable) -> EntryPoint:
    if (origin := getattr(program, _ORIGIN, None)) is None:
        return decomposed(capture_exported(program, name, tensors), current_aot_decompositions())
    keys = {f"root.{each}": key for each, key in enter_tensors(origin.root, tensors, name).items()}
    return decomposed(origin.capture.run(name, tensors, keys), origin.decompositions)


def decomposed(entry: EntryPoint, table: Table) -> EntryPoint:
    for function in (each for variant in entry.variants for each in variant.with_regions):
        apply_table(function, table, function.graph.nodes)
    return entry
