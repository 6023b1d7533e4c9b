"""Ahead-of-time export."""

from turbine_te.aot import builtins, decompositions, params
from turbine_te.aot.builtins import *  # noqa: F403
from turbine_te.aot.compiled_module import CompiledModule
from turbine_te.aot.constraints import dynamic_dim
from turbine_te.aot.decompositions import current_aot_decompositions, extend_aot_decompositions
from turbine_te.aot.exporter import export
from turbine_te.aot.output import ExportOutput
from turbine_te.aot.params import (
    ParameterArchive,
    ParameterArchiveBuilder,
    ParameterArchiveEntry,
    externalize_module_parameters,
    save_module_parameters,
)
from turbine_te.aot.programs import FxPrograms, FxProgramsBuilder
from turbine_te.dynamo.traits import ExternalTensorTrait

__all__ = [
    "CompiledModule",
    "ExportOutput",
    "ExternalTensorTrait",
    "FxPrograms",
    "FxProgramsBuilder",
    "ParameterArchive",
    "ParameterArchiveBuilder",
    "ParameterArchiveEntry",
    "builtins",
    "current_aot_decompositions",
    "decompositions",
    "dynamic_dim",
    "export",
    "extend_aot_decompositions",
    "externalize_module_parameters",
    "params",
    "save_module_parameters",
]
__all__ += builtins.__all__
