"""A program's manifest."""

import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import torch

from turbine_te.dynamo import signature
from turbine_te.dynamo.nodes import value_of
from turbine_te.dynamo.program import STORED, Function, Program
from turbine_te.dynamo.sizes import expression, static
from turbine_te.runtime import manifest
from turbine_te.runtime.arrays import dtype_name
from turbine_te.runtime.requirements import OPERATIONS
from turbine_te.runtime.structure import paths


def describe(program: Program, read_at_load: Collection[str] = ()) -> manifest.Manifest:
    """Lists the named tensors that the functions read, and those that are only `read_at_load`."""
    entry_points = [
        manifest.EntryPoint(entry.name, entry.arguments, [_variant(function) for function in entry.variants])
        for entry in program.entry_points
    ]
    read = program.keys_read()
    tensors = [
        manifest.StoredSpec(
            names=list(tensor.names),
            dtype=dtype_name(tensor.value.dtype),
            shape=list(tensor.value.shape),
            external=program.tensors.is_external(key),
            mutable=tensor.mutable,
            repacked=key not in read,
            key=key,
            scope=tensor.scope or manifest.PARAMETER_SCOPE,
        )
        for key, tensor in program.tensors.items()
        if (key in read or key in read_at_load) and (tensor.mutable or program.tensors.is_external(key))
    ]
    return manifest.Manifest(entry_points, tensors, language_model=program.language_model, export_id=program.export_id)


def portable_requirements(function: Function) -> list[Any]:
    """The conditions on sizes that the runtime can evaluate by itself, as nested lists, each with its message."""
    axes = {axis.symbol: ["size", axis.input, axis.axis] for axis in function.sizes.axes}

    def spell(formula: Any) -> Any:
        if formula in axes or formula.is_Integer:
            return axes.get(formula) or int(formula)
        if type(formula).__name__ not in OPERATIONS:
            raise NotImplementedError
        return [type(formula).__name__, *map(spell, formula.args)]

    found = []
    for requirement in function.sizes.requirements():
        with suppress(NotImplementedError):  # the graph checks it all the same
            found.append([spell(requirement.condition), requirement.message])
    return found


def _variant(function: Function) -> manifest.Variant:
    (results, updates, _), variable = function.outputs, function.outputs.variable
    leaves = (signature.Variable if place in variable else result for place, result in enumerate(results))
    result = signature.describe(function.result_spec, leaves)
    names = [
        re.sub(r"^output(?:\.(\w+)|\['(\w+)'\])", r"\1\2", name) for name in paths(result, "output", constants=False)
    ]
    return manifest.Variant(
        function=function.name,
        inputs=[
            _spec(function, function.input_names[place], node, is_scalar=place in function.scalar_inputs)
            for place, node in enumerate(function.inputs)
        ],
        outputs=[
            _spec(function, name, item, is_scalar=place in function.scalar_results)
            for name, (place, item) in zip(names, variable.items(), strict=True)
        ],
        result=result,
        ranges={dimension.name: [dimension.lower, dimension.upper] for dimension in function.sizes.dimensions.values()},
        mutated_inputs=[function.inputs.index(old) for old, _ in updates if STORED not in old.meta],
    )


def _spec(function: Function, name: str, item: Any, *, is_scalar: bool) -> manifest.ValueSpec:
    example = value_of(item)
    if not isinstance(example, torch.Tensor):
        return manifest.ValueSpec(name, example.node.pytype.__name__, None)
    if is_scalar:
        return manifest.ValueSpec(name, dtype_name(example.dtype), None)
    shape = [
        function.sizes.spell(expression(size)) if (known := static(size)) is None else known for size in example.shape
    ]
    return manifest.ValueSpec(name, dtype_name(example.dtype), shape)
