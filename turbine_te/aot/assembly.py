"""Turns the members of a `CompiledModule` into entry points that share one table of tensors."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from turbine_te.aot.arguments import checked_function_name
from turbine_te.aot.constraints import Use
from turbine_te.aot.declarations import Globals
from turbine_te.aot.decompositions import current_aot_decompositions
from turbine_te.aot.jittables import jittable
from turbine_te.aot.procedures.capture import ProcedureCapture
from turbine_te.aot.procedures.closure import Closure
from turbine_te.aot.procedures.procedure import Procedure, Receiver
from turbine_te.aot.procedures.program_calls import call_program
from turbine_te.aot.procedures.reach import models_named_by
from turbine_te.aot.procedures.trace import Findings
from turbine_te.aot.programs import read_program
from turbine_te.dynamo.program import EntryPoint
from turbine_te.dynamo.tensors import TensorTable
from turbine_te.errors import UsageError

Member = Globals | jittable | ExportedProgram | Procedure


def as_member(name: str, value: object) -> Member:
    if inspect.isfunction(value):
        return Procedure(name, value)
    if not isinstance(value, Globals | jittable | ExportedProgram):
        raise UsageError(
            f"a CompiledModule cannot export '{name}', which is a {type(value).__name__}",
            remedy="keep globals, jittables, ExportedPrograms and procedures in the class, and all else outside it",
        )
    return value


def assemble(members: Mapping[str, Member], tensors: TensorTable, owner: type = object) -> list[EntryPoint]:
    """The public functions, in the order of their declarations."""
    trees = {name: each.enter(name, tensors) for name, each in members.items() if isinstance(each, Globals)}
    entries = {
        name: read_program(each, checked_function_name(name), tensors)
        for name, each in members.items()
        if isinstance(each, ExportedProgram)
    }
    public = {name: entry for name, entry in entries.items() if not name.startswith("_")}
    if procedures := {name: each for name, each in members.items() if isinstance(each, Procedure)}:
        closure, uses = _closure(members, trees, entries, tensors), dict[Use, object]()
        functions: dict[str, Callable[..., Any]] = {name: partial(call_program, each) for name, each in entries.items()}
        functions |= {name: each for name, each in members.items() if isinstance(each, jittable | Procedure)}
        for name, procedure in procedures.items():
            findings = Findings(closure, uses, [current_aot_decompositions()])
            public[checked_function_name(name)] = ProcedureCapture(
                procedure, Receiver(trees, functions, owner), findings
            ).run()
        for use, dynamic_shapes in uses.items():
            use.warn(dynamic_shapes)
    return [public[name] for name in members if name in public]


def _closure(
    members: Mapping[str, Member], trees: Mapping[str, Any], entries: Mapping[str, EntryPoint], tensors: TensorTable
) -> Closure:
    """What is known to be in reach before any procedure runs."""
    closure = Closure(tensors)
    closure.keys.update(each.key for each in pytree.tree_leaves(dict(trees)))
    sources = (function.source for entry in entries.values() for function in entry.variants)
    closure.keys.update(key for source in sources if source for key in source.keys.values())
    for member in members.values():
        if isinstance(member, Globals) and member.model is not None:
            closure.add_model(member.model)
        for model in models_named_by(member.wrapped_f) if isinstance(member, jittable) else ():
            closure.add_model(model)
    return closure
