"""`CompiledModule`: a class whose attributes declare a module's globals and functions."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from iree.compiler import ir

from turbine_te.aot.arguments import checked_module_name
from turbine_te.aot.assembly import Member, as_member, assemble
from turbine_te.aot.jittables import jittable as _jittable
from turbine_te.aot.output import ExportOutput, phase_of
from turbine_te.dynamo.pipeline import optimize, without_collections
from turbine_te.dynamo.program import Program
from turbine_te.dynamo.tensors import TensorTable
from turbine_te.errors import UsageError


class _helper:
    """An attribute of the base class alone, so that subclasses may use its name."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __get__(self, instance: object, owner: type) -> Callable[..., Any]:
        if owner is not CompiledModule:
            raise AttributeError(f"'{self._function.__name__}' is reached as CompiledModule.{self._function.__name__}")
        return self._function


class CompiledModule:
    """Subclass it, and pass the subclass to `export`. Making an instance traces it too."""

    __export_name__: str
    __output__: ExportOutput

    def __init_subclass__(cls, /, export_name: str | None = None, **options: Any) -> None:
        super().__init_subclass__(**options)
        derived = re.sub(r"(?<!^)(?=[A-Z])", "_", cls.__name__.removesuffix("Module")).lower()
        cls.__export_name__ = checked_module_name(derived or "module" if export_name is None else export_name)
        members_of(cls)

    def __init__(
        self, *, context: ir.Context | None = None, module_op: None = None, import_to: str | None = "import"
    ) -> None:
        if module_op is not None:
            raise UsageError(
                "module_op= is not supported, with or without context=: each instance is a module of its own"
            )
        phase_of(import_to)
        with without_collections():
            tensors = TensorTable(external=False)
            program = Program(self.__export_name__, assemble(members_of(type(self)), tensors, type(self)), tensors)
            optimize(program)
        bind(self, ExportOutput(program, context or ir.Context.current)).import_to(import_to)

    jittable = _helper(_jittable)

    @_helper
    def get_mlir_module(inst: CompiledModule) -> ir.Operation:
        return inst.__output__.mlir_module

    @_helper
    def save_mlir(inst: CompiledModule, path: str | os.PathLike[str]) -> None:
        inst.__output__.save_mlir(path)

    @_helper
    def run_import(inst: CompiledModule, import_to: str | None = "import") -> None:
        inst.__output__.import_to(import_to)

    @_helper
    def create_from_dict(name: Any, dct: Mapping[str, Any], *, export_name: str | None = None) -> type[CompiledModule]:
        return type(name, (CompiledModule,), dict(dct), export_name=export_name)


def members_of(cls: type[CompiledModule]) -> dict[str, Member]:
    """Inherited ones first. An override keeps the place of what it overrides."""
    bases = [base for base in reversed(cls.__mro__) if base not in (object, CompiledModule)]
    values = {name: value for base in bases for name, value in vars(base).items() if not re.fullmatch(r"__.+__", name)}
    return {name: as_member(name, value) for name, value in values.items()}


def bind(instance: CompiledModule, output: ExportOutput) -> ExportOutput:
    instance.__output__, output.compiled_module = output, instance
    return output
